"""Each alert, firing and quiet, under `promtool test rules`."""

import json

import pytest

from dashboards.alerts import ALERTS
from dashboards.promql import TPOT, TTFT
from tests.deploy.tools import ROOT, output, program

pytestmark = pytest.mark.deploy

MINUTES = 90


def steady(value):
    return f"{value}x{MINUTES}"


def latency(histogram, *phases):
    """100 requests a minute. Each phase is its minutes and its mean."""
    total, sums = 0, [0]
    for minutes, mean_s in phases:
        sums += [total := total + 100 * mean_s for _ in range(minutes)]
    return {f"{histogram}_sum": " ".join(map(str, sums)), f"{histogram}_count": f"0+100x{MINUTES}"}


def against_target(histogram, *phases):
    return latency(histogram, *phases) | {f"target_{histogram}": steady(1)}


def load(running, waiting, tpot_s, bound="target"):
    gauges = {"requests_running": running, "requests_waiting": waiting, f"{bound}_{TPOT}": 0.05}
    return latency(TPOT, (MINUTES, tpot_s)) | {name: steady(n) for name, n in gauges.items()}


def burning(name, histogram):
    return {
        (name, "over for an hour", True): against_target(histogram, (90, 1.2)),
        (name, "far over for a quarter", True): against_target(histogram, (75, 0.5), (15, 9)),
        (name, "within", False): against_target(histogram, (90, 0.9)),
        (name, "a short spell", False): against_target(histogram, (78, 0.5), (12, 1.5)),
        (name, "recovered", False): against_target(histogram, (80, 3), (10, 0.5)),
        (name, "no target", False): latency(histogram, (90, 9)),
    }


QUEUEING, FAILURES = "QueueingWhileTpotHealthy", "replica_failures_total"
CASES = {
    **burning("TtftBudgetBurning", TTFT),
    **burning("TpotBudgetBurning", TPOT),
    # The load of MaxText's published dcp=4 run, by Little's law: 16 decode while 14 wait.
    (QUEUEING, "the DCP cliff", True): load(16, 14, 0.0326),
    (QUEUEING, "judged by the prediction", True): load(16, 14, 0.06, "predicted"),
    (QUEUEING, "no queue", False): load(30, 0, 0.0326),
    (QUEUEING, "a short queue for its batch", False): load(200, 14, 0.0326),
    (QUEUEING, "plain overload", False): load(16, 14, 0.06),
    (QUEUEING, "far over the prediction", False): load(16, 14, 0.1, "predicted"),
    ("KvCacheNearlyFull", "full", True): {"kv_cache_usage_ratio": steady(0.95)},
    ("KvCacheNearlyFull", "roomy", False): {"kv_cache_usage_ratio": steady(0.85)},
    ("KvCacheNearlyFull", "a burst", False): {"kv_cache_usage_ratio": "0.5x82 1x7"},
    ("KvCacheNearlyFull", "replaced", False): {"kv_cache_usage_ratio": "1x87 stale"},
    ("ReplicasRestarting", "twice", True): {FAILURES: "0x70 1x9 2x9"},
    ("ReplicasRestarting", "once", False): {FAILURES: "0x80 1x9"},
    ("ReplicasRestarting", "long ago", False): {FAILURES: "0x20 5x69"},
    ("NoReadyReplica", "none", True): {"replicas_ready": "1x85 0x4"},
    ("NoReadyReplica", "one", False): {"replicas_ready": steady(1)},
    ("NoReadyReplica", "a quick restart", False): {"replicas_ready": "1x88 0x1"},
    ("Down", "failing", True): {"up": "1x80 0x9"},
    ("Down", "gone", True): {"up": "1x80 stale"},
    ("Down", "scraped", False): {},
}


def test_every_alert_has_a_firing_and_a_quiet_case():
    covered = {(f"Orchestrator{name}", fires) for name, _, fires in CASES}
    assert covered == {(alert.name, fires) for alert in ALERTS for fires in (True, False)}


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}: {case[1]}")
def test_it_alone_fires_or_none_does(case, tmp_path):
    name, _, fires = case
    series = [
        {"series": f'{prefix}{metric}{{job="orchestrator",model="m"}}', "values": values}
        for metric, values in ({"up": steady(1)} | CASES[case]).items()
        for prefix in ["" if metric == "up" else "orchestrator_"]
    ]
    # Slow decoding is an alert of its own.
    expected = ["TpotBudgetBurning"] if case[1] == "plain overload" else [name] * fires
    firing = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{MINUTES}m",
        "exp_samples": [
            {"labels": f'{{alertname="Orchestrator{n}"}}', "value": 1} for n in expected
        ],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [firing]}
    suite = {"rule_files": [str(ROOT / "dashboards" / "alerts.yml")], "tests": [test]}
    (tmp_path / "suite.json").write_text(json.dumps(suite))
    output(program("promtool"), "test", "rules", tmp_path / "suite.json")
