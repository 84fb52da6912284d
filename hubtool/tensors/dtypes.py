"""The element types that hubtool reads and writes."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

BY_SAFETENSORS_CODE: dict[str, DType] = {
    "F64": np.dtype(np.float64),
    "F32": FLOAT32,
    "F16": np.dtype(np.float16),
    "BF16": BFLOAT16,
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "BOOL": np.dtype(np.bool_),
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
SAFETENSORS_CODE = {dtype: code for code, dtype in BY_SAFETENSORS_CODE.items()}
BY_NAME = {dtype.name: dtype for dtype in SAFETENSORS_CODE}


def is_float(dtype: DType) -> bool:
    """Whether weights of this type can be computed with. The 8-bit floats need scales, so they do not count."""
    return dtype.name in ("float64", "float32", "float16", "bfloat16")


def is_half(dtype: DType) -> bool:
    return dtype.name in ("float16", "bfloat16")
