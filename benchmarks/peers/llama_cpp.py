"""SmolLM2 on the built-in engine beside llama.cpp's server, with 16-bit weights on both.

    python -m benchmarks.peers.llama_cpp BUILD [--search] [--work NAME]

BUILD is the folder of `scripts/build-llama-cpp`. The two take turns, and only one is up at a time,
so neither pays for the other's idling. Both get the same token ids, and decode greedily.
`--search` first looks for each side's best settings on this machine, which takes long.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.peers import harness
from benchmarks.peers.harness import CORES, FIGURES, middle, say, with_range
from benchmarks.peers.llama_server import Llama, LlamaSettings
from orchestrator import api
from orchestrator.bench import Agents, Fixed, Load, Run, Target
from orchestrator.bench.server import served
from tests import components

# SmolLM2 has nine query heads.
TP = min(CORES, 9)


@dataclass(frozen=True)
class Work:
    """`figure` is to be `ratio` times llama.cpp's. The settings are the best that were found."""

    load: Load
    figure: str
    ratio: float
    layout: str
    llama: LlamaSettings


WORKS = {
    "one stream": Work(
        Fixed(32, 128, requests=2), "decode tok/s", 1.0, f"tp={TP}", LlamaSettings()
    ),
    "16 streams": Work(
        Fixed(32, 128, requests=16, concurrency=16), "output tok/s", 1.5, "tp=1", LlamaSettings()
    ),
    "agents": Work(
        Agents(agents=2, turns=3, input_len=3808, turn_len=64, output_len=32),
        "turns/s",
        1.5,
        f"tp={TP},dcp={TP}",
        LlamaSettings(slots=1),
    ),
}
LAYOUTS = ("tp=1", f"tp={TP}", f"tp={TP},dcp={TP}")
LLAMA_CHOICES = {
    "weights": ("f16", "bf16"),
    "flash_attention": ("on", "off"),
    "slots": (None, 1),
    "unified_kv": (False, True),
    "micro_batch": (128, 512),
}
# llama.cpp returns no token ids, so neither side gets its own replies back.
_SAME_PROMPTS = {"return_token_ids": None}

Server = Callable[[Work], AbstractContextManager[Target]]


def ours(checkpoint: Path, work: Work) -> AbstractContextManager[Target]:
    types = {"weights_dtype": "bf16", "kv_dtype": "bf16"}
    load = work.load.workload
    return served(api.plan(checkpoint, f"{CORES}xcpu", layout=work.layout, workload=load, **types))


def theirs(llama: Llama, work: Work) -> AbstractContextManager[Target]:
    load = work.load.workload
    context = load.longest_len or load.input_len + load.output_len
    return llama.served(work.llama, work.load.clients, context)


def measure(server: Server, work: Work, seed: int) -> Run:
    with server(work) as target:
        target = replace(target, extra_body=_SAME_PROMPTS)
        clients = work.load.clients
        harness.clean_run(target, Fixed(16, 8, clients, clients))
        return harness.clean_run(target, work.load, seed=seed)


def searched(work: Work, our_server: Server, their_server: Server) -> Work:
    """Changes one setting at a time, and keeps each change that helps."""

    def speed(server: Server, tried: Work, settings: object) -> float:
        value = FIGURES[work.figure](measure(server, tried, seed=0).summary)
        say(f"  {settings}: {value:.3g} {work.figure}")
        return value

    layouts = (replace(work, layout=layout) for layout in dict.fromkeys(LAYOUTS))
    work = max(layouts, key=lambda tried: speed(our_server, tried, tried.layout))
    best = speed(their_server, work, work.llama)
    for name, values in LLAMA_CHOICES.items():
        for value in set(values) - {getattr(work.llama, name)}:
            tried = replace(work, llama=replace(work.llama, **{name: value}))
            if (found := speed(their_server, tried, tried.llama)) > best:
                work, best = tried, found
    return work


def rows(
    name: str, work: Work, mine: list[Run], peer: list[Run], verdicts: harness.Verdicts
) -> Iterator[list[str]]:
    def row(figure: str, target: str, is_met: Callable[[float], bool]) -> list[str]:
        ratio = middle(mine, figure) / middle(peer, figure)
        figures = with_range(mine, figure), with_range(peer, figure)
        return [name, figure, *figures, f"{ratio:.2f}×", target, verdicts.on(is_met(ratio))]

    yield row(work.figure, f"{work.ratio:g}×", lambda ratio: ratio >= work.ratio)
    if isinstance(work.load, Agents):
        yield row("later-turn TTFT ms", "lower", lambda ratio: ratio < 1)


def main() -> int:
    parser = harness.parser_for(__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--search", action="store_true")
    parser.add_argument("--work", action="append", choices=WORKS)
    options = parser.parse_args()

    checkpoint = components.checkpoint(components.SMOLLM)
    servers = partial(ours, checkpoint), partial(theirs, Llama(options.build.resolve(), checkpoint))
    table = [["Work", "Figure", "Built-in engine", "llama.cpp", "Ratio", "Target", ""]]
    verdicts = harness.Verdicts()
    print(f"{components.SMOLLM} on {harness.machine()}, median of {options.repeats}")
    for name in options.work or WORKS:
        work = searched(WORKS[name], *servers) if options.search else WORKS[name]
        print(f"{name}: {work.load}; {work.layout} against {work.llama}", flush=True)
        runs: tuple[list[Run], list[Run]] = [], []
        for seed in range(options.repeats):
            for server, own in zip(servers, runs, strict=True):
                own.append(measure(server, work, seed))
                say(f"  {middle(own[-1:], work.figure):.3g} {work.figure}")
        table += rows(name, work, *runs, verdicts)
    harness.print_table(table)
    return verdicts.exit_status


if __name__ == "__main__":
    sys.exit(main())
