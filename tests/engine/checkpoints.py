"""Small random checkpoints of every family, built and saved by transformers."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM

FP8 = torch.float8_e4m3fn
# What published FP8 checkpoints leave as it is.
UNQUANTIZED = ("embed_tokens", "lm_head", "gate.weight", "in_proj_a", "in_proj_b", "weights_proj")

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
# Twelve value heads on eight ranks are uneven, and neighbours share some of the four key heads.
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_conv_kernel_dim": 4,
}
HYBRID_MOE = HYBRID | {
    "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 26,
    "num_experts": 10,
    "num_experts_per_tok": 3,
}
FAMILIES = {
    "qwen3_next": HYBRID_MOE,
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID_MOE,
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
        if name.endswith("A_log"):
            tensor.mul_(5).sub_(3)  # A state that fades slowly, so that a wrong one still shows.
    return module


@torch.no_grad()
def save_with_mtp(folder, model_type):
    """A checkpoint whose MTP layer often guesses right, laid out as DeepSeek publishes them.

    Its layers add little to the embedding, so the last token says much about the next, and the MTP
    layer mostly passes that token's embedding on.
    """
    overrides = {"indexer_types": ["full", "shared", "full"]} if model_type == "glm_moe_dsa" else {}
    model = random_model(model_type, num_hidden_layers=3, **overrides)
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight *= 0.02
    model.save_pretrained(folder)

    tensors, hidden = load_file(folder / "model.safetensors"), model.config.hidden_size
    extras = torch.nn.ModuleDict(
        {
            "enorm": torch.nn.RMSNorm(hidden),
            "hnorm": torch.nn.RMSNorm(hidden),
            "eh_proj": torch.nn.Linear(2 * hidden, hidden, bias=False),
        }
    )
    randomise(extras)
    passed_on = torch.diag(1 / extras.enorm.weight)
    extras.eh_proj.weight.mul_(0.01)[:, :hidden] += 0.2 * passed_on
    tensors |= extras.state_dict(prefix="model.layers.2.")
    tensors["model.layers.2.shared_head.norm.weight"] = 1.1 * tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    config = json.loads((folder / "config.json").read_text())
    config |= {key: value[:2] for key, value in config.items() if key.endswith("_types")}
    config |= {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))


def quantized(weight, block):
    """FP8 numbers, their scales, and what they stand for. The last blocks may be cut short."""
    height, width = weight.shape[-2:]
    padded = functional.pad(weight, (0, -width % block, 0, -height % block))
    peaks = padded.unflatten(-1, (-1, block)).unflatten(-3, (-1, block)).abs().amax((-1, -3))
    # Uneven headroom, so that a neighbour's scale is far off.
    scales = peaks / 448 * (1 + 9 * torch.rand(peaks.shape))
    spread = scales.repeat_interleave(block, -1).repeat_interleave(block, -2)[..., :height, :width]
    numbers = (weight / spread).to(FP8)
    return numbers, scales, numbers.float() * spread


def save_in_fp8(source, folder, block):
    """Writes an FP8 checkpoint, and beside it one with the same values in float32."""
    torch.manual_seed(0)
    exact = load_file(source / "model.safetensors")
    stored = dict(exact)
    for name, weight in exact.items():
        if weight.dim() == 2 and not any(part in name for part in UNQUANTIZED):
            stored[name], stored[f"{name}_scale_inv"], exact[name] = quantized(weight, block)
    config = json.loads((source / "config.json").read_text())
    scheme = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [block] * 2,
    }
    for name, tensors, extra in (
        ("fp8", stored, {"quantization_config": scheme}),
        ("exact", exact, {}),
    ):
        (folder / name).mkdir()
        save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
        (folder / name / "config.json").write_text(json.dumps(config | extra))
    return folder / "fp8", folder / "exact"
