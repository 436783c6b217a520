"""A step's metadata on one rank, in buffers that never move."""

from collections.abc import Sequence

import torch
from torch import Tensor

from orchestrator.engine.rotary import Rotary
from orchestrator.engine.step import Chunk, Step
from orchestrator.spec.settings import Settings
from orchestrator.spec.split import Shard


class Batch:
    """The rows of this rank's attention group, chunk after chunk.

    Every tensor is the start of a buffer that `load` overwrites, so that a captured decode step
    can be replayed on new requests. All are int32 but `cos_sin`, and by row unless marked.
    """

    tokens: Tensor
    positions: Tensor
    seats: Tensor
    hidden_rows: Tensor
    """In a draft pass, the row's input among the previous pass's rows."""
    slots: Tensor
    """Where the row's KV goes, or -1 if another rank owns its position."""
    lengths: Tensor
    """How many of this rank's tokens the row sees, itself included."""
    logit_rows: Tensor
    """The rows that get logits."""
    cos_sin: Tensor

    def __init__(self, settings: Settings, shard: Shard, rotary: Rotary) -> None:
        self._shard = shard
        self._rotary = rotary
        self._page_size = settings.block_size
        self._owned = shard.kv_tokens(settings.max_model_len)
        max_pages = -(-settings.max_model_len // (settings.block_size * shard.layout.dcp))
        self.page_table = torch.zeros(settings.max_num_seqs, max_pages, dtype=torch.int32)
        self._columns = torch.zeros(7, settings.max_num_batched_tokens, dtype=torch.int32)
        self._cos_sin = torch.empty(settings.max_num_batched_tokens, rotary.dim)
        self.chunks: Sequence[Chunk] = ()
        self.num_rows = 0
        self.rows_by_group: list[int] = []
        self.logits_by_group: list[int] = []

    @property
    def nbytes(self) -> int:
        return self.page_table.nbytes + self._columns.nbytes + self._cos_sin.nbytes

    def load(self, step: Step) -> None:
        groups = [group.chunks for group in step.groups]
        self.rows_by_group = [sum(len(chunk.tokens) for chunk in chunks) for chunks in groups]
        self.logits_by_group = [sum(chunk.num_logits for chunk in chunks) for chunks in groups]
        self.chunks = groups[self._shard.dp_rank]
        self.num_rows = self.rows_by_group[self._shard.dp_rank]

        self._write_chunks()
        columns = self._columns[:, : self.num_rows].unbind()
        self.tokens, self.positions, self.seats, self.hidden_rows = columns[:4]
        self.logit_rows = columns[4][: self.logits_by_group[self._shard.dp_rank]]
        self.slots = columns[5].copy_(self.slots_of(self.seats, self.positions))
        self.lengths = columns[6].copy_(
            (self.positions - self._owned.start) // self._owned.step + 1
        )
        self.cos_sin = self._rotary(self.positions, self._cos_sin[: self.num_rows])

    def slots_of(self, seats: Tensor | int, positions: Tensor) -> Tensor:
        """Where this rank stores those positions, or -1 for others' and for negative ones."""
        owned = (positions % self._owned.step == self._owned.start) & (positions >= 0)
        index = (positions // self._owned.step).clamp_(min=0)
        pages = self.page_table[seats, index // self._page_size]
        return torch.where(owned, pages * self._page_size + index % self._page_size, -1)

    def row_ranges(self) -> list[tuple[Chunk, range]]:
        """Each chunk with its rows."""
        ranges, first = [], 0
        for chunk in self.chunks:
            ranges.append((chunk, range(first, first + len(chunk.tokens))))
            first += len(chunk.tokens)
        return ranges

    def _write_chunks(self) -> None:
        page_table = self.page_table.numpy()
        columns: list[list[int]] = [[], [], [], [], []]
        tokens, positions, seats, hidden_rows, logit_rows = columns
        for chunk in self.chunks:
            count = len(chunk.tokens)
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + count)
            seats += [chunk.seat] * count
            hidden_rows += range(chunk.hidden_row, chunk.hidden_row + count)
            logit_rows += range(len(tokens) - chunk.num_logits, len(tokens))
            if chunk.new_blocks:
                first = chunk.first_new_block
                page_table[chunk.seat, first : first + len(chunk.new_blocks)] = chunk.new_blocks
        for buffer, column in zip(self._columns.numpy(), columns, strict=False):
            buffer[: len(column)] = column
