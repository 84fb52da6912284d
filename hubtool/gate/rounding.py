"""How much of an adapter's change is lost by rounding to 16 bits."""

import math
import zlib

import numpy as np

from hubtool.runtime.progress import log
from hubtool.tensors.dtypes import FLOAT32, DType, is_half, named
from hubtool.tensors.exact import sum_of_squares
from hubtool.tensors.lazy import Array, Tensors

_SAMPLED_TENSORS, _SAMPLED_ROWS = 32, 64
_NOTABLE_LOSS = 0.1
_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)


def sampled_rows(before: Tensors) -> dict[str, int]:
    """Returns the sampled tensors, each with the number of its first rows to read."""
    names = sorted(before, key=lambda name: (zlib.crc32(name.encode()), name))[:_SAMPLED_TENSORS]
    return {name: min(before[name].rows, _SAMPLED_ROWS if len(before[name].shape) < 3 else 1) for name in names}


def sampled_bytes(before: Tensors) -> dict[str, int]:
    """Returns how many of each source tensor's first bytes `rounding_loss` reads."""
    return {
        source: rows * before[name].width * before[name].dtype.itemsize
        for name, rows in sampled_rows(before).items()
        for source in before[name].sources
    }


def rounding_loss(exact: Tensors, before: Tensors, dtype: DType) -> float | None:
    """Returns the rounding error relative to the adapter's change, on a sample that is the same on every machine."""
    if not is_half(dtype):
        return None
    lost: list[float] = []
    changed: list[float] = []
    for name, rows in sampled_rows(before).items():
        tensor = exact[name]
        if tensor.size:
            values = tensor.read_rows(0, rows).astype(FLOAT32)
            with np.errstate(over="ignore"):
                rounded = values.astype(dtype)
            lost.append(_squared_distance(values, rounded) * tensor.rows / rows)
            changed.append(_squared_distance(values, before[name].read_rows(0, rows)) * tensor.rows / rows)
    return math.sqrt(math.fsum(lost) / math.fsum(changed)) if any(changed) else None


def _squared_distance(values: Array, other: Array) -> float:
    return math.fsum(sum_of_squares(values - other.astype(FLOAT32), 1))


def advise_on_rounding(lost: float | None, exact: Tensors, before: Tensors, largest_weight: float) -> None:
    if lost is None or lost <= _NOTABLE_LOSS:
        return
    advice = "--dtype float32 keeps all of it."
    if largest_weight <= _LARGEST_FLOAT16:
        in_float16 = rounding_loss(exact, before, named("float16")) or 0.0
        if in_float16 < lost / 2:
            advice = f"--dtype float16 loses {in_float16:.0%} at the same size, and {advice}"
    log.warning(f"Rounding to 16 bits lost {lost:.0%} of the adapter's change. {advice}")
