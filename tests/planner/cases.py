"""Model configs and small readers that the planner's tests share."""

from itertools import pairwise
from statistics import median

import pytest

from orchestrator import NoLayoutError, api
from orchestrator.backends import backend_for
from orchestrator.discovery.hardware.inventory import inventory_pools
from orchestrator.discovery.models.hf_config import shape_from_config
from orchestrator.planner.memory import Footprint
from orchestrator.spec.weights import parameters

LLAMA_8B = "meta-llama/Llama-3.1-8B-Instruct"
LLAMA_70B = "meta-llama/Llama-3.1-70B-Instruct"
QWEN3_FP8 = "Qwen/Qwen3-235B-A22B-FP8"
QWEN35 = "Qwen/Qwen3.5-397B-A17B-FP8"
DEEPSEEK = "deepseek-ai/DeepSeek-V3"
DEEPSEEK_SPARSE = "deepseek-ai/DeepSeek-V3.2"
KIMI = "moonshotai/Kimi-K2-Thinking"
GLM = "zai-org/GLM-5.2-FP8"
GPT_OSS = "openai/gpt-oss-120b"

DENSE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 32000,
    "max_position_embeddings": 32768,
    "torch_dtype": "bfloat16",
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
SPARSE_MLA = MLA | {"index_topk": 2048, "index_n_heads": 32, "index_head_dim": 128}
GDN = {
    "full_attention_interval": 4,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def shape(**fields):
    """A small dense model, changed by the config's own fields."""
    return shape_from_config("test/model", DENSE | fields)


def model(billions, layers, hidden, mlp, heads, kv_heads, vocabulary, **fields):
    """The size in the model's name guards the other figures."""
    made = shape(
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        **{"max_position_embeddings": 262144} | fields,
    )
    assert parameters(made) == pytest.approx(billions * 1e9, rel=0.05)
    return made


def gpus(count, name, generation, memory):
    speeds = {"memory_gb_s": 320, "bf16_tflops": 65, "link_gb_s": 16}
    entry = {"device": name, "per_host": count, "generation": generation, "memory": memory}
    return inventory_pools(entry | speeds, "the test")


def pinned(model, devices, layout, **options):
    (candidate,) = api.plan(model, devices, layout=layout, **options).candidates
    return candidate


def refusal(model, devices, layout, **options):
    with pytest.raises(NoLayoutError) as caught:
        api.plan(model, devices, layout=layout, **options)
    (rejection,) = caught.value.plan.rejected
    return rejection.reason


def flags(candidate, host=0):
    """Each flag of a host's command with its value, or True."""
    words = [*candidate.processes[host].command, "--"]
    return {
        word: True if following.startswith("--") else following
        for word, following in pairwise(words)
        if word.startswith("--")
    }


def report(what, errors):
    """`pytest -rP` shows the figures that docs/memory.md quotes."""
    print(f"{what}: {len(errors)} cases, median {median(errors):.1%}, worst {max(errors):.1%}")


def warns(candidate, phrase):
    return any(phrase in warning for warning in candidate.warnings)


def device_memory(job, layout, settings):
    """A device's memory, whether or not one request of `max_model_len` fits."""
    return Footprint(backend_for(job), layout, settings).memory(settings)
