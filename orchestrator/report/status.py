"""A running server's status for a terminal: its replicas, its latency and its notes."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import Any

from orchestrator.report.table import TERMINAL_WIDTH, align
from orchestrator.spec.layout import Layout
from orchestrator.spec.units import counted

Json = dict[str, Any]
_MIN_HIT_RATE_GAIN = 0.02
_FAILURES_SHOWN = 3


def status_text(status: Json) -> str:
    """The document of `/admin/status` as text, with one block for each model."""
    return "\n\n".join("\n".join(_model_lines(model)) for model in status["models"])


def _model_lines(model: Json) -> Iterator[str]:
    ready = Counter(one.get("role") for one in model["replicas"] if one["state"] == "ready")
    prefill = model.get("prefill")
    engine, measured, predicted = model["engine"], model["measured"], model["predicted"]
    yield f"{model['name']} on {model['devices']} with {engine['name']} {engine['version']}"
    yield (
        f"{Layout(**model['layout'])}: {ready.total() - ready['prefill']} of "
        f"{model['replicas_wanted']} {'decoders' if prefill else 'replicas'} ready, "
        f"{counted(model['waiting'], 'request')} waiting for one"
    )
    if prefill:
        yield from _prefill_lines(prefill, ready["prefill"])
    yield ""
    header = ["Replica", "State", "Layout", "Nodes", "KV use", "KV tokens", "Planned", "Running"]
    rows = [header, *map(_replica_row, model["replicas"])]
    roles = [replica.get("role", "both") for replica in model["replicas"]]
    if set(roles) - {"both"}:
        for row, role in zip(rows, ["Role", *roles], strict=True):
            row.insert(1, role)
    yield from align(rows)
    yield ""
    requests = counted(measured["requests"], "request")
    yield from align(
        [
            ["", "TTFT ms", "TPOT ms", "Workload"],
            _latency_row(f"Measured ({requests})", measured, measured),
            _latency_row("Predicted", predicted, model),
        ]
    )
    if notes := list(_notes(model)):
        yield from (
            "",
            *(textwrap.fill(note, TERMINAL_WIDTH, break_on_hyphens=False) for note in notes),
        )


def _prefill_lines(prefill: Json, ready: int) -> Iterator[str]:
    yield (
        f"{Layout(**prefill['layout'])}: {ready} of {prefill['replicas_wanted']} prefillers ready, "
        f"{counted(prefill['waiting'], 'request')} waiting for one"
    )
    took = "" if (ms := prefill["transfer_ms"]) is None else f" ({ms:,.1f} ms to the first token)"
    yield (
        f"Transfers: {prefill['remote_prefills']:,} done{took}, {prefill['failed_transfers']:,} "
        f"failed, {counted(prefill['fallback_prefills'], 'request')} found no prefiller"
    )


def _replica_row(replica: Json) -> list[str]:
    nodes = dict.fromkeys((rank["node"], rank["address"]) for rank in replica["ranks"])
    first, more = next(iter(nodes), ("", "-")), len(nodes) - 1
    return [
        replica["id"][-8:],
        replica["state"],
        str(Layout(**replica["layout"] | {"replicas": 1})),
        first[1] + (f" +{more}" if more > 0 else ""),
        f"{replica['kv_usage']:.0%}",
        f"{replica['kv_tokens']:,}" if replica["kv_tokens"] else "-",
        f"{replica['planned_kv_tokens']:,}",
        str(replica["running"]),
    ]


def _latency_row(title: str, latency: Json, holder: Json) -> list[str]:
    times = ("-" if ms is None else f"{ms:,.1f}" for ms in (latency["ttft_ms"], latency["tpot_ms"]))
    if not (workload := holder["workload"]):
        return [title, *times, "too few requests to tell"]
    load = (
        f"{workload['concurrency']:,} at once"
        if workload["concurrency"]
        else f"{workload['request_rate']:g} a second"
    )
    return [title, *times, f"{workload['input_len']:,} in, {workload['output_len']:,} out, {load}"]


def _notes(model: Json) -> Iterator[str]:
    if advice := model["advice"]:
        layout = flags = str(Layout(**advice["layout"]))
        if degrees := advice.get("prefill_layout"):
            layout = f"{Layout(**degrees)} → {layout}"
            flags += f" --prefill-layout {Layout(**degrees)}"
        hits, rates = "", advice.get("predicted_hit_rates")
        if rates and rates["advised"] - rates["running"] >= _MIN_HIT_RATE_GAIN:
            hits = f"raise the hit rate from {rates['running']:.0%} to {rates['advised']:.0%}, and "
        yield (
            f"Advice: {layout} is predicted to {hits}give {advice['predicted_gain']:.0%} more "
            "tokens a second on the traffic seen. To move:"
        )
        yield f"orchestrator apply --layout {flags} --model {shlex.quote(model['name'])}"
    if (change := model["change"])["state"] != "done":
        yield f"The move to {change['layout']}: {change['state']}. {change['detail']}".strip()
    if model["waiting_for"]:
        yield f"It is {model['waiting_for']}."
    for replica in model["replicas"]:
        if replica["detail"]:
            yield f"Replica {replica['id'][-8:]} is {replica['detail']}."
        yield from (f"Warning for {replica['id']}: {text}" for text in replica["warnings"])
    for failure in model["failures"][-_FAILURES_SHOWN:]:
        yield f"Replica {failure['replica']} failed: {failure['cause']}"
    if cause := model.get("unhealthy"):
        yield f"Unhealthy: a replica does not start, and is tried again until it does. {cause}"
    if model["halted"]:
        yield f"No more replicas are started until a plan is applied. {model['halted']}"
