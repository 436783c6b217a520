"""Warnings about a candidate: queues, missed targets, risks and narrow fits."""

from collections.abc import Iterator

from orchestrator.backends import Backend
from orchestrator.planner.assumptions import Problem
from orchestrator.planner.candidate import deployment_of, error_bytes, risks
from orchestrator.planner.explain.cache import cache_warnings
from orchestrator.planner.explain.split import split_warnings
from orchestrator.planner.latency import Deployment
from orchestrator.planner.memory import Footprint
from orchestrator.spec.plan import Candidate, Prediction
from orchestrator.spec.units import show_bytes, show_ms, show_rate
from orchestrator.spec.workload import Workload

_KEEPS_UP = 0.97


def warnings(problem: Problem, candidate: Candidate) -> tuple[str, ...]:
    backend, layout, settings = problem.backend, candidate.layout, candidate.settings
    deployment = deployment_of(backend, layout, settings, candidate.memory)
    found = (
        queue_warning(deployment, problem.workload, candidate.predicted),
        *_missed_targets(problem, candidate),
        *cache_warnings(problem, candidate),
        *(split_warnings(problem, candidate) if candidate.prefill else ()),
        *risks(backend, candidate),
        *_changed_settings(problem, candidate),
        *_memory(backend, candidate),
        *backend.warnings(layout, settings),
        *backend.model.warnings,
        backend.device.caveat,
        _unmeasured(candidate),
    )
    return tuple(warning for warning in found if warning)


def queue_warning(deployment: Deployment, workload: Workload, prediction: Prediction) -> str | None:
    """A warning if the queue is most of TTFT, or never stops growing."""
    is_short = prediction.queue_ms < prediction.ttft_ms / 2 and not prediction.overloaded
    if not prediction.limit or is_short:
        return None
    settings, layout = deployment.settings, deployment.layout
    groups = layout.replicas * layout.dp
    each = f" in each of {groups} attention groups" if groups > 1 else ""
    is_remote = prediction.split and prediction.split.remote_fraction
    cause = {
        "max_num_seqs": f"max_num_seqs={settings.max_num_seqs}{each}",
        "kv": f"KV space ({deployment.memory.kv_tokens:,} tokens a replica)",
        "prefill": "the speed of the prefillers" if is_remote else "the speed of prefill",
        "transfer": "the link from the prefillers",
    }[prediction.limit]
    served, offered = prediction.output_tok_s / workload.output_len, workload.request_rate or 0.0
    if prediction.overloaded and served > _KEEPS_UP * offered and prediction.is_simulated:
        return f"Overloaded: limited by {cause}, it falls far behind when requests come fastest."
    if prediction.overloaded:
        return (
            f"Overloaded: limited by {cause}, it serves {show_rate(served)} of "
            f"{show_rate(offered)} requests a second, so the queue and TTFT grow without end."
        )
    return (
        f"TTFT cliff: limited by {cause}, {prediction.running:,.0f} requests run while "
        f"{prediction.waiting:,.0f} wait in the queue, which is {show_ms(prediction.queue_ms)} of "
        f"the mean TTFT of {show_ms(prediction.ttft_ms)}. TPOT does not show it."
    )


def _missed_targets(problem: Problem, candidate: Candidate) -> Iterator[str]:
    workload, predicted = problem.workload, candidate.predicted
    ttft_ms, tpot_ms, which = predicted.latencies_ms(workload.percentile)
    if workload.percentile and workload.has_targets and not problem.traffic:
        yield (
            f"The targets are for p{workload.percentile:g}, and only the means were checked: a "
            "saved plan does not keep its trace. Plan with --trace again to check them."
        )
    which = f"{which} " if workload.percentile else ""
    # An overloaded layout's TTFT depends only on how long one waits to measure it.
    ttft = "TTFT", 0.0 if predicted.overloaded else ttft_ms, workload.ttft_ms
    for name, value, target in ttft, ("TPOT", tpot_ms, workload.tpot_ms):
        if target and value > target:
            yield f"Predicted {which}{name} of {show_ms(value)} misses the target of {target:g} ms."


def _changed_settings(problem: Problem, candidate: Candidate) -> Iterator[str]:
    backend, settings, pinned = problem.backend, candidate.settings, problem.pinned
    if pinned.kv_dtype is None and settings.kv_dtype != settings.dtype:
        needs = filter(None, map(backend.needs_fp8_kv, candidate.layouts))
        reason = next(needs, "the checkpoint asks for it")
        yield f"The KV cache is fp8, not {settings.dtype}, which may cost accuracy: {reason}."
    computing = candidate.prefill.settings if candidate.prefill else settings
    if not computing.prefix_caching:
        yield "Prefix caching is off, so every prompt is prefilled whole, and is predicted so."
    if pinned.max_model_len is None and settings.max_model_len < backend.model.max_positions:
        remedy = "--kv-cache-bytes" if settings.kv_cache_bytes else "--max-model-len"
        yield (
            f"The context is shortened to {settings.max_model_len:,} of the model's "
            f"{backend.model.max_positions:,} tokens, to fit in memory. {remedy} changes it."
        )
    if (longest := problem.workload.longest_len or 0) > settings.max_model_len:
        share = candidate.predicted.refused_fraction
        in_all = f" In all, {share:.1%} of the requests would be." if share else ""
        yield (
            f"The longest request, of {longest:,} tokens, exceeds the context of "
            f"{settings.max_model_len:,} and would be refused.{in_all}"
        )


def _memory(backend: Backend, candidate: Candidate) -> Iterator[str]:
    layout, settings, count = candidate.layout, candidate.settings, backend.devices.count
    error = error_bytes(backend, settings)
    # A cache with twice the tokens that are needed, and twice the error in bytes, cannot be narrow.
    memory = candidate.memory
    prefill_tokens = backend.prefill_tokens(layout, settings)
    needed_tokens = layout.dp * (settings.max_model_len + prefill_tokens)
    is_ample = memory.kv_bytes > 2 * error and memory.kv_tokens > 2 * needed_tokens
    if not is_ample and not Footprint(backend, layout, settings).fitting(settings, error):
        yield (
            f"A narrow fit, and so uncertain: one request of {settings.max_model_len:,} tokens "
            f"would not fit if the engine took {show_bytes(error)} more than estimated."
        )
    if prefill_tokens:
        requests = Footprint(backend, layout, settings).max_concurrency(settings)
        yield (
            f"Prefill holds up to {prefill_tokens:,} of an attention group's KV tokens. "
            f"{backend.title} charges that to every request, so it will log a cache of about "
            f"{requests * settings.max_model_len:,.0f} tokens a group."
        )
    if candidate.devices < count:
        yield f"It leaves {count - candidate.devices:,} of the {count:,} devices idle."


def _unmeasured(candidate: Candidate) -> str | None:
    gaps = candidate.predicted.unmeasured
    return f"Few or no measurements back the prediction for: {'; '.join(gaps)}." if gaps else None
