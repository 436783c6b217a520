"""Ten times the context, the requests or the streams: do time and memory grow only as the work?

    python -m benchmarks.peers.scaling

The model is tiny, so the costs around it show. Memory is how far the peaks of all the server's
processes rise during a run, and the largest of the repeats counts. The KV cache has a fixed size
but takes its pages as they are first written, so the warm-up fills it. It also outlasts the start
of the process that gives advice, which the first traffic brings about.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from benchmarks.peers import harness, models
from benchmarks.peers.harness import middle, with_range
from orchestrator import api
from orchestrator.bench import Fixed, Run, Target
from orchestrator.bench.tune.server import served
from orchestrator.serving.controller.advisor import REPLAN_S
from orchestrator.spec.units import KIB, MIB

FACTOR = 10
PAIRS = {
    "context": (Fixed(1000, 64, 1), Fixed(10_000, 64, 1)),
    "requests": (Fixed(32, 8, 100, 8), Fixed(32, 8, 1000, 8)),
    "streams": (Fixed(32, 64, 25, 25), Fixed(32, 64, 250, 250)),
}
# Repeats differ by this much in time, and an idle server's memory by this much.
TIME_NOISE, MEMORY_NOISE_BYTES = 1.1, 4 * MIB


def prefill_flops(tokens: int) -> float:
    """Attention's grow with the square of the prompt."""
    shape = models.ONE_KV_HEAD
    queries, keys = (
        shape[f"num_{n}_heads"] * shape["head_dim"] for n in ("attention", "key_value")
    )
    weights = shape["hidden_size"] * (2 * queries + 2 * keys + 3 * shape["intermediate_size"])
    return 2 * weights * tokens + 4 * queries * tokens**2 / 2


def processes_of(target: Target) -> list[psutil.Process]:
    """All below the reaper of `serve`, which is the outermost to carry the port."""
    rank = psutil.Process(harness.replicas_of(target)[0]["ranks"][0]["pid"])
    port = target.url.rpartition(":")[2]
    reaper = [parent for parent in rank.parents() if port in parent.cmdline()][-1]
    return reaper.children(recursive=True)


@contextmanager
def noting_growth(target: Target, growths: list[int]) -> Iterator[None]:
    def peaks_bytes() -> Iterator[int]:
        for folder in folders:
            yield KIB * int((folder / "status").read_text().partition("VmHWM:")[2].split()[0])

    folders = [Path(f"/proc/{process.pid}") for process in processes_of(target)]
    for folder in folders:
        (folder / "clear_refs").write_text("5")  # Sets the peak back to the present size.
    before = sum(peaks_bytes())
    yield
    growths.append(sum(peaks_bytes()) - before)


def main() -> int:
    options = harness.parser_for(__doc__).parse_args()
    loads = [load for pair in PAIRS.values() for load in pair]
    runs: dict[Fixed, list[Run]] = {load: [] for load in loads}
    growths: dict[Fixed, list[int]] = {load: [] for load in loads}
    with tempfile.TemporaryDirectory() as folder:
        model = models.save_one_kv_head(Path(folder))
        settings = {"max_num_seqs": 256, "max_model_len": "16k", "kv_cache_bytes": "16MiB"}
        with served(api.plan(model, "2xcpu", layout="tp=2,dcp=2", **settings)) as target:
            kv_tokens = harness.replicas_of(target)[0]["kv_tokens"]
            harness.clean_run(target, Fixed(256, 8, kv_tokens // 256, 8))
            time.sleep(REPLAN_S)
            for load in loads * options.repeats:
                harness.say(str(load))
                with noting_growth(target, growths[load]):
                    runs[load].append(harness.clean_run(target, load))

    print(f"One KV head with tp=2,dcp=2 on {harness.machine()}, median of {options.repeats}")
    table = [["Ten times the", "Figure", "Before", "After", "Ratio", "Work", ""]]
    verdicts = harness.Verdicts()
    for name, (small, large) in PAIRS.items():
        works = {"seconds": FACTOR}
        if name == "context":
            prefill = prefill_flops(large.input_len) / prefill_flops(small.input_len)
            works = {"TTFT ms": prefill, "TPOT ms": FACTOR}
        for figure, work in works.items():
            ratio = middle(runs[large], figure) / middle(runs[small], figure)
            figures = with_range(runs[small], figure), with_range(runs[large], figure)
            verdict = verdicts.on(ratio <= work * TIME_NOISE)
            table.append([name, figure, *figures, f"{ratio:.1f}×", f"{work:.0f}×", verdict])
        before, after = max(growths[small]), max(growths[large])
        ratio = after / max(before, MEMORY_NOISE_BYTES)
        figures = "added MiB", f"{before / MIB:.0f}", f"{after / MIB:.0f}", f"{ratio:.1f}×"
        table.append([name, *figures, f"{FACTOR}×", verdicts.on(ratio <= FACTOR)])
    harness.print_table(table)
    return verdicts.exit_status


if __name__ == "__main__":
    sys.exit(main())
