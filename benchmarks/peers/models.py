"""Small random checkpoints with the proportions that a comparison needs."""

from pathlib import Path

import torch
from transformers.utils.logging import disable_progress_bar

from tests.engine.checkpoints import random_model

_SHARED = {
    "vocab_size": 1024,
    "max_position_embeddings": 65_536,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
ONE_KV_HEAD = _SHARED | {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 128,
}
# Qwen3.5's pattern: three GDN layers to one of attention, two KV heads, and experts in all.
HYBRID = _SHARED | {
    "num_hidden_layers": 4,
    "layer_types": [*["linear_attention"] * 3, "full_attention"],
    "hidden_size": 128,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 16,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}


def save_one_kv_head(folder: Path) -> Path:
    return _saved(random_model("qwen3", **ONE_KV_HEAD), folder / "one-kv-head")


def save_hybrid(folder: Path) -> Path:
    return _saved(random_model("qwen3_5_moe_text", **HYBRID), folder / "hybrid")


def _saved(model: torch.nn.Module, folder: Path) -> Path:
    disable_progress_bar()
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder
