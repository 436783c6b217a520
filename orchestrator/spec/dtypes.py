"""Number formats, under the names that the command line takes."""

from typing import Literal

DType = Literal["float32", "bf16", "fp16", "fp8", "int8", "fp4", "int4"]

BITS: dict[DType, int] = {
    "float32": 32,
    "bf16": 16,
    "fp16": 16,
    "fp8": 8,
    "int8": 8,
    "fp4": 4,
    "int4": 4,
}
