"""What every transport offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from orchestrator.spec.errors import OrchestratorError

Sizes = Sequence[int] | None


class CollectiveError(OrchestratorError):
    """A peer died, stalled or made a different call. The replica cannot go on."""


class Group(ABC):
    """Some of a replica's ranks. All make the same calls in the same order, from one thread.

    `sizes` gives each member's extent along `dim` where they differ; an extent may be 0.
    """

    transport: str

    def __init__(self, ranks: Sequence[int], index: int) -> None:
        self.ranks = tuple(ranks)
        self.size = len(self.ranks)
        self.index = index

    @abstractmethod
    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum contiguous float32 `x` in place and return it. Every member gets the same bits."""

    @abstractmethod
    def all_gather(self, x: Tensor, dim: int, sizes: Sizes = None) -> Tensor:
        """Every member's `x`, of any type, concatenated along `dim`."""

    def all_gather_pair(
        self,
        first: Tensor,
        second: Tensor,
        dim: int,
        first_sizes: Sizes = None,
        second_sizes: Sizes = None,
    ) -> tuple[Tensor, Tensor]:
        """Two `all_gather`s, behind one barrier where the transport and the tensors allow it."""
        return self.all_gather(first, dim, first_sizes), self.all_gather(second, dim, second_sizes)

    @abstractmethod
    def all_to_all(self, x: Tensor, dim: int, sizes: Sizes = None) -> Tensor:
        """Split `x` along `dim`, send each member its part, and stack the parts received."""

    @abstractmethod
    def close(self) -> None:
        """Leave the group. Members that wait for this one get a `CollectiveError`."""

    def _gathered_sizes(self, x: Tensor, dim: int, sizes: Sizes) -> Sequence[int]:
        if sizes is None:
            return (x.shape[dim],) * self.size
        if len(sizes) != self.size or sizes[self.index] != x.shape[dim]:
            raise ValueError(
                f"Member {self.index} of {self.size} holds {x.shape[dim]}, but sizes is {sizes}."
            )
        return sizes

    def _scattered_sizes(self, x: Tensor, dim: int, sizes: Sizes) -> Sequence[int]:
        if sizes is None:
            sizes = (x.shape[dim] // self.size,) * self.size
        if len(sizes) != self.size or sum(sizes) != x.shape[dim]:
            raise ValueError(f"Cannot split {x.shape[dim]} among {self.size} members as {sizes}.")
        return sizes


class SoloGroup(Group):
    """A group of one. Its results alias its arguments."""

    transport = "none"

    def all_reduce(self, x: Tensor) -> Tensor:
        return x

    def all_gather(self, x: Tensor, dim: int, sizes: Sizes = None) -> Tensor:
        return x

    def all_to_all(self, x: Tensor, dim: int, sizes: Sizes = None) -> Tensor:
        return x[None]

    def close(self) -> None:
        pass
