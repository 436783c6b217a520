"""Matrix products over weights that stay as narrow as they are stored."""

import torch
from torch import Tensor

from orchestrator.engine import native, reference
from orchestrator.engine.kernels import amx, huge_pages
from orchestrator.engine.operands import TORCH_TILE_NUMBERS, BlockScales

# For features that are zero, or so small that their squares may underflow.
_MIN_SCALE = 2.0**-64


class Linear:
    """`x @ weight.T + bias`, for a `weight` of `[out, in]`: float32, 16-bit, or FP8 with `scales`.

    A `weight` of `[groups, out, in]` maps `[rows, groups, in]` to `[rows, groups, out]`.
    The weight is repacked, so drop other references to it.

    With `may_round` and a bfloat16 weight, a CPU may round `x` to bfloat16, or both to int16.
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
            pair_dtype = native.pair_dtype() if may_round and self.in_features % 2 == 0 else None
            if pair_dtype == torch.int16:
                weight, self._scales = _as_integers(weight)
            if pair_dtype:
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
            return self._biased(amx.linear(x, self._weight[0], out))
        if self._kernels:
            self._kernels.linear(x, self.handle, self.out_features, out)
            return out
        if gpu := native.gpu_kernels_for(x):
            gpu.linear(x, *self.stored, self._bias, out)
            return out
        # In tiles, so that no widened copy of a whole weight is ever held.
        step = max(1, TORCH_TILE_NUMBERS * self.out_features // max(1, self._weight.numel()))
        for start in range(0, self.out_features, step):
            tile = slice(start, start + step)
            out[..., tile] = reference.linear(x, self._widened(tile))
        return self._biased(out)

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

    def _biased(self, out: Tensor) -> Tensor:
        return out if self._bias is None else out.add_(self._bias)

    def _widened(self, features: slice | Tensor) -> Tensor:
        numbers = self._weight[..., features, :]
        if self._scales is None:
            return numbers.float()
        return reference.dequantize(numbers, self._scales[..., features, :], *self._blocks)


def _as_integers(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each feature's weights as int16 multiples of its scale, and those scales.

    The integers' norm stays below 2^16, which the kernel needs for its sums to fit in 32 bits.
    A scale is a power of two, so every bfloat16 of 128 times it or more stays exact.
    """
    depth = weight.shape[-1]
    max_norm = 2**16 - depth**0.5  # with room for what rounding adds
    integers = torch.empty(weight.shape, dtype=torch.int16)
    scales = torch.empty(*weight.shape[:-1], 1)
    rows = max(1, TORCH_TILE_NUMBERS // depth)
    tiles = (each.flatten(0, -2).split(rows) for each in (weight, integers, scales))
    for tile, its_integers, its_scales in zip(*tiles, strict=True):
        numbers = tile.float()
        largest = numbers.abs().amax(1, keepdim=True)
        least = torch.maximum(numbers.norm(dim=1, keepdim=True) / max_norm, largest / (2**15 - 1))
        its_scales.copy_(least.clamp_(min=_MIN_SCALE).log2_().ceil_().exp2_())
        its_integers.copy_(numbers.div_(its_scales).round_())
    return integers, scales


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
