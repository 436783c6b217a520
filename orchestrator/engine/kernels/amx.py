"""Prefill's products on Intel's AMX tiles, through the oneDNN that torch brings."""

from torch import Tensor

from orchestrator.engine.kernels.tape import MAX_TAPED_ROWS
from orchestrator.engine.operands import TORCH_TILE_NUMBERS

# A tape would leave these products out, and so few rows are bound by memory anyway.
MIN_ROWS = MAX_TAPED_ROWS + 1


def linear(x: Tensor, panels: Tensor, out: Tensor) -> Tensor:
    """`x` times bfloat16 `panels` of `[panel, in, panel_width]`. Both ends round to bfloat16."""
    rows, (_, depth, width) = len(x), panels.shape
    rounded, step = x.bfloat16(), max(1, TORCH_TILE_NUMBERS // (max(depth, rows) * width))
    for tile, results in zip(panels.split(step), out.split(step * width, dim=1), strict=True):
        product = rounded @ tile.transpose(0, 1).flatten(1)
        # Features that are half a panel apart lie side by side.
        in_order = product.view(rows, -1, width // 2, 2).transpose(2, 3).flatten(1)
        results.copy_(in_order[:, : results.shape[1]])
    return out
