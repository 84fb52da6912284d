"""Compares each stored tensor with the planned one, in bounded memory. This covers weights that no input uses."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from hubtool.common.cores import for_each
from hubtool.common.errors import CheckFailed, first_few
from hubtool.tensors.dtypes import FLOAT32, DType, is_float, is_half
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Tensors
from hubtool.tensors.ops import all_finite, rounded_rows

_FLOAT32_NOISE = 2.0**-20
_STANDARD_ERRORS_ALLOWED = 6
# Relative to a block's largest value: room for another tool's float32 arithmetic, and for nothing else.
_TOLERANCE = 1e-5

Fault = Literal["not finite", "differs", "not rounded", "rounded twice"]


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


def is_clipping_bound(name: str) -> bool:
    """Whether the tensor is a limit on a layer's input or output, as in Gemma 4. Infinity there means no limit."""
    return name.endswith((".input_min", ".input_max", ".output_min", ".output_max"))


def has_sound_values(block: Array, *, may_be_infinite: bool) -> bool:
    return all_finite(block) or (may_be_infinite and not np.isnan(block.astype(FLOAT32)).any())


def not_finite(names: list[str]) -> CheckFailed:
    return CheckFailed(f"There is NaN or infinity in {first_few(names)}. If training diverged, use an earlier step.")


@dataclass
class Findings:
    """The results so far of comparing one tensor. Several threads add to it, so it holds only sets."""

    spans: set[tuple[int, int]] = field(default_factory=set)
    faults: set[Fault] = field(default_factory=set)


@dataclass(eq=False)
class Compared(Rows):
    """Reads the planned values, and compares the stored ones with them as it does.

    Rounding to 16 bits would hide a faint fault in the outputs. So a runtime first runs on the values from before
    rounding, and each stored value must equal the planned value, rounded. `published` then runs the stored ones.
    """

    stored: LazyTensor
    planned: LazyTensor
    before: LazyTensor | None
    """The base's version, if an adapter changed it."""
    may_be_infinite: bool = False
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
        if is_float(stored.dtype) and not has_sound_values(stored, may_be_infinite=self.may_be_infinite):
            self.findings.faults.add("not finite")
        planned = stored if self.planned is self.stored else self.planned.read_rows(start, stop)
        if fault := self._fault(stored, planned, start, stop):
            self.findings.faults.add(fault)
        self.findings.spans.add((start, stop))
        return planned

    def finish(self) -> Findings:
        """Compares the blocks that no runtime has read."""
        unread = [span for span in self.stored.spans() if span not in self.findings.spans]
        for_each(lambda span: self.read(*span), unread)
        return self.findings

    def is_the_bases(self) -> bool:
        """Whether the stored tensor is the one from before the adapter changed it."""
        before, stored = self.before, self.stored
        if before is None or before.shape != stored.shape:
            return False
        return all(
            np.array_equal(stored.read_rows(*span), before.read_rows(*span).astype(stored.dtype))
            for span in stored.spans()
        )

    def starts_as_hubtool_rounds(self) -> bool:
        span = self.stored.spans()[0]
        return self._is_as_hubtool_rounds(self.stored.read_rows(*span), self.planned.read_rows(*span), 0)

    def _is_as_hubtool_rounds(self, stored: Array, planned: Array, start: int) -> bool:
        rounded = rounded_rows(self.planned, planned, start, stored.dtype)
        return np.array_equal(stored.view(np.uint8), rounded.view(np.uint8))

    def _fault(self, stored: Array, planned: Array, start: int, stop: int) -> Fault | None:
        # A cast to 8 bits or to integers makes another model, however faithful it is.
        is_fair_type = is_float(stored.dtype) or stored.dtype == planned.dtype
        if is_fair_type and self._is_as_hubtool_rounds(stored, planned, start):
            return None
        with np.errstate(over="ignore", invalid="ignore"):
            got, wanted = stored.astype(np.float64), planned.astype(np.float64)
            gap, largest = np.abs(got - wanted), np.abs(wanted).max()
            if not is_half(stored.dtype):
                return None if gap.max() <= _TOLERANCE * largest else "differs"
            gap -= _FLOAT32_NOISE * largest
            beyond_nearest = gap - _step_at(got, stored.dtype) / 2
            if (beyond_nearest <= 0).all():
                return None
            change = wanted - self.before.read_rows(start, stop).astype(FLOAT32) if self.before else np.zeros(1)
            step = _step_at(wanted, stored.dtype)
            if self.planned.rounding_key and (gap <= step).all() and _is_unbiased(got - wanted, step, change):
                return None
            # Other tools round an adapter's change to 16 bits, and then add it.
            is_rounded_twice = (beyond_nearest <= _step_at(np.ones(1), stored.dtype) * np.abs(change).max()).all()
            return "rounded twice" if is_rounded_twice else "not rounded"


def _step_at(values: Array, dtype: DType) -> Array:
    """Returns the distance between neighbouring numbers of a 16-bit type, at each value."""
    import ml_dtypes

    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    step = np.where(values != 0, np.ldexp(float(info.eps), np.frexp(values)[1] - 1), 0.0)
    return np.asarray(np.maximum(step, float(info.smallest_subnormal)))


def _is_unbiased(error: Array, step: Array, change: Array) -> bool:
    """Whether rounding at random could give these errors. A wrong merge's errors follow the adapter's change."""
    variance = np.abs(error) * np.maximum(step - np.abs(error), 0)
    standard_error = np.sqrt((variance * change**2).sum())
    return bool(abs((error * change).sum()) <= _STANDARD_ERRORS_ALLOWED * standard_error)


def paired(stored: Tensors, planned: Tensors, before: Tensors) -> dict[str, Compared]:
    """Pairs stored tensors with planned ones, or else with themselves: only the loaded model can check those."""
    compared = {name: Compared(tensor, tensor, None, is_clipping_bound(name)) for name, tensor in stored.items()}
    for name, ours in counterparts(stored, planned).items():
        if stored[name].shape == planned[ours].shape:
            compared[name] = Compared(stored[name], planned[ours], before.get(ours), is_clipping_bound(name))
    return compared


def with_fault(compared: Mapping[str, Compared], fault: Fault) -> list[str]:
    return [name for name, each in compared.items() if fault in each.findings.faults]


def refuse_not_finite(compared: Mapping[str, Compared]) -> None:
    if broken := with_fault(compared, "not finite"):
        raise not_finite(broken)


def faults_in_tensors(compared: Mapping[str, Compared]) -> Iterator[str]:
    different, not_rounded = with_fault(compared, "differs"), with_fault(compared, "not rounded")
    wrong = [*different, *not_rounded]
    if wrong and all(compared[name].is_the_bases() for name in wrong):
        yield f"The adapter was not merged into these weights, which are the same as the base's: {first_few(wrong)}."
        return
    if different:
        yield f"These tensors differ from the checkpoint's: {first_few(different)}."
    if not_rounded:
        yield f"These 16-bit weights differ from the float32 weights by more than rounding: {first_few(not_rounded)}."
