"""Compares each stored tensor with the planned one, in bounded memory. This covers weights that no input uses."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from hubtool.runtime.cores import for_each
from hubtool.runtime.errors import CheckFailed, first_few
from hubtool.tensors.dtypes import FLOAT32, is_bfloat16, is_float, is_half
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Tensors
from hubtool.tensors.ops import in_float32, largest_magnitude

_FLOAT32_NOISE = 2.0**-20
_HALF_A_BFLOAT16_STEP = 1 << 15  # in float32's steps
# Relative to a block's largest value: room for another tool's float32 arithmetic, and for nothing else.
_TOLERANCE = 1e-5

Fault = Literal["differs", "not rounded", "rounded twice"]


def with_current_norm_names(name: str) -> str:
    """Returns the name with a layer norm's old `gamma` and `beta` spelled `weight` and `bias`."""
    return re.sub(r"(?<=LayerNorm\.)gamma$", "weight", re.sub(r"(?<=LayerNorm\.)beta$", "bias", name))


def counterparts(stored: Iterable[str], planned: Iterable[str]) -> dict[str, str]:
    """Pairs another tool's tensor names with ours. Either side may carry the model's prefix."""
    ours = {with_current_norm_names(name): name for name in planned}
    ours_without_prefix = {name.partition(".")[2]: original for name, original in ours.items()}
    pairs = {}
    for name in stored:
        plain = with_current_norm_names(name)
        if match := ours.get(plain) or ours.get(plain.partition(".")[2]) or ours_without_prefix.get(plain):
            pairs[name] = match
    return pairs


def not_finite(names: list[str]) -> CheckFailed:
    return CheckFailed(f"There is NaN or infinity in {first_few(names)}. If training diverged, use an earlier step.")


@dataclass
class Findings:
    """The results so far of comparing one tensor. Several threads add to it, so it holds only sets."""

    spans: set[tuple[int, int]] = field(default_factory=set)
    largest: set[float] = field(default_factory=set)
    faults: set[Fault] = field(default_factory=set)


@dataclass(eq=False)
class Compared(Rows):
    """Reads the planned values, and compares the stored ones with them as it does.

    No tolerance on 16-bit outputs tells a right merge from a wrong one. So a loader runs on the values from before
    rounding, and each stored value must equal the planned value, rounded.
    """

    stored: LazyTensor
    planned: LazyTensor
    before: LazyTensor | None
    """The base's version, if an adapter changed it."""
    findings: Findings = field(default_factory=Findings)

    @property
    def is_rounded(self) -> bool:
        return is_half(self.stored.dtype) and self.planned.dtype != self.stored.dtype

    def planned_while_comparing(self) -> LazyTensor:
        return replace(self.planned, origin=self)

    def read(self, start: int, stop: int) -> Array:
        if (start, stop) in self.findings.spans:
            return self.planned.read_rows(start, stop)
        stored = self.stored.read_rows(start, stop)
        if is_float(stored.dtype):
            largest = largest_magnitude(stored)
            self.findings.largest.add(largest if math.isfinite(largest) else math.inf)
        planned = self._estimate_that_rounds_to(stored, start, stop)
        if planned is None:
            planned = stored if self.planned is self.stored else self.planned.read_rows(start, stop)
            if fault := self._fault(stored, planned, start, stop):
                self.findings.faults.add(fault)
        self.findings.spans.add((start, stop))
        return planned

    def finish(self) -> Findings:
        """Compares the blocks that no loader has read."""
        unread = [span for span in self.stored.spans() if span not in self.findings.spans]
        for_each(lambda span: self.read(*span), unread)
        return self.findings

    def _estimate_that_rounds_to(self, stored: Array, start: int, stop: int) -> Array | None:
        """Returns the planned values to float32's precision, if they can be had quickly and show no fault."""
        if not is_bfloat16(stored.dtype) or not (estimate := self.planned.origin.estimate(start, stop)):
            return None
        # The loader runs on what is returned, so that must hold every value that a stored one is judged by.
        values, doubtful = estimate.values, _not_nearest(stored, estimate.values)
        values.put(doubtful, estimate.exact_at(doubtful))
        return None if _not_nearest(stored.take(doubtful), values.take(doubtful)).size else values

    def _fault(self, stored: Array, planned: Array, start: int, stop: int) -> Fault | None:
        with np.errstate(over="ignore", invalid="ignore"):
            # A cast to 8 bits or to integers makes another model, however faithful it is.
            if is_bfloat16(stored.dtype) and planned.dtype == FLOAT32:
                if not _not_nearest(stored, planned).size:
                    return None
            elif is_float(stored.dtype) or stored.dtype == planned.dtype:
                as_stored = planned.astype(stored.dtype, copy=False)
                if np.array_equal(stored.view(np.uint8), as_stored.view(np.uint8)):
                    return None
            got, wanted = stored.astype(np.float64), planned.astype(np.float64)
            gap = np.abs(got - wanted)
            if not is_half(stored.dtype):
                return None if gap.max() <= _TOLERANCE * np.abs(wanted).max() else "differs"
            import ml_dtypes

            info = ml_dtypes.finfo(stored.dtype)  # type: ignore[no-untyped-call]
            step = np.where(got != 0, np.ldexp(float(info.eps), np.frexp(got)[1] - 1), 0.0)
            gap -= np.maximum(step, float(info.smallest_subnormal)) / 2 + _FLOAT32_NOISE * np.abs(wanted).max()
            if (gap <= 0).all():
                return None
            # Other tools round an adapter's change to 16 bits, and then add it.
            change = np.abs(wanted - self.before.read_rows(start, stop).astype(FLOAT32)).max() if self.before else 0
            return "rounded twice" if (gap <= float(info.eps) * change).all() else "not rounded"


def _not_nearest(stored: Array, planned: Array) -> Array:
    """Returns the positions at which bfloat16 is over half a step from float32. It shares no code with rounding."""
    if np.isnan(planned.max(initial=0)):
        return np.arange(planned.size)
    steps = in_float32(stored).view(np.uint32)
    steps -= planned.view(np.uint32)
    steps += _HALF_A_BFLOAT16_STEP
    return np.flatnonzero(steps > 2 * _HALF_A_BFLOAT16_STEP)


def paired(stored: Tensors, planned: Tensors, before: Tensors) -> dict[str, Compared]:
    """Pairs stored tensors with planned ones, or else with themselves: only the loaded model can check those."""
    compared = {name: Compared(tensor, tensor, None) for name, tensor in stored.items()}
    for name, ours in counterparts(stored, planned).items():
        if stored[name].shape == planned[ours].shape:
            compared[name] = Compared(stored[name], planned[ours], before.get(ours))
    return compared


def with_fault(compared: Mapping[str, Compared], fault: Fault) -> list[str]:
    return [name for name, each in compared.items() if fault in each.findings.faults]


def refuse_not_finite(compared: Mapping[str, Compared]) -> None:
    if broken := [name for name, each in compared.items() if math.inf in each.findings.largest]:
        raise not_finite(broken)


def faults_in_tensors(compared: Mapping[str, Compared]) -> Iterator[str]:
    if names := with_fault(compared, "differs"):
        yield f"These tensors are not what the source calls for: {first_few(names)}."
    if names := with_fault(compared, "not rounded"):
        yield f"These 16-bit weights are not the float32 result, rounded: {first_few(names)}."
