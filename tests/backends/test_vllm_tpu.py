import json

import pytest

from orchestrator import BadInputError, api
from orchestrator.spec.model import GroupedAttention
from tests.planner.cases import (
    DEEPSEEK,
    GPT_OSS,
    LLAMA_70B,
    QWEN3_FP8,
    QWEN35,
    flags,
    pinned,
    refusal,
    shape,
    warns,
)

CHECKPOINT = "gs://bucket/qwen/0/items"


def additional_config(candidate):
    return json.loads(flags(candidate).get("--additional-config", "{}"))


def strategy(candidate):
    return additional_config(candidate).get("sharding", {}).get("sharding_strategy", {})


def mesh_of(model, candidate):
    """The (tp, dcp, dp) that tpu-inference 0.32 works out from a command."""
    given, asked = flags(candidate), strategy(candidate)
    dcp = int(given.get("--decode-context-parallel-size", 1))
    tensor = asked.get("tensor_parallelism", int(given["--tensor-parallel-size"]))
    assert tensor % dcp == 0
    model_axis, expert_axis = tensor // dcp, asked.get("expert_parallelism", 1)
    if not asked.get("enable_dp_attention"):
        return model_axis * expert_axis * dcp, dcp, 1
    packing = 4 if given.get("--kv-cache-dtype") == "fp8" else 2
    first = model.attentions[0]
    packing *= 2 if isinstance(first, GroupedAttention) and first.head_dim == 64 else 1
    head_ways = max(1, 2 * model.kv_heads // packing)
    from_model = asked.get("attn_dp_size", max(1, model_axis // head_ways))
    model_axis //= from_model
    if from_model > 1 or model_axis == head_ways:
        from_experts = expert_axis
    else:
        from_experts = max(1, expert_axis // (head_ways // model_axis))
    return model_axis * (expert_axis // from_experts) * dcp, dcp, from_model * from_experts


@pytest.mark.parametrize("checkpoint", [None, CHECKPOINT])
@pytest.mark.parametrize("kv_dtype", ["bf16", "fp8"])
@pytest.mark.parametrize(
    ("model", "devices"),
    [
        (QWEN35, "tpu7x-8"),
        (QWEN3_FP8, "v6e-16"),
        (GPT_OSS, "v6e-8"),
        (DEEPSEEK, "tpu7x-16"),
        (LLAMA_70B, "v6e-16"),
    ],
)
def test_every_commands_mesh_is_its_layout(model, devices, kv_dtype, checkpoint):
    plan = api.plan(model, devices, kv_dtype=kv_dtype, maxtext_checkpoint=checkpoint)
    for candidate in plan.candidates:
        layout = candidate.layout
        assert mesh_of(plan.model, candidate) == (layout.tp, layout.dcp, layout.dp)
        if layout.dcp > 1 or layout.dp > 1:
            assert candidate.processes[0].env["NEW_MODEL_DESIGN"] == "1"


def test_qwen_3_5_offers_maxtexts_two_layouts():
    offered = {str(c.layout): c for c in api.plan(QWEN35, "tpu7x-8").candidates}
    dcp4, attention_dp4 = offered["tp=8,dcp=4,ep=8"], offered["tp=2,dp=4,ep=8"]
    assert (dcp4.memory.kv_copies, offered["tp=8,ep=8"].memory.kv_copies) == (1, 4)
    # vLLM's own check sees only the flag, and refuses dcp=4 beside tp=4.
    assert flags(dcp4)["--tensor-parallel-size"] == "8"
    assert strategy(dcp4) == {"tensor_parallelism": 4, "expert_parallelism": 2}
    assert strategy(attention_dp4) == {"expert_parallelism": 8, "enable_dp_attention": True}
    assert warns(dcp4, "KV saving is unconfirmed")


def test_through_maxtext_the_saving_is_not_in_doubt_and_the_users_config_is_kept():
    own = ["--additional-config", '{"maxtext_config": {"weight_dtype": "bfloat16"}}']
    candidate = pinned(
        QWEN35, "tpu7x-8", "tp=8,dcp=4,ep=8", maxtext_checkpoint=CHECKPOINT, engine_arguments=own
    )
    assert not warns(candidate, "unconfirmed")
    assert json.loads(flags(candidate)["--hf-overrides"])["architectures"] == ["MaxTextForCausalLM"]
    assert additional_config(candidate)["maxtext_config"] == {
        "model_name": "qwen3.5-397b-a17b",
        "weight_dtype": "bfloat16",
        "load_parameters_path": CHECKPOINT,
    }


def test_a_replica_across_hosts_is_one_process_on_the_whole_slice():
    (process,) = pinned(LLAMA_70B, "v6e-16", "tp=16").processes
    assert process.env["TPU_MULTIHOST_BACKEND"] == "ray"
    assert "whole slice of 16" in refusal(LLAMA_70B, "v6e-16", "tp=8")


def test_mla_has_no_dcp_and_a_chip_is_not_split():
    assert "MLA kernel has no DCP" in refusal(DEEPSEEK, "tpu7x-16", "tp=8,dcp=2,dp=2,ep=16")
    assert "whole chips" in refusal(shape(), "tpu7x-8", "tp=1")


@pytest.mark.parametrize(
    ("model", "devices", "options", "message"),
    [
        (shape(), "v6e-8", {"maxtext_checkpoint": CHECKPOINT}, "MaxText's name .* is not known"),
        (QWEN35, "8xH200", {"maxtext_checkpoint": CHECKPOINT}, "needs TPUs"),
        (shape(quantization_config={"quant_method": "gptq", "bits": 4}), "v6e-8", {}, "gptq"),
        (shape(), "v6e-8", {"engine": "sglang"}, "Use vllm"),
        (shape(), "v6e-8", {"engine_arguments": ['--additional-config={"sharding":1}']}, "layout"),
    ],
)
def test_what_tpus_cannot_take_is_bad_input(model, devices, options, message):
    with pytest.raises(BadInputError, match=message):
        api.plan(model, devices, **options)
