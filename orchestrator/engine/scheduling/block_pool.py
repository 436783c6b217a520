"""The logical blocks of one attention group, and the prefix cache over them."""

import time
from collections import OrderedDict
from collections.abc import Iterable


class BlockPool:
    """Allocates KV blocks, and keeps full ones for prefix caching.

    A logical block is the page of the same number on each of a DCP group's ranks.

    A full block is shared under its hash. With no users it stays cached until it is needed.
    `evicted_until_s` is when the latest block to be evicted was released: all older ones are gone.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.evicted_until_s: float | None = None
        self._users: dict[int, int] = {}
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._empty: list[int] = []
        self._num_touched = 0
        self._evictable: OrderedDict[int, float] = OrderedDict()

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._users)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks for the longest run of `hashes` from their start."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._by_hash:
                break
            blocks.append(self._by_hash[block_hash])
        return blocks

    def can_allocate(self, num_new: int, cached: Iterable[int] = ()) -> bool:
        return num_new + sum(block in self._evictable for block in cached) <= self.num_free

    def allocate(self, num_new: int, cached: Iterable[int] = ()) -> list[int]:
        """The `cached` blocks, then new ones."""
        blocks = list(cached)
        for block in blocks:
            self._evictable.pop(block, None)
        # Attention reads neighbouring pages fastest in rising order.
        blocks += sorted(self._new_block() for _ in range(num_new))
        for block in blocks:
            self._users[block] = self._users.get(block, 0) + 1
        return blocks

    def share(self, block: int, block_hash: bytes) -> None:
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hashes[block] = block_hash

    def release(self, blocks: list[int]) -> None:
        now_s = time.monotonic()
        # Last first: a prefix is useless without its start, so its end is evicted sooner.
        for block in reversed(blocks):
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                if block in self._hashes:
                    self._evictable[block] = now_s
                else:
                    self._empty.append(block)

    def _new_block(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._num_touched < self.num_blocks:
            self._num_touched += 1
            return self._num_touched - 1
        block, self.evicted_until_s = self._evictable.popitem(last=False)
        del self._by_hash[self._hashes.pop(block)]
        return block
