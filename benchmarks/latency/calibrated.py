"""Calibrate on probes, then predict workloads that the calibration never saw. All over HTTP.

    python -m benchmarks.latency.calibrated [--engine vllm] [--devices 2xcpu] [--layout tp=2 ...]

Each layout is served in turn. Exits with 1 unless the median TPOT error is within 10% and the
planner's first layout is, in every workload, the measured best or within the noise of it.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median

from orchestrator import api
from orchestrator.bench import Fixed, run_load
from orchestrator.bench.client import Target
from orchestrator.bench.server import served
from orchestrator.planner.latency.calibrate import Measurement, calibrate, probe_workloads
from orchestrator.spec.calibration import Calibration
from orchestrator.spec.plan import Plan, Prediction
from orchestrator.spec.workload import Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = ("tp=1", "tp=2", "tp=2,dcp=2")
UNSEEN = (Workload(128, 40, 1), Workload(64, 36, 6), Workload(20, 40, 10), Workload(320, 32, 2))
ROUNDS, REPEATS = 2, 3
MOST_ERROR, NOISE = 0.1, 1.05


def measure(target: Target, plan: Plan, workload: Workload) -> Measurement:
    requests = ROUNDS * (workload.concurrency or 1)
    summary = run_load(target, Fixed.of(workload, requests)).summary
    if summary.errors or not summary.ttft_ms or not summary.tpot_ms:
        raise SystemExit(f"Requests failed on {plan.best.layout} with {workload}.")
    means = summary.ttft_ms.mean, summary.tpot_ms.mean
    return Measurement(plan, plan.best, workload, *means, requests)


def median_run(repeats: Sequence[Measurement]) -> Measurement:
    ttft_ms, tpot_ms = median(r.ttft_ms for r in repeats), median(r.tpot_ms for r in repeats)
    return replace(repeats[0], ttft_ms=ttft_ms, tpot_ms=tpot_ms)


def runs_of(plan: Plan, saved: Path | None) -> list[Measurement]:
    """The probes and the unseen workloads, read from `saved` if an earlier call left them there."""
    if saved and saved.exists():
        return [
            Measurement(plan, plan.best, Workload(**run.pop("workload")), **run)
            for run in json.loads(saved.read_text())
        ]
    with served(plan) as target:
        measure(target, plan, Workload(64, 4, 2))  # Warms every replica up.
        workloads = *probe_workloads(plan, plan.best), *UNSEEN
        passes = [[measure(target, plan, load) for load in workloads] for _ in range(REPEATS)]
    runs = [median_run(repeats) for repeats in zip(*passes, strict=True)]
    if saved:
        figures = ("ttft_ms", "tpot_ms", "requests")
        rows = [
            {"workload": asdict(r.workload)} | {f: getattr(r, f) for f in figures} for r in runs
        ]
        saved.write_text(json.dumps(rows))
    return runs


def predicted(run: Measurement, calibration: Calibration | None) -> Prediction:
    """What `plan --calibration` prints for the layout, with the settings that were served."""
    return api.recheck(run.plan, workload=run.workload, calibration=calibration).best.predicted


def request_ms(figures: Measurement | Prediction, workload: Workload) -> float:
    return figures.ttft_ms + figures.tpot_ms * (workload.output_len - 1)


def report(runs: list[Measurement]) -> bool:
    calibration = calibrate([run for run in runs if run.workload not in UNSEEN])
    errors, wrong_picks = [], 0
    print("| in, out, clients | layout | TPOT, ms | calibrated | shipped | TTFT, ms | calibrated |")
    print("|---|---|---|---|---|---|---|")
    for load in UNSEEN:
        rivals = [run for run in runs if run.workload == load]
        picked = min(rivals, key=lambda run: request_ms(predicted(run, calibration), load))
        best_ms = min(request_ms(run, load) for run in rivals)
        wrong_picks += request_ms(picked, load) > NOISE * best_ms
        for run in rivals:
            fitted, shipped = predicted(run, calibration), predicted(run, None)
            errors.append(fitted.tpot_ms / run.tpot_ms - 1)
            marks = " best" * (request_ms(run, load) == best_ms) + " picked" * (run is picked)
            print(
                f"| {load.input_len}, {load.output_len}, {load.concurrency} "
                f"| `{run.candidate.layout}`{marks} | {run.tpot_ms:.1f} | {errors[-1]:+.0%} "
                f"| {shipped.tpot_ms / run.tpot_ms - 1:+.0%} | {run.ttft_ms:,.0f} "
                f"| {fitted.ttft_ms / run.ttft_ms - 1:+.0%} |"
            )
    typical, worst = median(map(abs, errors)), max(map(abs, errors))
    print(f"\nTPOT error: median {typical:.1%}, worst {worst:.1%}. Wrong picks: {wrong_picks}.")
    print("Constants from all runs:", calibrate(runs).constants)
    return typical <= MOST_ERROR and not wrong_picks


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--devices", default="2xcpu")
    parser.add_argument("--engine")
    parser.add_argument("--dtype")
    parser.add_argument("--layout", action="append", help=f"default: {' '.join(LAYOUTS)}")
    parser.add_argument("--keep", type=Path, help="a folder to save runs in, and to resume from")
    options = parser.parse_args()
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    runs = []
    for layout in options.layout or LAYOUTS:
        given = {"engine": options.engine, "layout": layout, "dtype": options.dtype}
        plan = api.plan(options.model, options.devices, max_model_len=2048, **given)
        runs += runs_of(plan, options.keep and options.keep / f"{plan.best.layout}.json")
    return int(not report(runs))


if __name__ == "__main__":
    sys.exit(main())
