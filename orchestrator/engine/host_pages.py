"""One rank's share of the host tier: copies of its KV pages, in host memory."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from orchestrator.engine.kernels import PagedKV

# Between a GPU and the host, torch stages a strided copy in a temporary tensor of its size.
_MAX_PAGES_A_COPY = 64


class HostPages:
    """`num_pages` more pages for each paged cache, as they are stored: FP8 with its scales."""

    def __init__(self, num_pages: int) -> None:
        self._num_pages = num_pages
        self._device: list[Tensor] = []
        self._host: list[Tensor] = []

    @property
    def nbytes(self) -> int:
        return sum(pages.nbytes for pages in self._host)

    def add(self, paged: PagedKV) -> None:
        if not self._num_pages:
            return
        for pages in paged.by_page():
            shape = (len(pages), self._num_pages, *pages.shape[2:])
            self._device.append(pages)
            order = pages.dim_order()
            self._host.append(torch.empty_permuted(shape, order, dtype=pages.dtype, device="cpu"))

    def store(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each (device page, host page)."""
        _copy(self._device, self._host, copies)

    def load(self, copies: Sequence[tuple[int, int]]) -> None:
        """Copy each (host page, device page)."""
        _copy(self._host, self._device, copies)


def _copy(sources: list[Tensor], targets: list[Tensor], copies: Iterable[tuple[int, int]]) -> None:
    for source_page, target_page, count in _runs(copies):
        for source, target in zip(sources, targets, strict=True):
            target.narrow(1, target_page, count).copy_(source.narrow(1, source_page, count))


def _runs(copies: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """Joins copies of neighbouring pages into (first source, first target, count)."""
    first_source = first_target = count = 0
    for source, target in sorted(copies):
        if (
            count == _MAX_PAGES_A_COPY
            or not source - first_source == target - first_target == count
        ):
            if count:
                yield first_source, first_target, count
            first_source, first_target, count = source, target, 0
        count += 1
    if count:
        yield first_source, first_target, count
