"""A rank's part of a transfer, cut into tiles. The sender and the receiver cut the same ones."""

import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.backends.builtin.workspace import TRANSFER_TILE_BYTES
from orchestrator.engine.caches import Caches
from orchestrator.engine.checkpoint import spanning
from orchestrator.engine.layers.gdn import qkv_channels
from orchestrator.engine.step import Transfer
from orchestrator.engine.transfer.resharding import kv_share, state_share
from orchestrator.spec.split import Shard

# Numbers are copied as the widest of these that fits, bit for bit.
_WORDS = torch.int64, torch.int32, torch.int16, torch.uint8
_ALIGNMENT_BYTES = 8


class _Piece(NamedTuple):
    """Some rows of `stored`, which is `[heads, pages, page_size, width]`, counted through pages."""

    stored: Tensor
    rows: Tensor

    @property
    def row_bytes(self) -> int:
        return self.stored.shape[0] * self.stored.shape[3] * self.stored.itemsize

    def read(self, out: Tensor) -> None:
        if self.stored.is_contiguous():
            torch.index_select(self.stored.flatten(1, 2), 1, self.rows, out=out)
        else:
            # Several times slower, but keys in strips have no flat view.
            torch.ops.aten.index.Tensor_out(self.stored, [None, *self._places()], out=out)

    def write(self, numbers: Tensor) -> None:
        self.stored[:, *self._places()] = numbers

    def within(self, buffer: Tensor, offset: int) -> Tensor:
        part = buffer[offset : offset + len(self.rows) * self.row_bytes]
        return part.view(self.stored.dtype).view(len(self.stored), len(self.rows), -1)

    def _places(self) -> tuple[Tensor, Tensor]:
        page_size = self.stored.shape[2]
        return self.rows // page_size, self.rows % page_size


class Tile:
    """Pieces of the caches that travel in one buffer, each at its offset."""

    def __init__(self) -> None:
        self.num_bytes = 0
        self.pieces: list[tuple[_Piece, int]] = []

    def add(self, piece: _Piece) -> None:
        self.pieces.append((piece, self.num_bytes))
        self.num_bytes += len(piece.rows) * piece.row_bytes
        self.num_bytes += -self.num_bytes % _ALIGNMENT_BYTES


class Region:
    """One sequence's pages and recurrent state on one rank, for other threads to copy.

    Once `close` returns they are not touched again, so the next step may reuse them.
    """

    def __init__(self, caches: Caches, shard: Shard, transfer: Transfer) -> None:
        self.transfer = transfer
        self._caches = caches
        self._shard = shard
        self._lock = threading.Lock()
        self._is_open = True

    def close(self) -> None:
        with self._lock:
            self._is_open = False

    def check_open(self) -> None:
        if not self._is_open:
            raise ConnectionAbortedError("the transfer was dropped")

    def tiles(self, source: Shard, target: Shard, start: int) -> list[Tile]:
        """What `source` sends `target` from position `start` on. This rank is one of the two."""
        positions = range(start, self.transfer.end)
        return _cut([*self._pages(source, target, positions), *self._states(source, target)])

    def read(self, tile: Tile) -> memoryview:
        buffer = torch.zeros(tile.num_bytes, dtype=torch.uint8, device=self._caches.device)
        with self._lock:
            self.check_open()
            for piece, offset in tile.pieces:
                piece.read(piece.within(buffer, offset))
        # On a GPU, all of a rank's threads use one stream, so copies and steps keep their order.
        return buffer.cpu().numpy().data

    def write(self, tile: Tile, data: bytearray) -> None:
        buffer = torch.frombuffer(data, dtype=torch.uint8).to(self._caches.device)
        with self._lock:
            self.check_open()
            for piece, offset in tile.pieces:
                piece.write(piece.within(buffer, offset))

    def _pages(self, source: Shard, target: Shard, positions: range) -> Iterator[_Piece]:
        @cache
        def locate(kv_heads: int, page_size: int) -> tuple[range, Tensor]:
            share = kv_share(source, target, kv_heads, positions)
            sent = share.positions
            index = torch.arange(sent.start, sent.stop, sent.step) // self._shard.layout.dcp
            pages = torch.tensor(self.transfer.blocks)[index // page_size]
            slots = (pages * page_size + index % page_size).to(self._caches.device)
            return _among(share.heads, self._shard.kv_heads(kv_heads)), slots

        for mixer, paged in self._caches.attentions:
            heads, slots = locate(mixer.kv_heads, paged.page_size)
            if heads and len(slots):
                for part in paged.by_page():
                    yield _Piece(_as_words(part)[heads.start : heads.stop], slots)

    def _states(self, source: Shard, target: Shard) -> Iterator[_Piece]:
        index, device = self.transfer.req_index, self._caches.device
        for mixer, conv_states, states in self._caches.recurrences:
            share = state_share(source, target, mixer.key_heads, mixer.value_heads)
            if not share.value_heads:
                continue
            own_keys = self._shard.gdn_key_heads(mixer.key_heads, mixer.value_heads)
            own_values = self._shard.gdn_heads(mixer.value_heads)
            keys, values = _among(share.key_heads, own_keys), _among(share.value_heads, own_values)
            own = replace(mixer, key_heads=len(own_keys), value_heads=len(own_values))
            channels = _indices(qkv_channels(own, keys, values), device)
            yield _Piece(_as_words(conv_states[index][:, None, :, None]), channels)
            rows = _indices([spanning(values, mixer.key_dim)], device)
            yield _Piece(_as_words(states[index].view(1, 1, -1, mixer.value_dim)), rows)


def _cut(pieces: Iterable[_Piece]) -> list[Tile]:
    tiles: list[Tile] = []
    for piece in pieces:
        if not piece.row_bytes:
            continue
        for rows in piece.rows.split(max(1, TRANSFER_TILE_BYTES // piece.row_bytes)):
            if not tiles or tiles[-1].num_bytes + len(rows) * piece.row_bytes > TRANSFER_TILE_BYTES:
                tiles.append(Tile())
            tiles[-1].add(piece._replace(rows=rows))
    return tiles


def _among(part: range, held: range) -> range:
    return range(part.start - held.start, part.stop - held.start)


def _indices(runs: Iterable[range], device: torch.device) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in runs]).to(device)


def _as_words(x: Tensor) -> Tensor:
    width = x.itemsize * (x.shape[-1] if x.stride(-1) == 1 else 1)
    return x.view(next(word for word in _WORDS if width % word.itemsize == 0))
