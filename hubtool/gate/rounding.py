"""How much of an adapter's change survives rounding to 16 bits."""

import math
import zlib
from dataclasses import dataclass, replace

import numpy as np

from hubtool.release.verification import Verification
from hubtool.runtime.cores import on_every_core
from hubtool.runtime.progress import log
from hubtool.tensors.dtypes import FLOAT32, DType, is_half, named
from hubtool.tensors.exact import sum_of_squares
from hubtool.tensors.lazy import Array, Tensors
from hubtool.tensors.ops import in_float32

_SAMPLED_TENSORS, _SAMPLED_ROWS = 32, 64
_ENOUGH_KEPT = 0.98
_LARGEST_FLOAT16 = float(np.finfo(np.float16).max)


def sampled_rows(before: Tensors) -> dict[str, int]:
    """Returns the sampled tensors, each with the number of its first rows to read."""
    names = sorted(before, key=lambda name: (zlib.crc32(name.encode()), name))[:_SAMPLED_TENSORS]
    return {name: min(before[name].rows, _SAMPLED_ROWS if len(before[name].shape) < 3 else 1) for name in names}


def sampled_bytes(before: Tensors) -> dict[str, int]:
    """Returns how many of each source tensor's first bytes `rounding_of` reads."""
    return {
        source: rows * before[name].width * before[name].dtype.itemsize
        for name, rows in sampled_rows(before).items()
        for source in before[name].sources
    }


@dataclass(frozen=True)
class Rounding:
    kept: float
    """The stored change, projected on the adapter's, as a share of that."""
    error: float
    """The norm of the rounding error over that of the adapter's change. Most of it is noise in other directions."""


def rounding_of(exact: Tensors, before: Tensors, dtype: DType) -> Rounding | None:
    """Returns what rounding does to the adapter's change, on a sample that is the same on every machine."""
    if not is_half(dtype):
        return None
    heights = sampled_rows(before)

    def squares_in(name: str) -> list[float]:
        tensor, rows = exact[name], heights[name]
        values, base = tensor.read_rows(0, rows).astype(FLOAT32), before[name].read_rows(0, rows)
        with np.errstate(over="ignore"):
            stored = in_float32(values.astype(dtype))
        pairs = ((values, base), (stored, base), (values, stored))
        return [_squared_distance(*pair) * tensor.rows / rows for pair in pairs]

    squares = list(on_every_core(squares_in, [name for name in heights if exact[name].size]))
    change, stored_change, error = (math.fsum(sides[index] for sides in squares) for index in range(3))
    if not change:
        return None
    # The law of cosines gives the projection from the three lengths.
    return Rounding(kept=min(1.0, (change + stored_change - error) / (2 * change)), error=math.sqrt(error / change))


def _squared_distance(values: Array, other: Array) -> float:
    return math.fsum(sum_of_squares(values - other.astype(FLOAT32), 1))


def with_rounding(
    result: Verification, exact: Tensors, before: Tensors, dtype: DType, largest_weight: float
) -> Verification:
    """Returns the record with the figures for rounding, and warns if much of the adapter's change is gone."""
    rounding = rounding_of(exact, before, dtype)
    if rounding is None:
        return result
    if rounding.kept < _ENOUGH_KEPT:
        advice = "--dtype float32 keeps all of it."
        in_float16 = rounding_of(exact, before, named("float16")) if largest_weight <= _LARGEST_FLOAT16 else None
        if in_float16 and in_float16.error < rounding.error / 2:
            advice = f"--dtype float16 keeps {in_float16.kept:.1%} at the same size, and {advice}"
        log.warning(f"Rounding to 16 bits keeps {rounding.kept:.0%} of the adapter's change. {advice}")
    return replace(result, delta_lost=rounding.error, delta_kept=rounding.kept)
