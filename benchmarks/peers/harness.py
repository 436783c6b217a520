"""What the comparisons share: clean runs, medians of repeats, and verdicts on targets."""

import argparse
import os
import platform
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import httpx

from orchestrator.bench import Load, Run, Summary, Target, run_load

CORES = len(os.sched_getaffinity(0))

Figure = Callable[[Summary], float]
FIGURES: dict[str, Figure] = {
    "decode tok/s": lambda summary: 1e3 / summary.tpot_ms.mean,
    "output tok/s": lambda summary: summary.output_tok_s,
    "prompt tok/s": lambda summary: summary.prompt_tokens / summary.duration_s,
    "turns/s": lambda summary: summary.turns_s,
    "TPOT ms": lambda summary: summary.tpot_ms.mean,
    "TTFT ms": lambda summary: summary.ttft_ms.mean,
    "later-turn TTFT ms": lambda summary: summary.later_ttft_ms.mean,
    "% cached": lambda summary: 100 * summary.cached_fraction,
    "seconds": lambda summary: summary.duration_s,
}


def parser_for(docstring: str, repeats: int = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=repeats)
    return parser


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = dict(map(str.strip, line.split(":", 1)) for line in lines if ":" in line)
    vectors = "AVX-512" if "avx512f" in fields.get("flags", "") else "no AVX-512"
    return f"{CORES} cores of {fields.get('model name', platform.machine())}, {vectors}"


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def clean_run(target: Target, load: Load, **options: Any) -> Run:
    """A run in which every request got every token that it asked for."""
    run = run_load(target, load, **options)
    if run.interrupted:
        raise KeyboardInterrupt
    if run.errors or run.summary.output_tokens != load.requests * load.workload.output_len:
        raise SystemExit(f"{run.label} did not do the work of {load}: {run.failures or run.notes}")
    return run


def replicas_of(target: Target) -> list[dict[str, Any]]:
    headers = {"Authorization": f"Bearer {target.api_key}"}
    reply = httpx.get(f"{target.url}/admin/replicas", headers=headers, trust_env=False)
    return reply.raise_for_status().json()["replicas"]


def middle(runs: Iterable[Run], figure: str) -> float:
    return median(FIGURES[figure](run.summary) for run in runs)


def with_range(runs: Sequence[Run], figure: str) -> str:
    values = [FIGURES[figure](run.summary) for run in runs]
    digits = 0 if min(values) >= 100 else 1 if min(values) >= 10 else 2
    middle, least, most = (f"{v:,.{digits}f}" for v in (median(values), min(values), max(values)))
    return f"{middle} ({least} to {most})"


def print_table(rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, with the first row as its heading."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    print()
    for row in rows[0], ["-" * width for width in widths], *rows[1:]:
        print("|", " | ".join(map(str.ljust, map(str, row), widths)), "|")
    print(flush=True)


class Verdicts:
    def __init__(self) -> None:
        self.exit_status = 0

    def on(self, is_met: bool) -> str:
        self.exit_status |= not is_met
        return "met" if is_met else "MISSED"
