"""A step's metadata on one rank, in buffers that never move."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orchestrator.engine.kernels.tape import MAX_TAPED_ROWS
from orchestrator.engine.rotary import Rotary
from orchestrator.engine.step import Chunk, Step
from orchestrator.spec.settings import Settings
from orchestrator.spec.split import Shard

# In the order of the columns below. Such a row stores nothing, sees nothing and has no state.
_PADDING_ROW = 0, -1, -1, 0, 0, -1, 0


class Padding(NamedTuple):
    """The size of a CUDA graph: every attention group gets `rows` rows, each with logits."""

    rows: int
    context_len: int


class Batch:
    """The rows of this rank's attention group, chunk after chunk.

    Every tensor is the start of a buffer that `load` overwrites, so that a captured decode step
    can be replayed on new requests. All are int32 but `cos_sin`, and by row unless marked.
    """

    tokens: Tensor
    positions: Tensor
    req_indices: Tensor
    hidden_rows: Tensor
    """In a draft pass, the row's input among the previous pass's rows."""
    slots: Tensor
    """Where the row's KV goes, or -1 if another rank owns its position."""
    lengths: Tensor
    """How many of this rank's tokens the row sees, itself included."""
    logit_rows: Tensor
    """The rows that get logits."""
    cos_sin: Tensor
    context_len: int
    """No row's context is longer."""

    def __init__(
        self, settings: Settings, shard: Shard, rotary: Rotary, device: torch.device
    ) -> None:
        self._shard = shard
        self._rotary = rotary
        self._page_size = settings.block_size
        self._owned = shard.kv_tokens(settings.max_model_len)
        max_pages = -(-settings.max_model_len // (settings.block_size * shard.layout.dcp))
        self._pages = _Staged(settings.max_num_seqs, max_pages, device)
        self._columns = _Staged(len(_PADDING_ROW), settings.max_num_batched_tokens, device)
        self._cos_sin = torch.empty(settings.max_num_batched_tokens, rotary.dim, device=device)
        self._views = lru_cache(maxsize=64)(self._new_views)
        self.page_table = self._pages.tensor
        self.chunks: Sequence[Chunk] = ()
        self.num_rows = 0
        self.context_len = 0
        self.rows_by_group: list[int] = []
        self.logits_by_group: list[int] = []

    @property
    def nbytes(self) -> int:
        return self.page_table.nbytes + self._columns.tensor.nbytes + self._cos_sin.nbytes

    def load(self, step: Step, padding: Padding | None = None) -> None:
        groups, own = [group.chunks for group in step.groups], self._shard.dp_rank
        self.chunks = groups[own]
        if padding:
            self.rows_by_group = self.logits_by_group = [padding.rows] * len(groups)
            self.context_len = padding.context_len
            self._columns.host[:, : padding.rows].T[:] = _PADDING_ROW
        else:
            self.rows_by_group = [sum(len(chunk.tokens) for chunk in group) for group in groups]
            self.logits_by_group = [sum(chunk.num_logits for chunk in group) for group in groups]
            self.context_len = max((chunk.end for chunk in self.chunks), default=0)
        self.num_rows = self.rows_by_group[own]

        self._write_chunks()
        columns, cos_sin = self._views(self.num_rows, self.logits_by_group[own])
        self.tokens, self.positions, self.req_indices, self.hidden_rows = columns[:4]
        self.logit_rows, self.slots, self.lengths = columns[4:]
        self.cos_sin = self._rotary(self.positions, cos_sin)

    def slots_of(self, req_indices: Tensor | int, positions: Tensor) -> Tensor:
        """The KV slots of those positions, or -1 for other ranks' and for negative ones."""
        owned = (positions % self._owned.step == self._owned.start) & (positions >= 0)
        index = (positions // self._owned.step).clamp_(min=0)
        pages = self.page_table[req_indices, index // self._page_size]
        return torch.where(owned, pages * self._page_size + index % self._page_size, -1)

    def row_ranges(self) -> list[tuple[Chunk, range]]:
        """Each chunk with its rows."""
        ranges, first = [], 0
        for chunk in self.chunks:
            ranges.append((chunk, range(first, first + len(chunk.tokens))))
            first += len(chunk.tokens)
        return ranges

    def stored_rows(self) -> list[slice]:
        """The rows of long chunks whose KV this rank stores, and every row of the short ones.

        Short chunks stay whole, since a tape repeats its calls for any batch of as many rows.
        """
        slices, first = [], 0
        for chunk, rows in self.row_ranges():
            if len(rows) > MAX_TAPED_ROWS:
                skipped = (self._owned.start - chunk.start) % self._owned.step
                own = slice(rows.start + skipped, rows.stop, self._owned.step)
                slices += [slice(first, rows.start), own]
                first = rows.stop
        return [part for part in (*slices, slice(first, self.num_rows)) if part.start < part.stop]

    def _new_views(self, num_rows: int, num_logits: int) -> tuple[list[Tensor], Tensor]:
        columns = list(self._columns.tensor[:, :num_rows])
        columns[4] = columns[4][:num_logits]
        return columns, self._cos_sin[:num_rows]

    def _write_chunks(self) -> None:
        columns: list[list[int]] = [[], [], [], [], []]
        tokens, positions, req_indices, hidden_rows, logit_rows = columns
        for chunk in self.chunks:
            count = len(chunk.tokens)
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + count)
            req_indices += [chunk.req_index] * count
            hidden_rows += range(chunk.hidden_row, chunk.hidden_row + count)
            logit_rows += range(len(tokens) - chunk.num_logits, len(tokens))
            if chunk.new_blocks:
                new = slice(chunk.first_new_block, chunk.first_new_block + len(chunk.new_blocks))
                self._pages.host[chunk.req_index, new] = chunk.new_blocks
                self._pages.send(chunk.req_index, new)
        for buffer, column in zip(self._columns.host, columns, strict=False):
            buffer[: len(column)] = column
        self._write_slots(len(tokens))
        self._columns.send()

    def _write_slots(self, num_rows: int) -> None:
        """`slots` and `lengths`, from `positions` and `req_indices`."""
        _, positions, req_indices, _, _, slots, lengths = self._columns.host[:, :num_rows]
        index, owner = np.divmod(positions, self._owned.step)
        page, offset = np.divmod(index, self._page_size)
        all_slots = self._pages.host[req_indices, page] * self._page_size + offset
        slots[:] = np.where(owner == self._owned.start, all_slots, -1)
        lengths[:] = index + (owner >= self._owned.start)


class _Staged:
    """A table that is written on the `host` and read on the device. On a CPU they are one."""

    def __init__(self, height: int, width: int, device: torch.device) -> None:
        self._source = torch.zeros(height, width, dtype=torch.int32)
        self.host = self._source.numpy()
        self.tensor = self._source.to(device)

    def send(self, *part: int | slice) -> None:
        if self.tensor is not self._source:
            self.tensor[part].copy_(self._source[part])
