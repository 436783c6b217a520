"""Matrix products: cuBLAS for plain weights, and Triton for block-FP8 ones and for experts.

Inputs are rounded to the weight's type, or to bfloat16 beside FP8, as tensor cores need.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from orchestrator.engine.cuda.cache import arguments
from orchestrator.engine.cuda.tensors import (
    LEAST_DOT_SIDE,
    Strided,
    Value,
    at,
    dot,
    dot_side,
    strided,
)
from orchestrator.engine.kernels import BlockScales, reference

_PLAIN_STEP = 64
_MANY_ROWS = 64


def linear(
    x: Tensor, weight: Tensor, scales: BlockScales | None, bias: Tensor | None, out: Tensor
) -> Tensor:
    if scales is None:
        out.copy_(reference.linear(x.to(weight.dtype), weight))
    elif out.numel():
        tiling = _tiling(weight, scales, len(x))
        grid = (
            triton.cdiv(len(x), tiling["tile_rows"]),
            triton.cdiv(len(weight), tiling["tile_features"]),
        )
        matrix = arguments((weight[None], scales.values[None]))
        _linear[grid](strided(x), *matrix, strided(out), len(x), **tiling)
    return out if bias is None else out.add_(bias)


def expert_linear(
    x: Tensor,
    weights: Tensor,
    scales: BlockScales | None,
    order: Tensor,
    bounds: Tensor,
    out: Tensor,
) -> Tensor:
    """Expert `e` of `[experts, out, in]` fills the rows `order[bounds[e] : bounds[e + 1]]`.

    Each row of `x` feeds `len(out) // len(x)` neighbouring rows of `out`.
    """
    if out.numel():
        experts, features, _ = weights.shape
        tiling = _tiling(weights, scales, len(out) // experts)
        matrices = arguments((weights, None if scales is None else scales.values))
        _expert_linear[triton.cdiv(features, tiling["tile_features"]), experts](
            strided(x), *matrices, order, bounds, strided(out), len(out) // len(x), **tiling
        )
    return out


def _tiling(weight: Tensor, scales: BlockScales | None, rows: int) -> dict[str, Any]:
    """Few rows take narrow tiles, so that there are programs enough to draw full bandwidth."""
    is_tall = rows >= _MANY_ROWS
    step = _PLAIN_STEP if scales is None else scales.block_size
    return {
        "num_features": weight.shape[-2],
        "depth": weight.shape[-1],
        "step": step,
        "offset": 0 if scales is None else scales.offset,
        "tile_rows": _MANY_ROWS if is_tall else LEAST_DOT_SIDE,
        "tile_features": 128 if is_tall else 32,
        "tile_depth": dot_side(step),
        "num_warps": 8 if is_tall else 4,
        "num_stages": 2 if is_tall else 4,
    }


@triton.jit
def _product(
    inputs: Value,
    live: Value,
    weights: Strided,
    scales: "Strided | None",
    matrix: Value,
    features: Value,
    is_feature: Value,
    depth: tl.constexpr,
    step: tl.constexpr,
    offset: tl.constexpr,
    tile_depth: tl.constexpr,
) -> Value:
    """`inputs` point to rows. Each `step` of the depth is one block, whose sum takes its scale."""
    total = tl.zeros((inputs.shape[0], features.shape[0]), tl.float32)
    starts, places = at(weights, matrix, features)[None, :], tl.arange(0, tile_depth)
    for block in range((offset + depth + step - 1) // step):
        columns = block * step - offset + places
        inside = (places < step) & (columns >= 0) & (columns < depth)
        left = tl.load(inputs[:, None] + columns[None, :], live[:, None] & inside[None, :], 0.0)
        right = tl.load(starts + columns[:, None], inside[:, None] & is_feature[None, :], 0.0)
        if scales is None:
            total += dot(left, right)
        else:
            factors = tl.load(at(scales, matrix, features) + block, is_feature, other=0.0)
            total += dot(left, right.to(tl.bfloat16)) * factors[None, :]
    return total


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    x: Strided,
    weight: Strided,
    scales: Strided,
    out: Strided,
    num_rows: Value,
    num_features: tl.constexpr,
    depth: tl.constexpr,
    step: tl.constexpr,
    offset: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_features: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * tile_rows + tl.arange(0, tile_rows)
    features = tl.program_id(1) * tile_features + tl.arange(0, tile_features)
    inputs, live, inside = at(x, rows, 0), rows < num_rows, features < num_features
    total = _product(
        inputs, live, weight, scales, 0, features, inside, depth, step, offset, tile_depth
    )
    tl.store(at(out, rows, 0)[:, None] + features[None, :], total, live[:, None] & inside[None, :])


@triton.jit
def _expert_linear(
    x: Strided,
    weights: Strided,
    scales: "Strided | None",
    order: Value,
    bounds: Value,
    out: Strided,
    fan_out: tl.constexpr,
    num_features: tl.constexpr,
    depth: tl.constexpr,
    step: tl.constexpr,
    offset: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_features: tl.constexpr,
    tile_depth: tl.constexpr,
) -> None:
    features = tl.program_id(0) * tile_features + tl.arange(0, tile_features)
    expert, inside = tl.program_id(1), features < num_features
    end = tl.load(bounds + expert + 1)
    for first in range(tl.load(bounds + expert), end, tile_rows):
        places = first + tl.arange(0, tile_rows)
        live = places < end
        rows = tl.load(order + places, live, other=0)
        inputs = at(x, rows // fan_out, 0)
        total = _product(
            inputs, live, weights, scales, expert, features, inside, depth, step, offset, tile_depth
        )
        results = at(out, rows, 0)[:, None] + features[None, :]
        tl.store(results, total, live[:, None] & inside[None, :])
