"""The engine's compute kernels. Activations are float32 and indices are int32.

Each kernel runs natively for CPU tensors, and as its `reference` version otherwise. Tensors may be
strided views as long as their last dimension is dense. `out`, where offered, receives the result.
"""

from orchestrator.engine.kernels.attention import (
    merge_attention,
    paged_attention,
    sparse_attention,
)
from orchestrator.engine.kernels.linear import Linear
from orchestrator.engine.kernels.paged_kv import PagedKV
from orchestrator.engine.kernels.rowwise import (
    add_rms_norm,
    rms_norm,
    rope,
    rope_and_store,
    silu_and_mul,
)

__all__ = [
    "Linear",
    "PagedKV",
    "add_rms_norm",
    "merge_attention",
    "paged_attention",
    "rms_norm",
    "rope",
    "rope_and_store",
    "silu_and_mul",
    "sparse_attention",
]
