"""What the planner promises for this engine is what a rank then holds."""

import json

import pytest

import orchestrator
from orchestrator.backends.builtin.rules import MODEL_TYPES
from orchestrator.engine.config import EngineConfig
from orchestrator.engine.kernels import Linear
from orchestrator.engine.models import FAMILIES
from orchestrator.spec.errors import BadInputError
from orchestrator.spec.plan import NoLayoutError
from orchestrator.spec.replica_group import ReplicaGroup
from tests.engine.checkpoints import save_in_fp8
from tests.engine.replica import running

SMALL = {"input_len": 32, "output_len": 8, "max_model_len": 256, "max_num_seqs": 4}
# Sizes that need no padding on two ranks, as real models have.
ROUND = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128}
EXPERTS = ROUND | {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
LATENT = EXPERTS | {
    "n_routed_experts": 32,
    "q_lora_rank": 64,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "index_head_dim": 32,
}
SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 64,
    "layer_types": ["full_attention", "sliding_attention"],
}


def plan(checkpoint, layout, devices="2xcpu", **options):
    return orchestrator.plan(
        checkpoint, devices, engine="builtin", layout=layout, **SMALL | options
    )


@pytest.mark.parametrize(
    ("family", "sizes", "layout", "options"),
    [
        ("qwen2", ROUND, "tp=2", {"kv_cache_bytes": 1_000_003}),
        ("qwen3_next", EXPERTS | {"num_experts": 32}, "dp=2,ep=2", {}),
        ("deepseek_v3", LATENT, "tp=2,dcp=2,ep=2", {"weights_dtype": "bf16", "kv_dtype": "fp8"}),
        ("deepseek_v32", LATENT, "tp=2,dcp=2", {"weights_dtype": "fp8", "dtype": "bf16"}),
    ],
)
def test_planned_and_allocated_memory_agree(
    tiny, family, sizes, layout, options, tmp_path, monkeypatch
):
    checkpoint = tiny(family, **sizes).checkpoint
    if options.get("weights_dtype") == "fp8":
        checkpoint, _ = save_in_fp8(checkpoint, tmp_path, block=32)
    planned = plan(checkpoint, layout, **options)
    linears, build = [], Linear.__init__
    monkeypatch.setattr(
        Linear, "__init__", lambda x, *a, **k: linears.append(x) or build(x, *a, **k)
    )
    with running(EngineConfig.of(planned.model, ReplicaGroup.of(planned), checkpoint)) as replica:
        rank, memory = replica.rank0, planned.best.memory
        assert len(replica.generate([(1, 2, 3)], max_tokens=2)[0].tokens) == 2
    assert (rank.kv_tokens, rank.kv_bytes) == (memory.kv_tokens, memory.kv_bytes)
    assert sum(state.nbytes for state in rank.caches.states) == memory.state_bytes
    assert sum(x.nbytes for x in linears) == pytest.approx(memory.weights_bytes, rel=0.02)


@pytest.mark.parametrize(
    ("layout", "reason"),
    [
        ("pp=2", "no pipeline stages"),
        ("tp=9", "exceeds the 8 query heads"),
        ("tp=2,ep=2", "experts"),
        ("dp=2", "replicas=2"),
    ],
)
def test_a_layout_that_it_cannot_run_is_refused_with_the_reason(tiny, layout, reason):
    with pytest.raises(NoLayoutError) as refusal:
        plan(tiny("llama").checkpoint, layout, "9xcpu")
    assert reason in refusal.value.plan.rejected[0].reason


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("qwen3", SLIDING, "no sliding-window attention"),
        ("deepseek_v32", {"index_head_dim": 4}, "qk_rope_head_dim"),
        ("deepseek_v3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim"),
    ],
)
def test_a_model_that_it_cannot_run_is_refused(tiny, family, changes, reason, tmp_path):
    config = json.loads((tiny(family).checkpoint / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(BadInputError, match=reason):
        plan(tmp_path, "tp=1")


def test_a_plan_for_gpus_fills_them_and_says_that_it_is_untried(tiny):
    checkpoint = tiny("deepseek_v3").checkpoint
    planned = plan(checkpoint, "tp=2,dcp=2", "2xH100")
    config = EngineConfig.of(planned.model, ReplicaGroup.of(planned), checkpoint)
    assert config.device_kind == "gpu"
    assert config.settings.kv_cache_bytes == planned.best.memory.kv_bytes > 60e9
    assert any("not yet run on a GPU" in warning for warning in planned.best.warnings)


@pytest.mark.parametrize(
    ("devices", "options", "message"),
    [("2xMI300X", {}, "NVIDIA GPUs"), ("2xA100-80GB", {"kv_dtype": "fp8"}, "FP8 only on sm89")],
)
def test_a_gpu_that_lacks_what_the_kernels_need_is_refused(tiny, devices, options, message):
    with pytest.raises(BadInputError, match=message):
        plan(tiny("llama").checkpoint, "tp=2", devices, **options)


def test_the_planner_admits_exactly_the_families_that_the_engine_has():
    assert sorted(MODEL_TYPES) == sorted(FAMILIES)
