"""What a model type means by the fields that its configs leave out.

From the config classes and model code of transformers 5 and vLLM 0.32. The keys `gated_mlp` and
`attention_sinks` are ours: those families fix them in code.
"""

from typing import Any

_TIED = {"tie_word_embeddings": True}
_UNGATED = {"gated_mlp": False}
_GEMMA = {**_TIED, "head_dim": 256, "vocab_size": 256000, "max_position_embeddings": 8192}
_GATED_HYBRID = {"attn_output_gate": True, "full_attention_interval": 4, "head_dim": 256}
_OPTIONAL_WINDOW = {"use_sliding_window": False, "max_window_layers": 28}
_FLOAT32_STATE = {"mamba_ssm_cache_dtype": "float32"}

DEFAULTS: dict[str, dict[str, Any]] = {
    "bloom": {**_TIED, **_UNGATED},
    "cohere": _TIED,
    "cohere2": {**_TIED, "sliding_window_pattern": 4},
    "falcon": {**_TIED, **_UNGATED, "multi_query": True, "max_position_embeddings": 2048},
    "gemma": _GEMMA,
    "gemma2": {**_GEMMA, "sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": {
        **_GEMMA,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
    },
    "gemma4_text": _TIED,
    "gpt2": {**_TIED, **_UNGATED},
    "gpt_bigcode": {**_TIED, **_UNGATED, "multi_query": True},
    "gpt_neox": _UNGATED,
    "gpt_oss": {"attention_sinks": True, "mlp_bias": True, "sliding_window_pattern": 2},
    "gptj": _UNGATED,
    "kimi_linear": _FLOAT32_STATE,
    "mpt": {**_TIED, **_UNGATED},
    "nemotron": _UNGATED,
    "nemotron_h": {**_UNGATED, **_FLOAT32_STATE},
    "opt": {**_TIED, **_UNGATED},
    "phi": _UNGATED,
    "qwen2": _OPTIONAL_WINDOW,
    "qwen2_moe": _OPTIONAL_WINDOW,
    "qwen3": {**_OPTIONAL_WINDOW, "head_dim": 128},
    "qwen3_5_moe_text": _GATED_HYBRID,
    "qwen3_5_text": _GATED_HYBRID,
    "qwen3_next": _GATED_HYBRID,
    "starcoder2": {**_TIED, **_UNGATED},
}
