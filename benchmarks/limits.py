"""The limits of some cores at once: how fast they read memory, and how fast they multiply."""

import ctypes
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from orchestrator.engine.kernels import huge_pages

_COLD_BYTES, _MIN_BYTES_A_CORE = 1 << 30, 128 << 20
_STREAMS, _AHEAD_BYTES = (2, 4, 8), (0, 1024)
_DTYPES = "float32", "bfloat16", "int16"
_ROUNDS = 3 * 10**7
_REPEATS = 3


class Limits(NamedTuple):
    """`flops`, the matrix rate, is the best of float32, BF16 and int16.

    AMX is not measured, nor VNNI on a processor without AVX-512.
    """

    bytes_s: float
    flops: float
    float32_flops: float

    def __str__(self) -> str:
        rates = f"{self.flops / 1e9:.0f} GFLOP/s ({self.float32_flops / 1e9:.0f} in float32)"
        return f"{self.bytes_s / 1e9:.1f} GB/s and {rates}"


def measure(cores: int = 1) -> Limits:
    """The best rates that any way of reading or multiplying reaches in any repeat."""
    library = _library()
    size = max(_COLD_BYTES // cores, _MIN_BYTES_A_CORE)
    memory = [huge_pages.empty(size, dtype=torch.uint8).fill_(1) for _ in range(cores)]
    allowed = sorted(os.sched_getaffinity(0))

    def read(streams: int, ahead_bytes: int, core: int) -> float:
        start = ctypes.c_void_p(memory[core].data_ptr())
        return library.read_lines(start, size, streams, ahead_bytes)

    def rate(work: Callable[[int], float]) -> float:
        def on_core(core: int) -> tuple[float, float, float]:
            os.sched_setaffinity(0, {allowed[-1 - core]})
            together.wait()
            return time.perf_counter(), work(core), time.perf_counter()

        together = threading.Barrier(cores)
        with ThreadPoolExecutor(cores) as threads:
            starts_s, amounts, ends_s = zip(*threads.map(on_core, range(cores)), strict=True)
        return sum(amounts) / (max(ends_s) - min(starts_s))

    def best(ways: Sequence[Callable[[int], float]]) -> float:
        return max(map(rate, [*ways] * _REPEATS))

    def multiply(dtype: str, core: int) -> float:
        return getattr(library, f"multiply_{dtype}")(_ROUNDS)

    bytes_s = best([partial(read, *way) for way in product(_STREAMS, _AHEAD_BYTES)])
    flops = {dtype: best([partial(multiply, dtype)]) for dtype in _DTYPES}
    return Limits(bytes_s, max(flops.values()), flops["float32"])


@cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        built, source = f"{folder}/limits.so", Path(__file__).with_suffix(".cpp")
        flags = ("-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC")
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(built)
    for name in "read_lines", *(f"multiply_{dtype}" for dtype in _DTYPES):
        getattr(library, name).restype = ctypes.c_double
    return library
