"""Norms, the gated activation and the rotary embedding, one launch each."""

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.engine.cuda.tensors import Strided, Value, at, strided

_TILE_NUMBERS = 1024
_ROTATED_HEADS = 8


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> Tensor:
    if x.numel():
        dim = x.shape[-1]
        width = triton.next_power_of_2(dim)
        _rms_norm[len(x), x.shape[1] if x.dim() == 3 else 1](
            strided(x),
            None if residual is None else strided(residual),
            weight,
            eps,
            strided(out),
            dim,
            width,
            num_warps=min(8, triton.cdiv(width, 256)),
        )
    return out


def silu_and_mul(gate_up: Tensor, out: Tensor) -> Tensor:
    rows, width = out.shape
    if out.numel():
        tiles = triton.cdiv(width, _TILE_NUMBERS)
        _silu_and_mul[rows, tiles](strided(gate_up), strided(out), width, _TILE_NUMBERS)
    return out


def rope(x: Tensor, cos_sin: Tensor, interleaved: bool) -> None:
    (rows, heads, _), pairs = x.shape, cos_sin.shape[1] // 2
    if rows and heads and pairs:
        _rope[rows, triton.cdiv(heads, _ROTATED_HEADS)](
            strided(x),
            strided(cos_sin),
            heads,
            pairs,
            interleaved,
            tile_heads=_ROTATED_HEADS,
            tile_pairs=triton.next_power_of_2(pairs),
        )


@triton.jit
def silu(x: Value) -> Value:
    return x * tl.sigmoid(x)


@triton.jit
def _rms_norm(
    x: Strided,
    residual: "Strided | None",
    weight: Value,
    eps: Value,
    out: Strided,
    dim: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, width)
    inside = columns < dim
    values = tl.load(at(x, row, head) + columns, inside, other=0.0)
    if residual is not None:
        values += tl.load(at(residual, row, head) + columns, inside, other=0.0)
        tl.store(at(residual, row, head) + columns, values, inside)
    normed = values * tl.rsqrt(tl.sum(values * values) / dim + eps)
    tl.store(at(out, row, head) + columns, normed * tl.load(weight + columns, inside), inside)


@triton.jit
def _silu_and_mul(gate_up: Strided, out: Strided, width: tl.constexpr, tile: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * tile + tl.arange(0, tile)
    gates, inside = at(gate_up, row, 0) + columns, columns < width
    product = silu(tl.load(gates, inside)) * tl.load(gates + width, inside)
    tl.store(at(out, row, 0) + columns, product, inside)


@triton.jit
def _rope(
    x: Strided,
    cos_sin: Strided,
    num_heads: tl.constexpr,
    num_pairs: tl.constexpr,
    interleaved: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_pairs: tl.constexpr,
) -> None:
    row, pairs = tl.program_id(0), tl.arange(0, tile_pairs)[None, :]
    heads = tl.program_id(1) * tile_heads + tl.arange(0, tile_heads)[:, None]
    angles = at(cos_sin, row, 0) + pairs
    cos, sin = tl.load(angles, pairs < num_pairs), tl.load(angles + num_pairs, pairs < num_pairs)
    firsts = at(x, row, heads) + pairs * (2 if interleaved else 1)
    seconds = firsts + (1 if interleaved else num_pairs)
    inside = (heads < num_heads) & (pairs < num_pairs)
    first, second = tl.load(firsts, inside), tl.load(seconds, inside)
    tl.store(firsts, first * cos - second * sin, inside)
    tl.store(seconds, second * cos + first * sin, inside)
