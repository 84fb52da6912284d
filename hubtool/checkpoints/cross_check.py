"""In a worker: compares hubtool's reading of a checkpoint with a second reading."""

import numpy as np

from hubtool.checkpoints.checkpoint import SecondReading
from hubtool.checkpoints.torch_pickle import OPEN_FILES
from hubtool.common.errors import CheckFailed
from hubtool.tensors.dtypes import is_half
from hubtool.tensors.lazy import Array, LazyTensor, Tensors

# Values compared at a time: many, because some readers load a whole stored piece to give any row of it.
_RUN_ELEMENTS = 1 << 23


def cross_check(tensors: Tensors, second_readings: list[SecondReading]) -> tuple[str, ...]:
    """Raises CheckFailed if a second reading differs. Returns the sentences for the card."""
    try:
        for reading in second_readings:
            for name, second in reading.tensors.items():
                if name not in tensors or not _agree(tensors[name], second, is_rounded=reading.is_rounded):
                    raise CheckFailed(_disagreement(name, reading))
    finally:
        OPEN_FILES.close()
    return tuple(reading.claim for reading in second_readings)


def _disagreement(name: str, reading: SecondReading) -> str:
    if reading.is_rounded:
        return (
            f"{name} differs between the ranks' float32 files and the checkpoint's own copy of the model. The files "
            "may come from different steps or runs: copy the checkpoint again. To publish that copy, pass the path of "
            "its file."
        )
    return f"hubtool and the format's own reader get different values for {name}. Save the checkpoint again."


def _agree(first: LazyTensor, second: LazyTensor, *, is_rounded: bool) -> bool:
    if first.shape != second.shape:
        return False
    if not first.size:
        return True
    height = max(1, _RUN_ELEMENTS // first.width)
    for start in range(0, first.rows, height):
        stop = min(start + height, first.rows)
        ours, theirs = first.read_rows(start, stop), second.read_rows(start, stop)
        rounded = ours.astype(theirs.dtype) if is_rounded else ours
        if rounded.dtype != theirs.dtype:
            return False
        if not np.array_equal(rounded.view(np.uint8), theirs.view(np.uint8)) and not (
            is_rounded and _differ_by_one_step(rounded, theirs)
        ):
            return False
    return True


def _differ_by_one_step(first: Array, second: Array) -> bool:
    """Whether 16-bit values differ by one step at most, since an optimizer's kernel may round the other way."""
    if not is_half(first.dtype):
        return False
    return bool(np.abs(first.view(np.uint16).astype(np.int32) - second.view(np.uint16)).max() <= 1)
