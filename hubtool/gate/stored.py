"""Checks on the stored weights themselves, in bounded memory."""

import math
import re
from collections.abc import Iterable

import numpy as np

from hubtool.runtime.errors import CheckFailed, first_few
from hubtool.tensors.compare import distance, same_values
from hubtool.tensors.dtypes import is_float, is_half
from hubtool.tensors.lazy import LazyTensor, Tensors
from hubtool.tensors.ops import all_finite, cast

_FLOAT32_NOISE = 2.0**-20


def plain_spelling(name: str) -> str:
    """Old checkpoints call a layer norm's weight and bias gamma and beta."""
    return re.sub(r"(?<=LayerNorm\.)gamma$", "weight", re.sub(r"(?<=LayerNorm\.)beta$", "bias", name))


def counterparts(stored: Iterable[str], planned: Iterable[str]) -> dict[str, str]:
    """Pairs another tool's tensor names with ours. Either side may carry the model's prefix."""
    ours = {plain_spelling(name): name for name in planned}
    ours_without_prefix = {name.partition(".")[2]: original for name, original in ours.items()}
    pairs = {}
    for name in stored:
        plain = plain_spelling(name)
        if match := ours.get(plain) or ours.get(plain.partition(".")[2]) or ours_without_prefix.get(plain):
            pairs[name] = match
    return pairs


def require_finite(stored: Tensors) -> None:
    floats = {name: tensor for name, tensor in stored.items() if is_float(tensor.dtype)}
    if broken := [name for name, tensor in floats.items() if not all(map(all_finite, tensor.blocks()))]:
        raise not_finite(broken)


def not_finite(names: list[str]) -> CheckFailed:
    return CheckFailed(f"There is NaN or infinity in {first_few(names)}. If training diverged, use an earlier step.")


def require_rounded(stored: Tensors, exact: Tensors, before: Tensors, *, to_the_bit: bool) -> None:
    """`exact` is the float32 result, and `before` the base's version of each tensor that an adapter changed."""
    wrong = []
    for name, tensor in stored.items():
        if is_half(tensor.dtype) and not same_values(tensor, cast(exact[name], tensor.dtype, name)):  # noqa: SIM102
            if to_the_bit or not _honestly_rounded(tensor, exact[name], before.get(name, exact[name])):
                wrong.append(name)
    if wrong:
        raise CheckFailed(f"The 16-bit weights are not the float32 result, rounded: {first_few(wrong)}.")


def _honestly_rounded(stored: LazyTensor, exact: LazyTensor, before: LazyTensor) -> bool:
    """Allows for what other tools do: round the adapter's delta to 16 bits, then add it."""
    import ml_dtypes

    info = ml_dtypes.finfo(stored.dtype)  # type: ignore[no-untyped-call]
    for blocks in zip(stored.blocks(), exact.blocks(), before.blocks(), strict=True):
        got, wanted, base = (block.astype(np.float64) for block in blocks)
        spacing = np.maximum(
            np.ldexp(float(info.eps), np.frexp(got)[1] - 1) * (got != 0), float(info.smallest_subnormal)
        )
        slack = float(info.eps) * np.abs(wanted - base).max() + _FLOAT32_NOISE * np.abs(wanted)
        if (np.abs(got - wanted) > spacing / 2 + slack).any():
            return False
    return True


def delta_lost(stored: Tensors, exact: Tensors, before: Tensors) -> float | None:
    """The rounding error in the tensors that an adapter changed, as a share of its change."""
    lost = math.hypot(*(distance(stored[name], exact[name]).norm for name in before))
    delta = math.hypot(*(distance(before[name], exact[name]).norm for name in before))
    return lost / delta if delta else None


def suspects(stored: Tensors, exact: Tensors) -> list[str]:
    """The tensors that are furthest from what hubtool makes of the source."""
    gaps = {name: distance(tensor, exact[name]).relative for name, tensor in stored.items()}
    return sorted((name for name, gap in gaps.items() if gap > _FLOAT32_NOISE), key=lambda name: -gaps[name])
