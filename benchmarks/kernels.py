"""Each native kernel, in every instruction set that this processor has, beside the torch fallback.

    python -m benchmarks.kernels

One thread, by its CPU time. Decode cases cycle through more weights or KV than the caches hold, and
report the bytes that they read. Prefill cases report arithmetic. The last column is the best rate
as a share of the core's limit, which is measured in the same run. Attention and exact products
are held to the float32 rate.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch

from benchmarks import limits
from orchestrator.engine import _native, kernels, native

COLD_BYTES = 192 << 20
FP8 = torch.float8_e4m3fn
BF16 = torch.bfloat16


class Case(NamedTuple):
    """A run, its bytes or FLOPs, and the field of `Limits` that bounds their rate."""

    run: Callable[[], object]
    work: float
    limit: Literal["bytes_s", "flops", "float32_flops"]


def linear(rows: int, dtype: torch.dtype, may_round: bool = True) -> Case:
    """SmolLM2's gate and up projection."""
    weight = torch.randn(3072, 576).to(dtype)
    scales = kernels.BlockScales(torch.ones(3072, 5), 128) if dtype == FP8 else None
    count = COLD_BYTES // weight.nbytes // (1 + rows // 16)
    layers = [
        kernels.Linear(weight.clone(), None, scales, may_round=may_round) for _ in range(count)
    ]
    x, out = torch.randn(rows, 576), torch.empty(rows, 3072)

    def run() -> None:
        for layer in layers:
            layer(x, out)

    if rows == 1:
        return Case(run, count * weight.nbytes, "bytes_s")
    return Case(run, count * 2 * rows * weight.numel(), "flops" if may_round else "float32_flops")


def attention(
    rows: int,
    heads: int,
    dims: tuple[int, int],
    tokens: int,
    dtype: torch.dtype,
    sequences: int = 1,
) -> Case:
    """One KV head in pages that all `sequences` share. Wider keys make it MLA."""
    latent = dims[0] > dims[1]
    cache = kernels.PagedKV(tokens // 16, 16, 1, *dims, dtype, values_in_keys=latent)
    keys = torch.randn(1024, 1, dims[0])
    for slots in torch.arange(tokens, dtype=torch.int32).split(1024):
        cache.store(slots, keys, None if latent else keys)
    query = torch.randn(rows, heads, dims[0])
    table = torch.arange(tokens // 16).int().repeat(sequences, 1)
    lengths = torch.arange(tokens - rows, tokens, dtype=torch.int32) + 1
    owners = torch.arange(rows, dtype=torch.int32) % sequences
    run = partial(kernels.paged_attention, query, cache, table, owners, lengths, 0.1)
    if rows == 1 and not latent:
        return Case(run, cache.nbytes, "bytes_s")
    return Case(run, 2 * heads * sum(dims) * float(lengths.sum()), "float32_flops")


CASES: dict[str, Callable[[], Case]] = {
    "linear, 1 row, BF16": partial(linear, 1, BF16),
    "linear, 1 row, FP8": partial(linear, 1, FP8),
    "linear, 16 rows, BF16": partial(linear, 16, BF16),
    "linear, 256 rows, BF16": partial(linear, 256, BF16),
    "linear, 256 rows, exact": partial(linear, 256, BF16, may_round=False),
    "GQA decode, BF16": partial(attention, 1, 3, (64, 64), 1 << 20, BF16),
    "GQA decode, FP8": partial(attention, 1, 3, (64, 64), 1 << 20, FP8),
    "GQA decode, 16 share": partial(attention, 16, 3, (64, 64), 1 << 16, BF16, sequences=16),
    "GQA prefill, BF16": partial(attention, 256, 3, (64, 64), 4096, BF16),
    "MLA decode, BF16": partial(attention, 1, 16, (576, 512), 1 << 15, BF16),
}


def rate(case: Case, repeats: int) -> float:
    run, work, _ = case
    times_s = []
    for _ in range(repeats):
        start_s = time.thread_time()
        run()
        times_s.append(time.thread_time() - start_s)
    return work / statistics.median(times_s) / 1e9


def main() -> None:
    choices = [*["amx"] * torch.cpu._is_amx_tile_supported(), *_native.instruction_sets(), "torch"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kernels", nargs="+", default=choices)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    core = limits.measure()
    print(f"The core's limits: {core}")
    print(" " * 24 + "".join(f"{choice:>12}" for choice in options.kernels))
    for name, build in CASES.items():
        print(f"{name:24}", end="")
        rates = []
        for choice in options.kernels:
            os.environ[native.CHOICE_VARIABLE] = choice
            native.extension.cache_clear()
            case = build()
            rates.append(rate(case, options.repeats))
            print(f"{rates[-1]:12.1f}", end="", flush=True)
        unit = "GB/s" if case.limit == "bytes_s" else "GFLOP/s"
        print(f"  {unit:8}{max(rates) * 1e9 / getattr(core, case.limit):5.0%}")


if __name__ == "__main__":
    main()
