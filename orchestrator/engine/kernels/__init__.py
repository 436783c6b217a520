"""The engine's compute kernels. Activations are float32 and indices are int32.

Each kernel runs natively for CPU tensors, and as its `reference` version otherwise. Tensors may be
strided views as long as their last dimension is dense. `out`, where offered, receives the result.
Any dimension may be empty. A native kernel gives a row the same bits whatever else is in its batch.
"""

from orchestrator.engine.kernels.attention import (
    merge_attention,
    paged_attention,
    sparse_attention,
)
from orchestrator.engine.kernels.delta_net import DeltaRule, causal_conv
from orchestrator.engine.kernels.linear import BlockScales, Linear
from orchestrator.engine.kernels.paged_kv import PagedKV
from orchestrator.engine.kernels.rowwise import (
    add_rms_norm,
    rms_norm,
    rope,
    rope_and_store,
    rotary_table,
    sampling_weights,
    silu_and_mul,
    take_rows,
)
from orchestrator.engine.kernels.tape import Tape

__all__ = [
    "BlockScales",
    "DeltaRule",
    "Linear",
    "PagedKV",
    "Tape",
    "add_rms_norm",
    "causal_conv",
    "merge_attention",
    "paged_attention",
    "rms_norm",
    "rope",
    "rope_and_store",
    "rotary_table",
    "sampling_weights",
    "silu_and_mul",
    "sparse_attention",
    "take_rows",
]
