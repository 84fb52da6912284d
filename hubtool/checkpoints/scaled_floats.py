"""Finds the matrices that are stored in FP8 or MXFP4 among a model's tensors."""

from collections.abc import Sequence

import numpy as np

from hubtool.common.errors import InputError
from hubtool.tensors.dtypes import is_float
from hubtool.tensors.lazy import LazyTensor, Tensors
from hubtool.tensors.scaled_floats import MXFP4_BLOCK, StoredFp8, StoredMxfp4


def fp8_matrices(
    tensors: Tensors, scale_suffix: str, stated_blocks: Sequence[Sequence[int]], label: str
) -> dict[str, StoredFp8]:
    """Returns the FP8 matrices by name. It goes by the tensors, since a model may keep any layer in 16 bits."""
    found = {}
    for name, codes in tensors.items():
        if codes.dtype.name.startswith("float8") and (scales := tensors.get(name + scale_suffix)):
            block = _block_of(codes, scales, stated_blocks)
            if block is None:
                raise _misfit(name + scale_suffix, label)
            found[name] = StoredFp8(codes, scales, block)
    return found


def _block_of(codes: LazyTensor, scales: LazyTensor, stated: Sequence[Sequence[int]]) -> tuple[int, int] | None:
    if len(codes.shape) not in (2, 3) or not is_float(scales.dtype) or not scales.size:
        return None
    if len(codes.shape) == 2 and scales.size == 1:
        return 1, codes.width
    if len(scales.shape) != len(codes.shape) or scales.shape[:-2] != codes.shape[:-2]:
        return None
    (rows, columns), grid = codes.shape[-2:], scales.shape[-2:]
    for height, width in stated:
        if (-(-rows // height), -(-columns // width)) == grid:
            return height, width
    return None if rows % grid[0] or columns % grid[1] else (rows // grid[0], columns // grid[1])


def mxfp4_matrices(tensors: Tensors, label: str) -> dict[str, StoredMxfp4]:
    found = {}
    for key, codes in tensors.items():
        name = key.removesuffix("_blocks")
        if name != key and (scales := tensors.get(f"{name}_scales")):
            are_bytes = codes.dtype == scales.dtype == np.uint8
            if not are_bytes or len(scales.shape) != 3 or codes.shape != (*scales.shape, MXFP4_BLOCK // 2):
                raise _misfit(f"{name}_scales", label)
            found[name] = StoredMxfp4(codes, scales)
    return found


def _misfit(scales: str, label: str) -> InputError:
    return InputError(
        f"{scales} in {label} does not fit its weight in any way that hubtool knows. Load the base as training did, "
        "save it dequantized with save_pretrained, and pass that with --base."
    )
