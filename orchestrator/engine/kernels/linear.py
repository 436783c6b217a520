"""Matrix products that keep weights in their stored type and accumulate in float32."""

import torch
from torch import Tensor

from orchestrator.engine import native, reference
from orchestrator.engine.kernels import amx, huge_pages
from orchestrator.engine.operands import BlockScales

_TORCH_TILE_NUMBERS = 1 << 18


class Linear:
    """`x @ weight.T + bias`, for a `weight` of `[out, in]`: float32, 16-bit, or FP8 with `scales`.

    A `weight` of `[groups, out, in]` maps `[rows, groups, in]` to `[rows, groups, out]`.
    The weight is repacked, so drop other references to it.

    With `may_round`, a CPU's 16-bit instructions may round `x` to a bfloat16 weight's type.
    `handle` is the weight as the C++ kernels take it, where they are in use.
    """

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        scales: BlockScales | None = None,
        *,
        may_round: bool = False,
    ) -> None:
        self.out_features, self.in_features = weight.shape[-2:]
        self._out_shape = weight.shape[:-1]
        self._bias = None if bias is None else bias.float().contiguous()
        self._scales = None if scales is None else scales.values.float()
        self._blocks = (0, 0) if scales is None else (scales.block_size, scales.offset)
        self._weight = weight
        self._kernels = native.kernels_for(weight)
        may_round = may_round and weight.dtype == torch.bfloat16 and weight.numel() > 0
        self._uses_amx = may_round and bool(self._kernels) and native.uses_amx()
        if self._kernels:
            if may_round and native.multiplies_pairs() and self.in_features % 2 == 0:
                weight = weight.contiguous().view(torch.int32)
            panel_width = self._kernels.panel_width()
            self._weight = _panels(weight, panel_width)
            self._scales = None if self._scales is None else _panels(self._scales, panel_width)
            self.handle = self._kernels.hold_weight(
                self._weight, self._scales, self._bias, *self._blocks
            )

    @property
    def nbytes(self) -> int:
        parts = self._weight, self._scales, self._bias
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def stored(self) -> tuple[Tensor, BlockScales | None]:
        """The weight and its scales as they were given, for kernels that do not repack them."""
        assert not self._kernels
        scales = None if self._scales is None else BlockScales(self._scales, *self._blocks)
        return self._weight, scales

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = x.new_empty(x.shape[0], *self._out_shape)
        if self._uses_amx and x.dim() == 2 and len(x) >= amx.MIN_ROWS:
            amx.linear(x, self._weight[0], out)
            return out if self._bias is None else out.add_(self._bias)
        if self._kernels:
            self._kernels.linear(x, self.handle, self.out_features, out)
            return out
        if gpu := native.gpu_kernels_for(x):
            gpu.linear(x, *self.stored, self._bias, out)
            return out
        # In tiles, so that no widened copy of a whole weight is ever held.
        step = max(1, _TORCH_TILE_NUMBERS * self.out_features // max(1, self._weight.numel()))
        for start in range(0, self.out_features, step):
            tile = slice(start, start + step)
            out[..., tile] = reference.linear(x, self._widened(tile))
        return out if self._bias is None else out.add_(self._bias)

    def embed(self, ids: Tensor, out: Tensor | None = None, first_id: int = 0) -> Tensor:
        """Rows `ids - first_id` of the weight, as float32. Ids that another rank holds give 0."""
        if out is None:
            out = ids.new_empty(len(ids), self.in_features, dtype=torch.float32)
        if self._kernels:
            self._kernels.embed(ids, first_id, self.handle, self.out_features, out)
        elif self.out_features:
            ids = ids - first_id
            nearest = ids.clamp(0, self.out_features - 1)
            out.copy_(self._widened(nearest)).masked_fill_((nearest != ids)[:, None], 0)
        else:
            out.zero_()
        return out

    def _widened(self, features: slice | Tensor) -> Tensor:
        numbers = self._weight[..., features, :]
        if self._scales is None:
            return numbers.float()
        return reference.dequantize(numbers, self._scales[..., features, :], *self._blocks)


def _panels(weight: Tensor, panel_width: int) -> Tensor:
    """`[groups, panel, in, panel_width]`, which the kernel reads from front to back."""
    grouped = weight if weight.dim() == 3 else weight[None]
    groups, width, depth = grouped.shape
    if padding := -width % panel_width:
        grouped = torch.cat([grouped, grouped.new_zeros(groups, padding, depth)], dim=1)
    panels = (width + padding) // panel_width
    # Two bfloat16 numbers share a word, from which a shift or a mask makes each a float32.
    per_word = 2 if weight.dtype == torch.bfloat16 else 1
    tiled = grouped.unflatten(1, (panels, per_word, panel_width // per_word))
    packed = huge_pages.empty(groups, panels, depth, panel_width, dtype=weight.dtype)
    for half in range(per_word):
        packed[..., half::per_word] = tiled[:, :, half].transpose(2, 3)
    return packed
