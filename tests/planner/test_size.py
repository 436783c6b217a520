"""`size`, and the remedies that `plan` offers for a missed target. `plan` itself checks each."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import orchestrator
from orchestrator import BadInputError, NoFleetError, NoLayoutError, api
from orchestrator.planner.capacity import first_true
from tests.planner.cases import GLM, GPT_OSS, LLAMA_8B, LLAMA_70B, pinned

CACHED = {"input_len": "64k", "output_len": 500, "cached_fraction": 0.9, "max_model_len": "200k"}
TARGETS = {"ttft_ms": 2000, "tpot_ms": 40}
LOADS = st.one_of(
    st.fixed_dictionaries({"request_rate": st.floats(0.2, 30)}),
    st.fixed_dictionaries({"concurrency": st.integers(1, 600)}),
    st.fixed_dictionaries({"request_rate": st.floats(0.2, 10), "percentile": st.just(95)}),
    st.fixed_dictionaries(
        {
            "agents": st.integers(10, 300),
            "turn_len": st.just("2k"),
            "think_time": st.just(20),
            "percentile": st.sampled_from([None, 90]),
        }
    ),
)


def meets_targets(model, devices, **given):
    try:
        return api.plan(model, devices, **given).best.predicted.meets_targets
    except NoLayoutError:
        return False


@given(
    st.sampled_from([LLAMA_8B, LLAMA_70B, GPT_OSS]),
    st.sampled_from(["H100", "B200"]),
    LOADS,
    st.sampled_from([1500, 4000]),
    st.sampled_from([30, 60]),
)
@settings(max_examples=10)
def test_the_count_meets_the_targets_and_the_next_smaller_does_not(
    model, device, load, ttft_ms, tpot_ms
):
    asked = load | {"input_len": "8k", "output_len": 200, "ttft_ms": ttft_ms, "tpot_ms": tpot_ms}
    option = orchestrator.size(model, device, **asked).best
    count = option.devices
    assert count <= 8 or count % 8 == 0
    plan = api.plan(model, f"{count}x{device}", **asked)
    assert plan.best.predicted.meets_targets
    assert plan.best == option.plan.best
    fewer = count - (8 if count > 8 else 1)
    assert not fewer or not meets_targets(model, f"{fewer}x{device}", **asked)


@given(st.integers(0, 40), st.integers(0, 40), st.integers(1, 40))
def test_the_search_finds_the_boundary_from_any_guess(boundary, guess, count):
    assert first_true(count, guess, lambda n: n >= boundary) == min(boundary, count)


@pytest.mark.parametrize("percentile", [None, 95])
def test_the_most_requests_a_second_are_met_and_a_fifth_more_are_not(percentile):
    asked = TARGETS | {"percentile": percentile}
    option = orchestrator.size(LLAMA_70B, "H200", request_rate=12, **asked).best
    best = option.plan.best
    asked |= {"layout": best.layout, "max_num_seqs": best.settings.max_num_seqs}
    asked |= {"max_num_batched_tokens": best.settings.max_num_batched_tokens}
    rate, pool = option.max_request_rate, option.plan.devices
    assert rate >= 12
    assert meets_targets(LLAMA_70B, pool, request_rate=rate, **asked)
    assert not meets_targets(LLAMA_70B, pool, request_rate=1.2 * rate, **asked)


def test_options_come_cheapest_first_or_else_fewest_first():
    def sized(**prices):
        types = ["H100", "NVIDIA B200"]
        return orchestrator.size(
            LLAMA_70B, types, prices=prices, request_rate=20, **TARGETS
        ).options

    fewest, most = sized()
    assert (fewest.device, most.device, most.cost_per_hour) == ("B200", "H100", None)
    assert fewest.devices < most.devices
    cheap, dear = sized(h100=1, B200="60")
    assert (cheap.device, cheap.cost_per_hour) == ("H100", most.devices)
    assert dear.cost_per_hour == 60 * fewest.devices
    tokens_an_hour = 20 * 512 * 3600
    assert cheap.cost_per_million_output_tokens == pytest.approx(
        most.devices / tokens_an_hour * 1e6
    )


@pytest.mark.parametrize(("name", "host"), [("v6e", 4), ("tpu7x", 8), ("p5.48xlarge", 8)])
def test_slices_and_instances_come_whole(name, host):
    option = orchestrator.size(LLAMA_70B, name, request_rate=30, **TARGETS).best
    assert option.devices % host == 0
    assert option.plan.devices.count == option.devices > host


def test_a_type_that_cannot_do_it_is_named_with_the_reason():
    sizing = orchestrator.size(GLM, ["A100", "B200"], request_rate=1)
    assert [option.device for option in sizing.options] == ["B200"]
    assert "no sparse MLA kernels" in sizing.rejected[0].reason
    with pytest.raises(NoFleetError, match="H100: Even 16,384 devices miss the targets"):
        orchestrator.size(LLAMA_8B, "H100", request_rate=1, tpot_ms=0.1)


@pytest.mark.parametrize(
    ("types", "given", "message"),
    [
        ([], {}, "--device-type H200"),
        (["8xH100"], {}, "without a count"),
        (["H100"], {"request_rate": None}, "Give the load"),
        (["H100"], {"request_rate": None, "concurrency": 4}, "give a target"),
        (["H100"], {"prices": {"H200": 3}}, "no --device-type"),
        (["H100"], {"prices": {"H100": "3,5"}}, "a number like 3.5"),
        (["H100"], {"prices": {"H100": -1}}, "a number like 3.5"),
        (["H100"], {"prices": {"H100": 1, "h100": 2}}, "twice"),
        (["H100"], {"layout": "tp=1,replicas=2"}, "finds the number of replicas"),
    ],
)
def test_bad_input(types, given, message):
    with pytest.raises(BadInputError, match=message):
        orchestrator.size(LLAMA_8B, types, **{"request_rate": 1} | given)


def check_remedies(model, plan, **asked):
    """Plans each remedy as a user would. Returns the changes that were said to be enough."""
    enough = []
    for remedy in plan.remedies:
        change, verdict, layout = re.match(
            r"Tried (.+?), which (.+?): with (\S+),", remedy
        ).groups()
        pool = re.search(r"\((.+)\)", change)
        flags = re.findall(r"--(\S+) (\S+)", change)
        changed = asked | {name.replace("-", "_"): value for name, value in flags}
        result = pinned(model, pool[1] if pool else plan.devices, layout, **changed).predicted
        assert result.meets_targets == (verdict == "meets the targets")
        assert result.summary(plan.workload.percentile) in remedy
        enough += [change] * result.meets_targets
    return enough


def test_an_overloaded_plan_says_how_many_devices_it_needs_and_offers_nothing_untried():
    asked = CACHED | TARGETS | {"request_rate": 20, "kv_dtype": "fp8"}
    plan = api.plan(GLM, "4x8xH200", **asked)
    assert plan.best.predicted.overloaded
    assert "devices" in check_remedies(GLM, plan, **asked)[-1]
    said = " ".join([*plan.remedies, *plan.best.why, *plan.best.warnings])
    assert "FP8 KV" not in said
    assert "--kv-dtype" not in said
    assert "ms TTFT" not in plan.best.why[0]


def test_speculation_is_offered_where_it_meets_the_targets():
    asked = CACHED | {"concurrency": 32, "kv_dtype": "fp8", "ttft_ms": 2000}
    asked["tpot_ms"] = 0.9 * api.plan(GLM, "8xH200", **asked).best.predicted.tpot_ms
    plan = api.plan(GLM, "8xH200", **asked)
    assert not plan.best.predicted.meets_targets
    assert any("--speculative-tokens 3" in one for one in check_remedies(GLM, plan, **asked))


def test_offload_is_offered_where_the_cache_is_too_small():
    asked = {"agents": 200, "turns": 10, "turn_len": "3k", "think_time": 240, "ttft_ms": 2000}
    plan = api.plan(LLAMA_70B, "8xH200", layout="tp=8", **asked)
    enough = check_remedies(LLAMA_70B, plan, **asked)
    assert any("--kv-offload-bytes" in one for one in enough)


def test_a_plan_that_meets_its_targets_has_no_remedies():
    assert (
        api.plan(LLAMA_8B, "1xH100", concurrency=2, **TARGETS, require_targets=True).remedies == ()
    )


def test_pools_under_one_request_rate_are_compared_by_what_they_could_take():
    plan = api.plan(LLAMA_70B, ["8xH100", "8xB200"], request_rate=2, **TARGETS)
    rates = dict(re.findall(r"(8x\w+): [^;]+; it takes up to (\S+) requests", plan.notes[-1]))
    assert float(rates["8xB200"]) > float(rates["8xH100"]) > 2


def test_a_rate_of_thousands_is_written_out():
    plan = api.plan(LLAMA_8B, ["64xH100", "64xB200"], request_rate=2, input_len=64, output_len=8)
    assert re.search(r"it takes up to \d+,\d{3} requests", plan.notes[-1])


def test_dcp_is_compared_at_the_same_type_of_kv():
    given = CACHED | {"engine_version": "0.32.0", "concurrency": 32}
    sharded = pinned(GLM, "8xH200", "tp=8,dcp=2", **given)
    plain = pinned(GLM, "8xH200", "tp=8", kv_dtype="fp8", **given)
    assert pinned(GLM, "8xH200", "tp=8", **given).settings.kv_dtype == "bf16"
    assert any(f"against {plain.memory.kv_tokens:,}, both in fp8" in why for why in sharded.why)


def test_agents_without_a_ttft_target_stop_growing_once_they_saturate():
    agents = {"agents": 4, "turns": 2, "turn_len": "8k", "think_time": 10, "tpot_ms": 5000}
    rate = orchestrator.size(LLAMA_8B, "H100", **agents).best.max_request_rate
    flooded = pinned(LLAMA_8B, "1xH100", "tp=1", input_len="8k", output_len=128, concurrency=200)
    assert 0.3 < rate / (flooded.predicted.output_tok_s / 128) < 1.3
