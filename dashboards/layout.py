"""Layout: is this the right one, and was the change a good one?"""

from dataclasses import replace

from grafana_foundation_sdk.builders.dashboard import Dashboard
from grafana_foundation_sdk.models import units

from dashboards.panels import IN_RANGE, NOW, Panel, board, count, figure, graph
from dashboards.promql import QUEUE, TPOT, TTFT

_LAYOUT = "{{layout}}"
_BY_LAYOUT = replace(NOW, by="layout")
_BY_REPLICA = replace(NOW, by="replica")


def dashboard() -> Dashboard:
    rows = {
        "At a glance": _at_a_glance(),
        "KV cache": _kv_cache(),
        "Predicted and measured": [
            _beside_prediction("TTFT", TTFT),
            _beside_prediction("TPOT", TPOT),
        ],
        "Layouts in the time range, side by side": _side_by_side(),
        "Replicas": _replicas(),
    }
    return board("Layout", "Whether the layout suits the traffic.", rows)


def _at_a_glance() -> list[Panel]:
    advice = _BY_LAYOUT.highest("advised_layout_gain_ratio")
    running = _BY_LAYOUT.highest("replicas_wanted")
    return [
        figure(
            "Running layout",
            "With its ready replicas. Two layouts show during a change.",
            units.Short,
            {_LAYOUT: _BY_LAYOUT.total("replica_ready")},
        ),
        figure(
            "Advised layout",
            "The planner's choice for recent traffic, with its predicted gain in throughput. "
            "At 0% it has nothing better than the running layout.",
            units.PercentUnit,
            {_LAYOUT: f"{advice} or on () (0 * {running})"},
            {None: "green", 0.1: "orange"},
        ).decimals(0),
        figure(
            "KV copies",
            "Times that each token is stored. Above 1, a higher dcp would hold more tokens.",
            units.Short,
            {"copies": NOW.highest("kv_cache_copies")},
            {None: "green", 1.01: "orange"},
        ),
        count(
            "Restarts",
            "Replicas that failed or did not start in the time range.",
            IN_RANGE.increase("replica_failures"),
            {None: "green", 0.5: "red"},
        ),
    ]


def _kv_cache() -> list[Panel]:
    by_rank = replace(NOW, by="replica, rank")
    usage = _BY_REPLICA.highest("kv_cache_usage_ratio")
    rank_bytes = by_rank.highest("rank_kv_cache_bytes")
    return [
        graph(
            "KV use per replica",
            "Near 100%, new requests wait and running ones are preempted.",
            units.PercentUnit,
            {"{{replica}}": usage},
        ).max(1),
        graph(
            "KV use per rank",
            "Each rank's allocation times its replica's use. Ranks differ under an uneven split.",
            units.BytesIEC,
            {"{{replica}} rank {{rank}}": f"{rank_bytes} * on (replica) group_left {usage}"},
            {"largest allocation": NOW.highest("rank_kv_cache_bytes")},
        ),
        graph(
            "KV capacity",
            "Tokens over all replicas: as the engines allocated, and as the plan expected.",
            units.Short,
            {_LAYOUT: _BY_LAYOUT.total("kv_cache_tokens")},
            {"planned": NOW.total("kv_cache_planned_tokens")},
        ),
        graph(
            "Preemptions",
            "Requests put back in the queue for want of KV space.",
            units.RequestsPerSecond,
            {"preempted": NOW.rate("preemptions")},
        ),
    ]


def _beside_prediction(name: str, histogram: str) -> Panel:
    return graph(
        f"Mean {name}",
        "The prediction is for the planned workload, so other traffic will differ from it.",
        units.Seconds,
        {_LAYOUT: _BY_LAYOUT.mean(histogram)},
        {"predicted": NOW.highest(f"predicted_{histogram}")},
    )


def _side_by_side() -> list[Panel]:
    each = replace(IN_RANGE, by="layout")
    while_busy = f"({_BY_LAYOUT.rate('generated_tokens')} > 0)[$__range:$__interval]"
    capacity = f"last_over_time({NOW.raw('kv_cache_tokens')}[$__range])"
    figures = {
        "Mean TTFT by layout": (units.Seconds, each.mean(TTFT)),
        "Mean TPOT by layout": (units.Seconds, each.mean(TPOT)),
        "Mean queue time by layout": (units.Seconds, each.mean(QUEUE)),
        "p99 TTFT by layout": (units.Seconds, each.percentile(99, TTFT)),
        "Tokens a second while busy": (units.Short, f"avg_over_time({while_busy})"),
        "KV tokens a replica": (units.Short, each.over("max", capacity)),
    }
    description = "Choose a time range that spans the change, with like traffic on both sides."
    return [
        figure(title, description, unit, {_LAYOUT: query}).height(5)
        for title, (unit, query) in figures.items()
    ]


def _replicas() -> list[Panel]:
    return [
        graph(
            "Ready replicas",
            "A change of layout shows as one line handing over to another.",
            units.Short,
            {_LAYOUT: _BY_LAYOUT.total("replica_ready")},
            {"wanted": NOW.total("replicas_wanted")},
        ).decimals(0),
        graph(
            "Restarts and resumed requests",
            "`orchestrator status` gives each failure's cause.",
            units.Short,
            {
                "restarts": NOW.increase("replica_failures"),
                "requests resumed": NOW.increase("requests_resumed"),
            },
        ).decimals(0),
    ]
