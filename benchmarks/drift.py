"""How far each narrow type of KV or of products moves a real checkpoint's predictions.

    python -m benchmarks.drift

Each reads the same text, the start of this project's licence, and predicts each next token. It is
compared with float32 in both. Products round as on the processors that have their instructions.
"""

import argparse
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor
from transformers import AutoTokenizer

from orchestrator.engine import native
from orchestrator.engine.step import Chunk, GroupStep, Step
from tests import components
from tests.engine.replica import BLOCK_TOKENS, started

TEXT = Path(__file__).parent.parent / "LICENSE"
CHUNK_TOKENS = 128
# The KV's type and the products'.
CASES = {
    "float32": ("float32", None),
    "BF16 KV": ("bf16", None),
    "FP8 KV": ("fp8", None),
    "int16 products": ("float32", torch.int16),
    "BF16 products": ("float32", torch.bfloat16),
}


def logprobs_of(
    checkpoint: Path, tokens: list[int], kv_dtype: str, pair_dtype: torch.dtype | None
) -> Tensor:
    """`[tokens, vocabulary]`: the prediction after each token."""
    blocks = list(range(-(-len(tokens) // BLOCK_TOKENS)))
    settings = {
        "max_model_len": len(tokens),
        "max_num_seqs": CHUNK_TOKENS,  # Room for every row's logits.
        "max_num_batched_tokens": CHUNK_TOKENS,
        "dtype": "bf16",
        "weights_dtype": "bf16",
        "kv_dtype": kv_dtype,
    }
    rows = []
    with (
        mock.patch.object(native, "pair_dtype", return_value=pair_dtype),
        started(checkpoint, num_blocks=len(blocks), **settings) as replica,
    ):
        for start in range(0, len(tokens), CHUNK_TOKENS):
            part = tokens[start : start + CHUNK_TOKENS]
            chunk = Chunk(0, start, part, num_logits=len(part), new_blocks=blocks)
            logits = replica.rank0.execute(Step([GroupStep([chunk])]))
            rows.append(torch.from_numpy(logits).double().log_softmax(1))
    return torch.cat(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=components.SMOLLM)
    parser.add_argument("--tokens", type=int, default=1024)
    options = parser.parse_args()

    checkpoint = components.checkpoint(options.model)
    text = " ".join(TEXT.read_text().split())
    tokens = AutoTokenizer.from_pretrained(checkpoint).encode(text)[: options.tokens + 1]
    inputs, following = tokens[:-1], torch.tensor(tokens[1:])[:, None]
    print(f"{options.model}, {len(inputs)} tokens")
    print(f"{'':16}{'perplexity':>11}{'same top token':>16}{'mean KL':>10}{'worst KL':>10}")
    results = {name: logprobs_of(checkpoint, inputs, *types) for name, types in CASES.items()}
    baseline = results["float32"]
    for name, logprobs in results.items():
        perplexity = logprobs.gather(1, following).mean().neg().exp()
        same = (logprobs.argmax(1) == baseline.argmax(1)).float().mean()
        divergence = (baseline.exp() * (baseline - logprobs)).sum(1)
        print(
            f"{name:16}{perplexity:11.3f}{same:16.1%}"
            f"{divergence.mean():10.1e}{divergence.max():10.1e}"
        )


if __name__ == "__main__":
    main()
