"""One layer's keys and values on one rank."""

import torch
from torch import Tensor


class PagedKV:
    """`keys` and `values` are `[kv_heads, slots, dim]`, where slot = page × page_size + offset.

    With `values_in_keys` (MLA) a value is the first `value_dim` numbers of its key, and takes no
    memory. A cache of keys alone has `value_dim=0`.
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
        shape = (kv_heads, num_pages * page_size)
        # Left unwritten, so that the system commits a page only once a token lands in it.
        self.keys = torch.empty(*shape, key_dim, dtype=dtype, device=device)
        if self.values_in_keys:
            self.values = self.keys[..., :value_dim]
        else:
            self.values = torch.empty(*shape, value_dim, dtype=dtype, device=device)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + (0 if self.values_in_keys else self.values.nbytes)

    def store(self, slots: Tensor, keys: Tensor, values: Tensor | None = None) -> None:
        """Write `[rows, kv_heads, dim]` to `slots`, skipping rows whose slot is negative."""
        owned = slots >= 0
        self.keys[:, slots[owned]] = keys[owned].transpose(0, 1).to(self.keys.dtype)
        if values is not None:
            self.values[:, slots[owned]] = values[owned].transpose(0, 1).to(self.keys.dtype)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values in `slots`, as float32 `[len(slots), kv_heads, dim]`."""
        keys = self.keys[:, slots].transpose(0, 1).float()
        if self.values_in_keys:
            return keys, keys[..., : self.value_dim]
        return keys, self.values[:, slots].transpose(0, 1).float()
