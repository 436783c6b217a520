"""The paired gather beside two gathers through shared memory, and two through gloo.

    python -m benchmarks.collectives

Each rank gathers one decode row of a BF16 latent and of FP32 router logits, into tensors that it
made beforehand. gloo is timed both as the engine uses it and as torch's own `allgather`, and the
faster counts. Exits with 1 unless the pair is 10 times as fast as gloo and faster than two gathers.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch

from orchestrator.engine.collectives import Group, Mesh
from orchestrator.engine.collectives.distributed import GlooGroup
from tests.engine.collectives.ranks import everyone, started

LATENT, EXPERTS = 576, 256
TARGET_RATIO = 10
PAIR, TWO_SHARED = "paired gather", "two gathers, shared memory"
TWO_GLOO = "two gathers, gloo", "two of torch's allgather, gloo"


def gathers(group: Group) -> dict[str, Callable[[], object]]:
    rows = torch.ones(1, LATENT, dtype=torch.bfloat16), torch.ones(1, EXPERTS)
    out = rows[0].repeat(group.size, 1), rows[1].repeat(group.size, 1)
    parts = [list(whole.split(1)) for whole in out]

    def two() -> None:
        group.all_gather(rows[0], 0, out=out[0])
        group.all_gather(rows[1], 0, out=out[1])

    def two_of_torchs() -> None:
        assert isinstance(group, GlooGroup)
        group._backend.allgather([parts[0]], [rows[0]]).wait()
        group._backend.allgather([parts[1]], [rows[1]]).wait()

    return {
        PAIR: lambda: group.all_gather_pair(*rows, 0, out=out),
        TWO_SHARED: two,
        TWO_GLOO[0]: two,
        TWO_GLOO[1]: two_of_torchs,
    }


def time_us(mesh: Mesh, name: str, calls: int) -> float:
    run = gathers(everyone(mesh))[name]
    run()
    start_s = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start_s) / calls * 1e6


def measure(size: int, repeats: int) -> dict[str, float]:
    with started(["here"] * size) as one_host, started(map(str, range(size))) as many_hosts:
        contenders = dict.fromkeys([PAIR, TWO_SHARED], (one_host, 2000 // size))
        contenders |= dict.fromkeys(TWO_GLOO, (many_hosts, max(2, 100 // size**2)))
        times_us: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(repeats):
            for name, (ranks, calls) in contenders.items():
                times_us[name].append(max(ranks.run(time_us, name, calls)))
    return {name: statistics.median(values) for name, values in times_us.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 16])
    parser.add_argument("--repeats", type=int, default=101)
    options = parser.parse_args()
    missed = False
    for size in options.ranks:
        medians = measure(size, options.repeats)
        print(f"{size} ranks, median of {options.repeats}")
        for name, median in medians.items():
            print(f"  {name:32}{median:10.1f} µs  {median / medians[PAIR]:7.2f}×")
        missed |= medians[PAIR] >= medians[TWO_SHARED]
        missed |= medians[PAIR] * TARGET_RATIO > min(medians[name] for name in TWO_GLOO)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
