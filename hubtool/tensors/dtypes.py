"""The element types that hubtool reads and writes."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

SAFETENSORS_CODES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}
NAMES_BY_CODE = {code: name for name, code in SAFETENSORS_CODES.items()}


def is_known(name: str) -> bool:
    return name in SAFETENSORS_CODES


def named(name: str) -> DType:
    if name not in np.sctypeDict:
        import_module("ml_dtypes")  # teaches numpy the name
    return np.dtype(name)


# These are asked of each block, and numpy works out a type's name in Python every time.
@cache
def is_float(dtype: DType) -> bool:
    """Returns whether weights of this type can be computed with. The 8-bit floats need scales, so they cannot."""
    return dtype.name in ("float64", "float32", "float16", "bfloat16")


@cache
def is_half(dtype: DType) -> bool:
    return dtype.name in ("float16", "bfloat16")


@cache
def is_bfloat16(dtype: DType) -> bool:
    return dtype.name == "bfloat16"
