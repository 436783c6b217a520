"""SmolLM2 on the built-in engine beside llama.cpp's server, and both beside the cores' limits.

    python -m benchmarks.peers.llama_cpp BUILD [--search] [--work NAME]

BUILD is the folder of `scripts/build-llama-cpp`. The two take turns, and only one is up at a time,
so neither pays for the other's idling. Both have 16-bit weights, get the same token ids, and decode
greedily. We run the planner's first layout. The limits are measured between servers.
`--search` first looks for llama.cpp's best settings on this machine, which takes long.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks import limits
from benchmarks.limits import Limits
from benchmarks.peers import harness, least_work
from benchmarks.peers.harness import CORES, middle, say, with_range
from benchmarks.peers.llama_server import Llama, LlamaSettings
from orchestrator import api
from orchestrator.bench import Agents, Fixed, Load, Run, Target
from orchestrator.bench.tune.server import served
from orchestrator.spec.model import ModelShape
from orchestrator.spec.plan import Plan
from tests import components


@dataclass(frozen=True)
class Work:
    """`figure` is to be `ratio` times llama.cpp's, or else the run is to reach `share` of a limit.

    Where no one setting is best for every figure, each figure is compared with the best of `llama`.
    """

    load: Load
    figure: str
    ratio: float | None = None
    share: float | None = None
    llama: tuple[LlamaSettings, ...] = (LlamaSettings(),)

    @property
    def figures(self) -> list[str]:
        return [self.figure, *["later-turn TTFT ms"] * isinstance(self.load, Agents)]


WORKS = {
    "one stream": Work(Fixed(32, 128, requests=4), "decode tok/s", ratio=1.3, share=0.85),
    "16 streams": Work(Fixed(32, 128, requests=16, concurrency=16), "output tok/s", ratio=2.5),
    "agents": Work(
        Agents(agents=2, turns=6, input_len=3520, turn_len=64, output_len=32),
        "turns/s",
        ratio=3,
        # One slot prefills the shared prefix once. With a slot each, no turn waits for another.
        llama=(LlamaSettings(slots=1), LlamaSettings()),
    ),
    "cold prompt": Work(Fixed(4000, 1, requests=1), "prompt tok/s", share=0.7),
}
LLAMA_CHOICES = {
    "weights": ("f16", "bf16"),
    "flash_attention": ("on", "off"),
    "unified_kv": (False, True),
    "micro_batch": (128, 512),
}
# llama.cpp returns no token ids, so neither side gets its own replies back.
_SAME_PROMPTS = {"return_token_ids": None}

Server = AbstractContextManager[Target]


class Measured(NamedTuple):
    """A run, and the higher of the limits that were measured before and after its server was up."""

    run: Run
    limits: Limits


def plan_for(load: Load) -> Plan:
    given = {"workload": load.workload, "weights_dtype": "bf16", "kv_dtype": "bf16"}
    return api.plan(components.checkpoint(components.SMOLLM), f"{CORES}xcpu", **given)


def theirs(llama: Llama, load: Load, settings: LlamaSettings) -> Server:
    lengths = load.workload
    context = lengths.longest_len or lengths.input_len + lengths.output_len
    return llama.served(settings, load.clients, context)


def measure(work: Work, server: Server, label: object, seed: int) -> Measured:
    before = limits.measure(CORES)
    with server as target:
        target = replace(target, extra_body=_SAME_PROMPTS)
        clients = work.load.clients
        harness.clean_run(target, Fixed(16, 8, clients, clients))
        run = harness.clean_run(target, work.load, seed=seed)
    most = Limits(*map(max, before, limits.measure(CORES)))
    figures = (f"{middle([run], figure):.4g} {figure}" for figure in work.figures)
    say(f"  {label}: {', '.join(figures)}, at {most}")
    return Measured(run, most)


def searched(work: Work, llama: Llama) -> Work:
    """Changes one setting at a time, and keeps each change that helps."""

    @cache
    def speed(settings: LlamaSettings) -> float:
        run, _ = measure(work, theirs(llama, work.load, settings), settings, seed=0)
        return middle([run], work.figure)

    def improved(best: LlamaSettings) -> LlamaSettings:
        for name, values in LLAMA_CHOICES.items():
            best = max((replace(best, **{name: value}) for value in values), key=speed)
        return best

    return replace(work, llama=tuple(map(improved, work.llama)))


def shares_of_limits(model: ModelShape, work: Work, side: list[Measured]) -> dict[str, float]:
    """By the limit's name. A target is for the first."""
    if work.figure == "decode tok/s":
        amount = least_work.step_bytes(model, work.load)
        shares = (amount * middle([run], work.figure) / most.bytes_s for run, most in side)
        return {"bandwidth": median(shares)}
    amount = least_work.flops(model, work.load)
    rates = [(amount / run.summary.duration_s, most) for run, most in side]
    return {
        "matrix rate": median(rate / most.flops for rate, most in rates),
        "float32 rate": median(rate / most.float32_flops for rate, most in rates),
    }


def rows(
    model: ModelShape, work: Work, sides: list[list[Measured]], verdicts: harness.Verdicts
) -> Iterator[list[str]]:
    mine, *peers = ([run for run, _ in side] for side in sides)
    for figure in work.figures:
        is_rate = figure == work.figure
        peer = (max if is_rate else min)(peers, key=partial(middle, figure=figure))
        ratio = middle(mine, figure) / middle(peer, figure)
        row = [figure, with_range(mine, figure), with_range(peer, figure), f"{ratio:.2f}×"]
        if not is_rate:
            yield [*row, "", "lower", verdicts.on(ratio < 1)]
            continue
        pair = sides[0], sides[1 + peers.index(peer)]
        ours, its = (shares_of_limits(model, work, side) for side in pair)
        share = next(iter(ours.values()))
        targets = {f"{work.ratio:g}×": ratio >= work.ratio} if work.ratio else {}
        targets |= {f"{work.share:.0%}": share >= work.share} if work.share else {}
        shares = ", ".join(f"{ours[name]:.0%} and {its[name]:.0%} of the {name}" for name in ours)
        yield [*row, shares, " or ".join(targets), verdicts.on(any(targets.values()))]


def main() -> int:
    parser = harness.parser_for(__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--search", action="store_true")
    parser.add_argument("--work", action="append", choices=WORKS)
    options = parser.parse_args()

    llama = Llama(options.build.resolve(), components.checkpoint(components.SMOLLM))
    table = [["Work", "Figure", "Built-in engine", "llama.cpp", "Ratio", "Shares", "Target", ""]]
    verdicts = harness.Verdicts()
    print(f"{components.SMOLLM} on {harness.machine()}, median of {options.repeats}")
    for name in options.work or WORKS:
        work = searched(WORKS[name], llama) if options.search else WORKS[name]
        say(f"{name}: {work.load}")
        plan = plan_for(work.load)
        sides = [(partial(served, plan), plan.best.layout)]
        sides += [(partial(theirs, llama, work.load, each), each) for each in work.llama]
        repeats = [
            [measure(work, serve(), label, seed) for serve, label in sides]
            for seed in range(options.repeats)
        ]
        by_side = [list(side) for side in zip(*repeats, strict=True)]
        table += ([name, *row] for row in rows(plan.model, work, by_side, verdicts))
    harness.print_table(table)
    return verdicts.exit_status


if __name__ == "__main__":
    sys.exit(main())
