"""Saved recurrent states, without which a hybrid model cannot resume from cached blocks."""

from collections import OrderedDict


class Snapshots:
    """Maps a block's hash to the slot that holds the state at that block's end.

    A sequence's *milestones* are where others are likeliest to resume: its prompt's last full
    block, and the point where it leaves a cached prefix. Prefill pauses there to save its state.
    Any other snapshot is *passing*: the sequence's next one replaces it.
    """

    def __init__(self, slots: range) -> None:
        self._free = list(reversed(slots))
        self._slots: OrderedDict[bytes, int] = OrderedDict()
        self._milestones: dict[int, set[int]] = {}
        self._passing: dict[int, bytes] = {}

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._slots

    def begin(self, seat: int, milestones: set[int]) -> None:
        self._milestones[seat] = milestones
        self._passing.pop(seat, None)

    def clip(self, seat: int, start: int, end: int) -> int:
        """Where a chunk from `start` to `end` has to stop."""
        return min((at for at in self._milestones[seat] if start < at < end), default=end)

    def restore(self, seat: int, block_hash: bytes) -> tuple[int, int]:
        """The copy that puts a snapshot in a seat."""
        self._slots.move_to_end(block_hash)
        return self._slots[block_hash], seat

    def save(self, seat: int, position: int, block_hash: bytes) -> tuple[int, int]:
        """The copy that saves a seat's state. It may evict the snapshot that is longest unused."""
        replaced = self._passing.pop(seat, None)
        if replaced and replaced in self._slots:
            self._free.append(self._slots.pop(replaced))
        if block_hash not in self._slots:
            slot = self._free.pop() if self._free else self._slots.popitem(last=False)[1]
            self._slots[block_hash] = slot
            if position not in self._milestones[seat]:
                self._passing[seat] = block_hash
        self._slots.move_to_end(block_hash)
        return seat, self._slots[block_hash]
