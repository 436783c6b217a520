"""The planner's entry point: the best plan over several pools."""

from collections.abc import Sequence
from dataclasses import replace

from orchestrator.backends import Backend
from orchestrator.planner.assumptions import (
    Problem,
    check_ranges,
    complete_workload,
    make_problem,
)
from orchestrator.planner.candidate import order
from orchestrator.planner.capacity import max_request_rate
from orchestrator.planner.explain.remedies import remedies, split_remedies
from orchestrator.planner.explain.targets import remedies_for_targets
from orchestrator.planner.latency import meets_targets
from orchestrator.planner.layouts import LayoutPins
from orchestrator.planner.ranking import Ranking
from orchestrator.planner.search import plan_of
from orchestrator.planner.traffic import Traffic, traffic_of
from orchestrator.spec.errors import BadInputError
from orchestrator.spec.plan import NoLayoutError, Plan
from orchestrator.spec.settings import PartialSettings
from orchestrator.spec.units import show_rate
from orchestrator.spec.workload import Demand, Workload

_REJECTIONS_QUOTED = 3


def best_plan(
    backends: Sequence[Backend],
    pins: LayoutPins,
    given: Demand,
    pinned: PartialSettings,
) -> Plan:
    """The best plan on any pool, or a `NoLayoutError` that says what would work.

    Each backend stands for one pool. All are planned for the same workload.
    """
    largest = max(backends, key=lambda b: b.devices.count * b.device.memory_bytes)
    workload, traffic, notes = completed(given, largest, pins, pinned)
    problems = _problems(backends, workload, pinned, traffic)
    rankings = [Ranking(problem, pins) for problem in problems]
    searched = [(ranking.problem, ranking.pinned, plan_of(ranking)) for ranking in rankings]
    if working := [(problem, plan) for problem, _, plan in searched if plan.candidates]:
        problem, best = min(working, key=lambda found: order(found[0], found[1].best))
        notes += problem.backend.notes()
        notes += _pool_choice(best, [(problem, plan) for problem, _, plan in searched])
        return replace(_with_remedies(problem, best), notes=tuple(notes), trace=given.trace)
    problem, pin, plan = next((x for x in searched if x[0].backend is largest), searched[0])
    changes = split_remedies(problem, pins) if pins.prefill else remedies(problem, pin)
    advice = (*_unequal_pools(backends), *changes)
    raise failure(replace(plan, notes=tuple(notes)), advice)


def completed(
    given: Demand, backend: Backend, pins: LayoutPins, pinned: PartialSettings
) -> tuple[Workload, Traffic | None, list[str]]:
    """The workload with its defaults and its reuse, its requests, and notes on what was assumed."""
    check_ranges(given.workload)
    check_ranges(pinned)
    workload, notes = complete_workload(given.workload, backend.model, backend.devices, pinned)
    if pinned.local_prefill_tokens is not None and not pins.may_split:
        notes.append("--local-prefill-tokens does nothing until the deployment is split.")
    traffic = traffic_of(workload, given.trace)
    if traffic and given.predicts_hits:
        workload = replace(workload, reuse=traffic.reuse(workload))
    return workload, traffic, [*notes, *given.notes, *(traffic.notes if traffic else ())]


def check_targets(plan: Plan) -> None:
    """Raises NoLayoutError, with the plan, if its best layout misses a target or is overloaded."""
    best, workload = plan.best, plan.workload
    if not meets_targets(best.predicted, workload):
        nearest = f"{best.name}: {best.predicted.summary(workload.percentile)}"
        headline = f"No layout meets the targets on {plan.devices}. The nearest is {nearest}."
        raise NoLayoutError("\n  ".join([headline, *plan.remedies]), plan)


def _with_remedies(problem: Problem, plan: Plan) -> Plan:
    if meets_targets(plan.best.predicted, problem.workload):
        return plan
    return replace(plan, remedies=tuple(remedies_for_targets(problem, plan.candidates)))


def _problems(
    backends: Sequence[Backend],
    workload: Workload,
    pinned: PartialSettings,
    traffic: Traffic | None,
) -> list[Problem]:
    """One pool that cannot take the model does not rule out the others."""
    problems, errors = [], []
    for backend in backends:
        try:
            problems.append(make_problem(backend, workload, pinned, traffic))
        except BadInputError as error:
            errors.append(error)
    if not problems:
        raise errors[0]
    return problems


def _unequal_pools(backends: Sequence[Backend]) -> list[str]:
    if len(backends) == 1:
        return []
    pools = " and ".join(str(backend.devices) for backend in backends)
    return [
        f"{pools} were tried one at a time. The planner cannot plan a replica across unequal "
        "devices, even as pipeline stages. To use them together, list them as one pool with the "
        "figures of the smallest."
    ]


def _pool_choice(best: Plan, searched: list[tuple[Problem, Plan]]) -> list[str]:
    """Under a load that sets the throughput, pools differ in what more they could take."""
    if len(searched) == 1:
        return []
    workload, verdicts = best.workload, []
    for problem, plan in sorted(searched, key=lambda found: found[1] is not best):
        if not plan.candidates:
            verdicts.append(f"No layout works on {plan.devices}.")
            continue
        verdict = f"{plan.devices}: {plan.best.predicted.summary(workload.percentile)}"
        if workload.request_rate or workload.think_time:
            rate = max_request_rate(problem, plan.best)
            verdict += (
                f"; it takes up to {show_rate(rate)} requests a second"
                f"{' within the targets' * workload.has_targets}, or "
                f"{show_rate(rate / plan.devices.count)} a device"
            )
        verdicts.append(f"{verdict}.")
    return [
        f"A plan uses one pool of equal devices, and {best.devices} is the best. "
        f"{' '.join(verdicts)} `orchestrator size` compares their costs."
    ]


def failure(plan: Plan, advice: tuple[str, ...]) -> NoLayoutError:
    """Quotes the largest and plainest layouts, which are the ones that people try first."""
    engine = f"{plan.engine.name} {plan.engine.version}"
    in_order = sorted(plan.rejected, key=lambda r: (-r.layout.ranks, r.layout.dcp, -r.layout.tp))
    by_reason: dict[str, str] = {}
    for rejection in in_order:
        by_reason.setdefault(rejection.reason, rejection.name)
    quoted = list(by_reason.items())[:_REJECTIONS_QUOTED]
    subject = "The layout does not work" if len(in_order) == 1 else "No layout works"
    lines = [f"{subject} for {plan.model.name} on {plan.devices} with {engine}."]
    lines += [f"  {layout}: {reason}" for reason, layout in quoted]
    if len(in_order) > len(quoted):
        lines.append(f"  ... and {len(in_order) - len(quoted)} more, which --json lists.")
    return NoLayoutError("\n".join([*lines, *advice]), replace(plan, notes=plan.notes + advice))
