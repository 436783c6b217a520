"""The small operations between a layer's matrix products. Norm weights are float32."""

from torch import Tensor

from orchestrator.engine.kernels import reference
from orchestrator.engine.kernels.paged_kv import PagedKV


def rms_norm(x: Tensor, weight: Tensor, eps: float, out: Tensor | None = None) -> Tensor:
    """Normalise the last dimension of `[rows, dim]` or `[rows, heads, dim]`. `out` may be `x`."""
    result = reference.rms_norm(x, weight, eps)
    return result if out is None else out.copy_(result)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, out: Tensor | None = None
) -> Tensor:
    """Add `x` to `residual` in place, and return the sum's norm. `out` may be `x`."""
    return rms_norm(residual.add_(x), weight, eps, out)


def silu_and_mul(gate_up: Tensor, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, for `[rows, 2 × width]` with the gate first."""
    result = reference.silu_and_mul(gate_up)
    return result if out is None else out.copy_(result)


def rope(x: Tensor, cos_sin: Tensor, *, interleaved: bool = False) -> None:
    """Rotate the first `rotary_dim` numbers of each head of `[rows, heads, dim]`, in place.

    `cos_sin` is `[rows, rotary_dim]`: each row's cosines, then its sines. Pairs are half of
    `rotary_dim` apart, or neighbours if `interleaved`.
    """
    reference.rope(x, cos_sin, interleaved)


def rope_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    cache: PagedKV,
    slots: Tensor,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    eps: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """All that lies between a GQA layer's projection and its attention.

    `qkv` is `[rows, (heads + 2 × kv_heads) × dim]`, and is used as scratch. Normalises each query
    and key head if given weights, rotates them, stores keys and values as `PagedKV.store` does,
    and returns the queries as `[rows, heads, dim]`.
    """
    heads = qkv.shape[1] // cache.key_dim - 2 * cache.kv_heads
    by_head = qkv.unflatten(1, (-1, cache.key_dim))
    query, keys, values = by_head.split_with_sizes([heads, cache.kv_heads, cache.kv_heads], dim=1)
    for x, norm in (query, query_norm), (keys, key_norm):
        if norm is not None:
            rms_norm(x, norm, eps, out=x)
        rope(x, cos_sin)
    cache.store(slots, keys, values)
    return query.contiguous() if out is None else out.copy_(query)
