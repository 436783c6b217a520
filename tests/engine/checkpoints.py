"""Small random checkpoints of every family, built and saved by transformers."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

# Odd sizes, so that every split is uneven.
COMMON = {
    "vocab_size": 131,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "bos_token_id": None,
    "eos_token_id": None,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MLA = {
    "num_key_value_heads": 8,
    "q_lora_rank": 20,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 22,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "rope_parameters": YARN | {"rope_theta": 1e4, "mscale": 0.7, "mscale_all_dim": 1.0},
}
# With two index heads, ReLU zeroes a quarter of the scores, so ties decide many selections.
SPARSE = MLA | {"index_n_heads": 2, "index_head_dim": 16, "index_topk": 13}
FAMILIES = {
    "llama": {"head_dim": 16, "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": YARN | {"rope_theta": 1e4}},
    "qwen3": {
        "head_dim": 16,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
    },
    "qwen3_moe": {
        "head_dim": 8,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "moe_intermediate_size": 22,
        "num_experts": 10,
        "num_experts_per_tok": 3,
    },
    "granitemoe": {
        "intermediate_size": 22,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.3,
        "residual_multiplier": 0.7,
        "logits_scaling": 2.0,
    },
    "deepseek_v3": MLA,
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE
    | {
        "num_hidden_layers": 4,
        "indexer_types": ["full", "shared", "full", "shared"],
        "n_group": 1,
        "topk_group": 1,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    },
}


def random_model(model_type, **overrides):
    values = COMMON | FAMILIES.get(model_type, {}) | overrides
    config = AutoConfig.for_model(model_type, **copy.deepcopy(values))
    # The default way to run experts refuses these odd sizes.
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    return randomise(model).eval()


@torch.no_grad()
def randomise(module, seed=0):
    """At transformers' own scale attention is near uniform, and a wrong one would go unseen."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if tensor.dim() > 1:
            tensor.copy_(noise * 1.3 / tensor.shape[-1] ** 0.5)
        else:
            tensor.copy_(0.2 * noise + name.endswith("weight"))
    return module
