"""The compiled extension, where this installation has one. Without it the engine runs on torch."""

import functools
import importlib
import os
import warnings
from types import ModuleType

import torch
from torch import Tensor

from orchestrator.spec.errors import BadInputError

CHOICE_VARIABLE = "ORCHESTRATOR_KERNELS"

_MISSING = (
    "The engine's native kernels are missing, so it runs on plain torch and gloo, several times "
    "slower. Install a C++17 compiler and Python's headers, then reinstall dcp-orchestrator with "
    "pip's --force-reinstall --no-deps --no-cache-dir."
)


@functools.cache
def extension() -> ModuleType | None:
    """Loaded once, with the best instruction set that the processor has or the one asked for."""
    choice = os.environ.get(CHOICE_VARIABLE)
    if choice == "torch":
        return None
    try:
        module = importlib.import_module("orchestrator.engine._native")
    except ImportError as error:
        warnings.warn(f"{_MISSING} ({error})", RuntimeWarning, stacklevel=2)
        return None
    available = module.instruction_sets()
    if choice and torch.cpu._is_amx_tile_supported():
        available.append("amx")
    if choice and choice not in available:
        raise BadInputError(
            f"{CHOICE_VARIABLE}={choice} cannot run on this processor. "
            f"Unset it, or choose one of {', '.join(available)}, torch."
        )
    module.use_instruction_set("avx512" if choice == "amx" else choice or available[0])
    return module


def pair_dtype() -> torch.dtype | None:
    """The 16-bit type, if any, that the kernels multiply in pairs faster than they do float32."""
    kernels = extension()
    return kernels.pair_dtype() if kernels else None


def uses_amx() -> bool:
    """Only when asked, since a row's bits then depend on its batch."""
    return os.environ.get(CHOICE_VARIABLE) == "amx"


def fallback_warning() -> str | None:
    """What to tell the user if this process runs on torch for want of the native kernels."""
    if extension():
        return None
    if os.environ.get(CHOICE_VARIABLE) == "torch":
        return f"{CHOICE_VARIABLE}=torch has the engine run on plain torch, several times slower."
    return _MISSING


def kernels_for(x: Tensor) -> ModuleType | None:
    return extension() if x.is_cpu else None


def gpu_kernels_for(x: Tensor) -> ModuleType | None:
    """The Triton kernels, for a GPU tensor. They are imported late, since Triton may be absent."""
    if x.is_cpu:
        return None
    from orchestrator.engine import cuda

    return cuda
