"""`orchestrator tune`."""

import json
import shlex
import sys
import textwrap
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import loads
from orchestrator.cli.loads import LoadOptions, option
from orchestrator.cli.options import PlanOptions, with_plan_options
from orchestrator.spec.errors import BadInputError
from orchestrator.spec.plan import Plan
from orchestrator.spec.workload import PartialWorkload

if TYPE_CHECKING:
    from orchestrator.bench import Load
    from orchestrator.bench.verdict import Tuning

_USUAL_LAYOUTS = 3


@with_plan_options
def tune(
    options: PlanOptions,
    requests: loads.Requests = None,
    agents: loads.AgentCount = None,
    groups: loads.Groups = None,
    turns: loads.Turns = None,
    turn_len: loads.TurnLen = None,
    layouts: Annotated[
        int | None, option("Tuning", "N", f"How many to measure. Default: {_USUAL_LAYOUTS}.")
    ] = None,
    chosen: Annotated[
        list[str] | None, option("Tuning", "DEGREES", "Measure this layout. Repeatable.", "--try")
    ] = None,
    vllm_bin: Annotated[str | None, option("Tuning", "PATH", "The vllm program.")] = None,
    startup_timeout: Annotated[
        float | None, option("Tuning", "SECONDS", "After which a layout is skipped. Default: 1800.")
    ] = None,
    folder: Annotated[
        Path, option("Results", "PATH", "For the runs, the plan and the calibration.")
    ] = Path("tuning"),
    output: Annotated[
        Path | None, option("Results", "FILE", "Save the winning plan here too.", "--output", "-o")
    ] = None,
    as_json: Annotated[bool, option("Results", None, "Print JSON.", "--json")] = False,
) -> None:
    """Serve the best few layouts for MODEL in turn, measure them, and save the winner."""
    loads.check_installed("aiohttp", "numpy", "ray", "torch")
    from orchestrator.bench import tuning
    from orchestrator.bench.terminal import showing_progress
    from orchestrator.discovery.options import read_options
    from orchestrator.serving.config import read_flags

    if sum(given is not None for given in (chosen, layouts, options.layout)) > 1:
        raise BadInputError("Give only one of --layouts, --try and --layout.")
    if output and output.parent != folder:
        loads.check_writable(output)
    passed_on = {"vllm_bin": vllm_bin, "startup_timeout": startup_timeout}
    passed_on = {name: value for name, value in passed_on.items() if value is not None}
    read_flags({"plan": "plan.json", **passed_on})
    if options.address or (options.devices or "").strip().lower() == "ray":
        passed_on["address"] = options.address or "auto"

    names = options.given().keys() & vars(PartialWorkload()).keys()
    traffic, _ = read_options({name: getattr(options, name) for name in names})
    shape = LoadOptions(traffic, options.trace, requests, agents, groups, turns, turn_len)
    plan, load = _planned(options, shape, chosen or [])
    loads.interrupt_on_sigterm()
    try:
        tuned = tuning.tune(
            plan,
            load,
            folder,
            layouts=len(chosen or ()) or (_USUAL_LAYOUTS if layouts is None else layouts),
            serve_arguments=[f"--{name.replace('_', '-')}={v}" for name, v in passed_on.items()],
            say=_say,
            progress=showing_progress,
        )
    except KeyboardInterrupt:
        _say(f"Interrupted. {folder} has the runs so far, and the same command resumes.")
        raise typer.Exit(loads.INTERRUPTED_STATUS) from None
    _save(tuned, folder, output)
    print(json.dumps(_document(tuned), indent=2) if as_json else _report(tuned, folder, output))


def _planned(options: PlanOptions, shape: LoadOptions, chosen: list[str]) -> tuple[Plan, "Load"]:
    """The planner fills in the workload, and then plans for exactly the load that it makes."""
    from orchestrator import api
    from orchestrator.planner.latency import rank_key

    shape.make_load()  # Its faults are told before a model is read.
    first = replace(options, trace=None).make_plan()
    context = first.pinned.max_model_len or first.model.max_positions
    load = shape.make_load(PartialWorkload(**vars(first.workload)))
    sent = load.within(context).workload
    workload = replace(sent, ttft_ms=first.workload.ttft_ms, tpot_ms=first.workload.tpot_ms)
    if not chosen:
        return api.replan(first, layout=options.layout, workload=workload), load
    plans = [api.replan(first, layout=pin, workload=workload) for pin in chosen]
    distinct = {plan.best.layout: plan.best for plan in plans}.values()
    ranked = sorted(distinct, key=lambda candidate: rank_key(candidate.predicted, workload))
    return replace(plans[0], candidates=tuple(ranked)), load


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _save(tuned: "Tuning", folder: Path, output: Path | None) -> None:
    from orchestrator import api
    from orchestrator.bench.page import render_page
    from orchestrator.discovery.files import write_text

    api.save_calibration(tuned.calibration, folder / "calibration.json")
    write_text(folder / "runs.html", render_page([trial.run for trial in tuned.trials]))
    for path in filter(None, (folder / "plan.json", output)):
        api.save_plan(tuned.plan, path)


def _document(tuned: "Tuning") -> dict[str, object]:
    measured = [
        {"layout": asdict(trial.candidate.layout), "summary": asdict(trial.run.summary)}
        for trial in tuned.trials
    ]
    skipped = [asdict(rejection) for rejection in tuned.skipped]
    return {"format": 1, "measured": measured, "skipped": skipped, "findings": tuned.findings}


def _report(tuned: "Tuning", folder: Path, output: Path | None) -> str:
    from orchestrator.bench.terminal import WIDTH, report

    calibration = tuned.calibration
    sentences = [
        *(f"Skipped {rejection.layout}: {rejection.reason}" for rejection in tuned.skipped),
        " ".join(tuned.findings),
        f"Calibrated on {calibration.runs} runs, with a median error of "
        f"{calibration.tpot_error:.0%} in TPOT and {calibration.ttft_error:.0%} in TTFT.",
    ]
    plan_path = shlex.quote(str(output or folder / "plan.json"))
    calibration_path = shlex.quote(str(folder / "calibration.json"))
    return "\n".join(
        [
            report([trial.run for trial in tuned.trials]),
            "",
            *(textwrap.fill(sentence, WIDTH, break_on_hyphens=False) for sentence in sentences),
            "",
            f"Serve it:    orchestrator serve --plan {plan_path}",
            f"Plan others: orchestrator plan ... --calibration {calibration_path}",
            f"Charts:      {folder / 'runs.html'}",
        ]
    )
