"""Behaviour that others have published, reached through the planner's own choices."""

import pytest

from orchestrator import api

QWEN = "Qwen/Qwen3.5-397B-A17B-FP8"
DCP4, ATTENTION_DP4 = "tp=8,dcp=4,ep=8", "tp=2,dp=4,ep=8"
AGENT_TURNS = {"input_len": 20_700, "output_len": 150, "cached_fraction": 0.8}


def on_tpu(layout, clients, **options):
    return api.plan(QWEN, "tpu7x-8", layout=layout, concurrency=clients, **options).best


def warns_of_cliff(candidate):
    return any("TTFT cliff" in warning for warning in candidate.warnings)


@pytest.mark.parametrize("lengths", [AGENT_TURNS, {}], ids=["agent turns", "default lengths"])
def test_maxtext_dcp4_falls_off_a_ttft_cliff_with_16_slots(lengths):
    before, after = (on_tpu(DCP4, n, max_num_seqs=16, **lengths) for n in (16, 32))
    assert after.predicted.ttft_ms > 10 * before.predicted.ttft_ms
    assert after.predicted.tpot_ms == pytest.approx(before.predicted.tpot_ms)
    assert after.predicted.limit == "max_num_seqs"
    assert warns_of_cliff(after) and not warns_of_cliff(before)


def test_maxtext_attention_dp_has_slots_to_spare_and_pays_in_tpot():
    before, after = (on_tpu(ATTENTION_DP4, n, max_num_seqs=16, **AGENT_TURNS) for n in (16, 32))
    assert after.predicted.ttft_ms < 1.5 * before.predicted.ttft_ms
    assert after.predicted.tpot_ms > 1.3 * before.predicted.tpot_ms
    assert not warns_of_cliff(after)


def test_left_to_choose_the_planner_avoids_the_cliff():
    before, after = (on_tpu(DCP4, n, **AGENT_TURNS) for n in (16, 32))
    assert after.settings.max_num_seqs >= 32
    assert after.predicted.queue_ms == 0
    assert after.predicted.ttft_ms < 1.5 * before.predicted.ttft_ms
    assert not warns_of_cliff(after)


@pytest.mark.parametrize("devices", ["8xB200", "8xH200"])
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("input_len", "clients", "uses_dcp"),
    [(32_768, 4, False), (32_768, 64, True), (261_120, 1, True), (261_120, 4, True)],
)
def test_dcp_loses_at_low_load_and_wins_at_high_load_or_256k(
    reference_data, devices, engine, input_len, clients, uses_dcp
):
    """https://github.com/sgl-project/sglang/pull/33926"""
    model = reference_data / "models/moonshotai--Kimi-K2.5"
    load = {"input_len": input_len, "output_len": 1024, "concurrency": clients}
    plan = api.plan(model, devices, engine=engine, **load)
    assert (plan.best.layout.dcp > 1) == uses_dcp
    speed = {str(c.layout): c.predicted.output_tok_s for c in plan.candidates}
    assert (speed["tp=8,dcp=8"] > speed["tp=8"]) == uses_dcp
