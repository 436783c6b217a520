"""Argument types that `kernels` passes to the Triton kernels in `cuda`, which lie below it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from orchestrator.engine import reference

TORCH_TILE_NUMBERS = 1 << 18
"""How much of a weight or a result torch copies at once, which the workspace allows for."""

Cached = tuple[Tensor, Tensor | None]
"""Keys or values as `[kv_heads, slots, dim]`, and in FP8 their scales."""


class PagedCache(Protocol):
    """The shape and the tensors of a `kernels.PagedKV`."""

    page_size: int
    kv_heads: int
    key_dim: int
    value_dim: int
    values_in_keys: bool

    @property
    def tensors(self) -> tuple[Cached, Cached]: ...


@dataclass(frozen=True)
class BlockScales:
    """The scales of a block-quantized FP8 weight.

    An FP8 weight's number `[i, k]` is multiplied by `values[i, (k + offset) // block_size]`.

    Every output feature has its own row, and the inputs an offset, so a weight may be cut anywhere
    and joined to others.
    """

    values: Tensor
    block_size: int
    offset: int = 0

    @classmethod
    def join(cls, parts: Sequence["BlockScales"]) -> "BlockScales":
        """Concatenate the scales of weights with the same inputs, one below the other."""
        return replace(parts[0], values=torch.cat([part.values for part in parts]))

    def apply(self, numbers: Tensor) -> Tensor:
        return reference.dequantize(numbers, self.values, self.block_size, self.offset)


@dataclass(frozen=True)
class DeltaWeights:
    """The weights of the gated delta rule. All but `norm` have one entry a value head.

    `key_heads` says which of the query and key heads in `qkv` each value head uses.
    """

    key_heads: Tensor
    decay_rate: Tensor
    step_bias: Tensor
    norm: Tensor
    eps: float
