"""The CPU's counterpart of a CUDA graph."""

from collections.abc import Callable
from typing import Generic, TypeVar

from orchestrator.engine import native

Result = TypeVar("Result")

# With more rows, Python's share of a pass is too small to be worth a tape's memory.
MAX_TAPED_ROWS = 32


class Tape(Generic[Result]):
    """Runs `work`, and keeps its native calls to make them again without Python in between.

    A replay uses the same memory and the same plain numbers, and checks indices anew. It leaves out
    whatever torch or Python did, so `work` must do nothing else that the next pass needs.
    """

    def __init__(self, work: Callable[[], Result]) -> None:
        extension = native.extension()
        assert extension
        self._play = extension.play
        self.result: Result
        self.result, self._calls = extension.record(work)

    def replay(self) -> None:
        self._play(self._calls)
