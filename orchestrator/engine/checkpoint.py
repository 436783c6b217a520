"""A checkpoint's safetensors files, read one slice at a time."""

from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from orchestrator.engine.hf_config import read_json_object
from orchestrator.engine.kernels import BlockScales, Linear
from orchestrator.spec.errors import BadInputError

TORCH_DTYPES: dict[str, torch.dtype] = {
    "float32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.float8_e4m3fn,
}
_STORED_DTYPES = ("F64", "F32", "BF16", "F16", "F8_E4M3", "F8_E8M0")
_INDEX = "model.safetensors.index.json"


class Matrix(NamedTuple):
    """Some `rows` and `columns` of the weight of module `name`, whose whole shape is `shape`.

    With `expert`, the weight is a stack of such matrices, and `shape` has three dimensions.
    """

    name: str
    shape: tuple[int, ...]
    rows: range | None = None
    columns: range | None = None
    expert: int | None = None

    @property
    def stack(self) -> tuple[int, ...]:
        return () if self.expert is None else (self.expert,)


class Checkpoint:
    """A reader of tensor slices from a checkpoint's safetensors files.

    Reads map a file and copy out one slice, so the rest is neither read nor kept in memory.

    In a block-FP8 checkpoint, one scale covers a square of side `scale_block`.
    """

    def __init__(self, folder: Path, scale_block: int | None = None) -> None:
        self._folder = folder
        self._scale_block = scale_block
        self._files: dict[str, Any] = {}
        for path in _weight_files(folder):
            try:
                file: Any = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise BadInputError(
                    f"Cannot read {path}: {error}. Download the model again."
                ) from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, shape: tuple[int, ...], index: tuple[int | slice, ...]) -> Tensor:
        """A slice of a tensor, as a view of the file. Copy it to keep it."""
        if name not in self._files:
            raise self._fault(f"has no tensor {name}, which its config.json calls for")
        stored = self._files[name].get_slice(name)
        if tuple(stored.get_shape()) != shape:
            raise self._fault(
                f"has {name} in the shape {stored.get_shape()}, "
                f"but its config.json calls for {list(shape)}"
            )
        if stored.get_dtype() not in _STORED_DTYPES:
            raise self._fault(f"has {name} as {stored.get_dtype()}, which the engine cannot read")
        tensor: Tensor = self._files[name].get_tensor(name)
        return tensor[index]

    def read_scales(self, name: str, part: Matrix) -> BlockScales:
        """The scales for part of an FP8 matrix, which need not start or end where a block does."""
        block = self._scale_block
        if not block or len(part.shape) < 2:
            raise self._fault(f"has {name} in FP8, which its config.json does not call for")
        *experts, height, width = part.shape
        grid = (*experts, -(-height // block), -(-width // block))
        columns = range(width)[_slice(part.columns)]
        blocks = slice(columns.start // block, -(-columns.stop // block))
        scales = self.read(f"{name}_scale_inv", grid, (*part.stack, slice(None), blocks)).float()
        by_row = scales[torch.arange(height)[_slice(part.rows)] // block]
        return BlockScales(by_row, block, columns.start % block)

    def close(self) -> None:
        self._files.clear()

    def _fault(self, fault: str) -> BadInputError:
        return BadInputError(
            f"The checkpoint in {self._folder} {fault}. Check that its files belong together."
        )


class Weights:
    """The tensors under one module of a checkpoint. `weights / "mlp"` goes down to a submodule.

    Matrices are held as `dtype`, but with `keep_fp8` those that are stored in FP8 stay so.
    All are cut on the host, and only then moved to `device`. `may_round` is as in `Linear`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: torch.dtype,
        keep_fp8: bool = False,
        device: torch.device | None = None,
        may_round: bool = False,
    ) -> None:
        self._may_round = may_round
        self._checkpoint = checkpoint
        self._dtype = dtype
        self._keep_fp8 = keep_fp8
        self._device = device
        self._prefix = ""

    def __truediv__(self, name: str | int) -> "Weights":
        inner = copy(self)
        inner._prefix += f"{name}."
        return inner

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._checkpoint

    def floats(self, name: str, *shape: int, rows: range | None = None) -> Tensor:
        """A small tensor, such as a norm's weight, as float32."""
        stored = self._checkpoint.read(self._prefix + name, shape, (_slice(rows),))
        if stored.dtype == TORCH_DTYPES["fp8"]:
            return self._dequantized(Matrix(name, shape, rows)).to(self._device)
        return stored.to(self._device, torch.float32, copy=True)

    def matrix(self, *parts: Matrix) -> Tensor:
        """The parts' rows, one below the other, as `dtype`."""
        return torch.cat([self._dequantized(part).to(self._device, self._dtype) for part in parts])

    def linear(self, *parts: Matrix, bias: bool = False) -> Linear:
        """One product that gives the parts' outputs side by side."""
        biases = None
        if bias:
            biases = torch.cat(
                [self.floats(f"{p.name}.bias", p.shape[0], rows=p.rows) for p in parts]
            )
        if self._keep_fp8:
            views = [self._view(part) for part in parts]
            if all(view.dtype == TORCH_DTYPES["fp8"] for view in views):
                scales = BlockScales.join([self._scales(part) for part in parts])
                scales = replace(scales, values=scales.values.to(self._device))
                return Linear(torch.cat([view.to(self._device) for view in views]), biases, scales)
        return Linear(self.matrix(*parts), biases, may_round=self._may_round)

    def _view(self, part: Matrix) -> Tensor:
        index: tuple[int | slice, ...] = (*part.stack, _slice(part.rows), _slice(part.columns))
        return self._checkpoint.read(self._name(part), part.shape, index[: len(part.shape)])

    def _dequantized(self, part: Matrix) -> Tensor:
        view = self._view(part)
        return self._scales(part).apply(view) if view.dtype == TORCH_DTYPES["fp8"] else view

    def _scales(self, part: Matrix) -> BlockScales:
        return self._checkpoint.read_scales(self._name(part), part)

    def _name(self, part: Matrix) -> str:
        # Some checkpoints keep a stack of experts as a bare parameter.
        return self._prefix + (part.name if part.name in self else f"{part.name}.weight")


def spanning(items: range, width: int) -> range:
    """The rows or columns of those heads, where each head has `width` of them."""
    return range(items.start * width, items.stop * width)


def _slice(part: range | None) -> slice:
    return slice(None) if part is None else slice(part.start, part.stop)


def _weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if not (folder / _INDEX).exists():
        raise BadInputError(
            f"{folder} has neither model.safetensors nor {_INDEX}. "
            "The built-in engine needs a checkpoint in safetensors format."
        )
    names = read_json_object(folder / _INDEX).get("weight_map")
    if not isinstance(names, dict):
        raise BadInputError(f"{folder / _INDEX} has no weight_map. Download the model again.")
    return sorted({folder / str(name) for name in names.values()})
