"""How far an FP8 KV cache moves a real checkpoint's predictions from a BF16 cache's.

    python -m benchmarks.fp8_drift

Both caches read the same text, the start of this project's licence, and predict each next token.
A float32 cache runs beside them, to show what BF16's own rounding does. The last row has
products round their inputs as AVX-512 BF16 does, on one rank and whatever this processor has.
"""

import argparse
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoTokenizer

from orchestrator.engine import native
from orchestrator.engine.step import Chunk, GroupStep, Step
from orchestrator.spec.layout import parse_degrees
from tests import components
from tests.engine.replica import BLOCK_TOKENS, started

TEXT = Path(__file__).parent.parent / "LICENSE"
CHUNK_TOKENS = 128


def logprobs_of(
    checkpoint: Path, tokens: list[int], layout: str, kv_dtype: str, dtype: str = "float32"
) -> Tensor:
    """`[tokens, vocabulary]`: the prediction after each token."""
    dcp = parse_degrees(layout).get("dcp", 1)
    blocks = list(range(-(-len(tokens) // (BLOCK_TOKENS * dcp))))
    settings = {
        "max_model_len": len(tokens),
        "max_num_seqs": CHUNK_TOKENS,  # Room for every row's logits.
        "max_num_batched_tokens": CHUNK_TOKENS,
        "dtype": dtype,
        "block_size": BLOCK_TOKENS,
        "weights_dtype": "bf16",
        "kv_dtype": kv_dtype,
    }
    rows = []
    with started(checkpoint, layout, num_blocks=len(blocks), **settings) as replica:
        for start in range(0, len(tokens), CHUNK_TOKENS):
            part = tokens[start : start + CHUNK_TOKENS]
            chunk = Chunk(0, start, part, num_logits=len(part), new_blocks=blocks)
            logits = replica.rank0.execute(Step([GroupStep([chunk])]))
            rows.append(torch.from_numpy(logits).log_softmax(1))
    return torch.cat(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=components.SMOLLM)
    parser.add_argument("--layout", default="tp=2,dcp=2")
    parser.add_argument("--tokens", type=int, default=1024)
    options = parser.parse_args()

    checkpoint = components.checkpoint(options.model)
    text = " ".join(TEXT.read_text().split())
    tokens = AutoTokenizer.from_pretrained(checkpoint).encode(text)[: options.tokens + 1]
    inputs, following = tokens[:-1], torch.tensor(tokens[1:])[:, None]
    print(f"{options.model} at {options.layout}, {len(inputs)} tokens, against a BF16 cache")
    print(f"{'cache':8}{'perplexity':>11}{'same top token':>16}{'mean KL':>10}{'worst KL':>10}")
    results = {
        kv_dtype: logprobs_of(checkpoint, inputs, options.layout, kv_dtype)
        for kv_dtype in ("bf16", "float32", "fp8")
    }
    with mock.patch.object(native, "multiplies_pairs", return_value=True):
        results["rounded"] = logprobs_of(checkpoint, inputs, "tp=1", "bf16", dtype="bf16")
    baseline = results["bf16"]
    for name, logprobs in results.items():
        perplexity = logprobs.gather(1, following).mean().neg().exp()
        same = (logprobs.argmax(1) == baseline.argmax(1)).float().mean()
        divergence = (baseline.exp() * (baseline - logprobs)).sum(1)
        print(
            f"{name:8}{perplexity:11.3f}{same:16.1%}"
            f"{divergence.mean():10.5f}{divergence.max():10.5f}"
        )


if __name__ == "__main__":
    main()
