"""A model's state as the admin routes and the gauges show it."""

from collections.abc import Iterator
from dataclasses import asdict

from orchestrator.serving.control.metrics import Reading
from orchestrator.serving.control.slot import Slot
from orchestrator.serving.control.steward import Steward
from orchestrator.serving.protocol import EngineInfo, Json
from orchestrator.spec.generation import EngineStats


def model_status(steward: Steward) -> Json:
    fleet, plan = steward.fleet, steward.fleet.plan
    traffic, advice = fleet.traffic, steward.advisor.advice
    seen = traffic.workload(plan.workload)
    return {
        "name": fleet.options.name,
        "adapters": sorted(fleet.adapters),
        "engine": {"name": plan.engine.name, "version": plan.engine.version},
        "devices": str(plan.devices),
        "layout": asdict(plan.best.layout),
        "max_model_len": plan.best.settings.max_model_len,
        "replicas_wanted": steward.wanted,
        "replicas": [_replica(fleet.options.name, slot) for slot in fleet.slots.values()],
        "waiting": fleet.router.num_waiting,
        "waiting_for": steward.rollout.detail,
        "change": asdict(steward.change),
        "halted": steward.halted,
        "failures": [{"replica": one.replica, "cause": one.cause} for one in fleet.failures],
        "workload": asdict(plan.workload),
        "predicted": {
            "ttft_ms": plan.best.predicted.ttft_ms,
            "tpot_ms": plan.best.predicted.tpot_ms,
        },
        "measured": {
            "requests": len(traffic.ttft),
            "ttft_ms": traffic.ttft.mean_ms(),
            "tpot_ms": traffic.tpot.mean_ms(),
            "workload": seen and asdict(seen),
        },
        "advice": advice
        and {
            "layout": asdict(advice.plan.best.layout),
            "predicted_gain": advice.gain,
            "predicted_ttft_ms": advice.plan.best.predicted.ttft_ms,
            "predicted_tpot_ms": advice.plan.best.predicted.tpot_ms,
        },
    }


def _replica(model: str, slot: Slot) -> Json:
    record, best = slot.record, slot.spec.plan.best
    info, stats = (record.info, record.stats) if record else (EngineInfo(), EngineStats())
    return {
        "id": record.id if record else slot.name,
        "model": model,
        "state": slot.state,
        "pid": record and record.pid,
        "detail": record.detail if record else f"reserving {slot.site}",
        "layout": asdict(best.layout),
        "ranks": [asdict(rank) for rank in info.ranks],
        "kv_tokens": info.kv_tokens,
        "planned_kv_tokens": best.memory.kv_tokens,
        "kv_usage": stats.kv_usage,
        "running": stats.running,
        "waiting": stats.waiting,
        "warnings": list(record.warnings) if record else [],
    }


def readings(steward: Steward) -> Iterator[Reading]:
    fleet, targets = steward.fleet, steward.fleet.plan.workload
    whole = (*fleet.labels(), "")
    yield Reading("replicas_ready", whole, len(fleet.ready))
    yield Reading("replicas_wanted", whole, steward.wanted)
    yield Reading("requests_waiting", whole, fleet.router.num_waiting)
    yield Reading("target_time_to_first_token_seconds", whole, _seconds(targets.ttft_ms))
    yield Reading("target_time_per_output_token_seconds", whole, _seconds(targets.tpot_ms))
    if advice := steward.advisor.advice:
        advised = (fleet.options.name, advice.plan.best.layout.label, "")
        yield Reading("advised_layout_gain_ratio", advised, advice.gain)
    for slot in fleet.slots.values():
        if not (record := slot.record):
            continue
        labels, best = (*fleet.labels(slot), record.id), slot.spec.plan.best
        values = {
            "replica_ready": slot.state == "ready",
            "requests_running": record.stats.running,
            "requests_waiting": record.stats.waiting,
            "kv_cache_usage_ratio": record.stats.kv_usage,
            "kv_cache_tokens": record.info.kv_tokens,
            "kv_cache_planned_tokens": best.memory.kv_tokens,
            "kv_cache_copies": best.memory.kv_copies,
            "predicted_time_to_first_token_seconds": _seconds(best.predicted.ttft_ms),
            "predicted_time_per_output_token_seconds": _seconds(best.predicted.tpot_ms),
        }
        yield from (Reading(name, labels, value) for name, value in values.items())
        for rank in record.info.ranks:
            yield Reading("rank_kv_cache_bytes", (*labels, str(rank.rank)), rank.kv_bytes)


def _seconds(milliseconds: float | None) -> float | None:
    return None if milliseconds is None else milliseconds / 1000
