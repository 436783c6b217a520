"""One layer's keys and values on one rank."""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.backends.builtin.cache import FP8_SCALE_BLOCK
from orchestrator.engine import native, reference
from orchestrator.engine.kernels import huge_pages

# As in `csrc/kernels/kernels.h`.
_STRIP_TOKENS = 16


class _Cached(NamedTuple):
    """The keys or the values of a cache.

    `numbers` is `[kv_heads, slots, dim]`. FP8 has `scales` of `[kv_heads, slots, block]`.
    """

    numbers: Tensor
    scales: Tensor | None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self if part is not None)

    def narrowed(self, dim: int) -> "_Cached":
        scales = None if self.scales is None else self.scales[..., : _scale_blocks(dim)]
        return _Cached(self.numbers[..., :dim], scales)

    def store(self, slots: Tensor, x: Tensor) -> None:
        if gpu := native.gpu_kernels_for(x):
            gpu.store(x, slots, self)
            return
        owned = slots >= 0
        numbers = x[owned].transpose(0, 1)
        if self.scales is not None:
            numbers, self.scales[:, slots[owned]] = reference.quantize(numbers)
        self.numbers[:, slots[owned]] = numbers.to(self.numbers.dtype)

    def read(self, slots: Tensor) -> Tensor:
        if self.scales is None:
            return self.numbers[:, slots].transpose(0, 1).float()
        return reference.dequantize(self.numbers[:, slots], self.scales[:, slots]).transpose(0, 1)


class PagedKV:
    """A paged KV cache. Tokens live in slots, where slot = page × page_size + offset.

    With `values_in_keys` (MLA) a value is the first `value_dim` numbers of its key, and takes no
    memory. A cache of keys alone has `value_dim=0`. In FP8, every 128 numbers of one token's head
    share a float32 scale, so what is stored for a token depends on no other token and no layout.

    Where the C++ kernels can, they keep a page's keys `in_strips`: transposed, as attention
    multiplies them. Otherwise each step transposes them again, which slows decode by a fifth.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        key_dim: int,
        value_dim: int,
        dtype: torch.dtype,
        *,
        values_in_keys: bool = False,
        device: torch.device | str = "cpu",
    ) -> None:
        self.page_size = page_size
        self.kv_heads = kv_heads
        self.key_dim = key_dim
        self.value_dim = value_dim
        self.values_in_keys = values_in_keys or value_dim == 0

        def allocate(dim: int) -> _Cached:
            # Left unwritten, so that the system commits a page only once a token lands in it.
            shape = (kv_heads, num_pages * page_size)
            if torch.device(device).type == "cpu":
                numbers = huge_pages.empty(*shape, dim, dtype=dtype)
            else:
                numbers = torch.empty(*shape, dim, dtype=dtype, device=device)
            if dtype != reference.FP8:
                return _Cached(numbers, None)
            return _Cached(numbers, torch.empty(*shape, _scale_blocks(dim), device=device))

        self._keys = allocate(key_dim)
        self.in_strips = (
            native.kernels_for(self._keys.numbers) is not None
            and not self.values_in_keys
            and page_size == _STRIP_TOKENS
            and (dtype == torch.float32 or (dtype == torch.bfloat16 and key_dim % 2 == 0))
        )
        self._values = (
            self._keys.narrowed(value_dim) if self.values_in_keys else allocate(value_dim)
        )

    @property
    def nbytes(self) -> int:
        return self._keys.nbytes + (0 if self.values_in_keys else self._values.nbytes)

    @property
    def tensors(self) -> tuple[_Cached, _Cached]:
        """The keys and the values, as the GPU's kernels take them."""
        return self._keys, self._values

    @cached_property
    def handles(self) -> tuple[object, object]:
        """The keys and the values, as the native kernels take them."""
        kernels = native.extension()
        assert kernels
        keys = kernels.hold_cached(*self._keys, self.in_strips)
        return keys, kernels.hold_cached(*self._values, False)

    def by_page(self) -> list[Tensor]:
        """All that is stored, as views of `[kv_heads, pages, page_size, width]`.

        Keys `in_strips` come as 32-bit words, so a token has the same bytes in either order.
        """
        parts = [*self._keys, *(() if self.values_in_keys else self._values)]
        pages = [part.unflatten(1, (-1, self.page_size)) for part in parts if part is not None]
        if self.in_strips:
            words = pages[0].view(torch.float32)
            pages[0] = words.flatten(2).unflatten(2, (-1, self.page_size)).transpose(2, 3)
        return pages

    def store(self, slots: Tensor, keys: Tensor, values: Tensor | None = None) -> None:
        """Write `[rows, kv_heads, dim]` to `slots`, skipping rows whose slot is negative."""
        if kernels := native.kernels_for(keys):
            kernels.store(keys, slots, self.handles[0])
            if values is not None:
                kernels.store(values, slots, self.handles[1])
        else:
            self._keys.store(slots, keys)
            if values is not None:
                self._values.store(slots, values)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values in `slots`, as float32 `[len(slots), kv_heads, dim]`."""
        if self.in_strips:
            words = self.by_page()[0][:, slots // self.page_size, slots % self.page_size]
            keys = words.contiguous().view(self._keys.numbers.dtype).transpose(0, 1).float()
        else:
            keys = self._keys.read(slots)
        if self.values_in_keys:
            return keys, keys[..., : self.value_dim]
        return keys, self._values.read(slots)


def _scale_blocks(dim: int) -> int:
    return -(-dim // FP8_SCALE_BLOCK)
