"""The rows of a card's table that follow from the weights."""

from collections import Counter

from hubtool.runtime.text import format_size
from hubtool.tensors.dtypes import is_float
from hubtool.tensors.lazy import Tensors


def weight_rows(stored: Tensors, size: int) -> dict[str, str]:
    """`size` is that of their files."""
    counts: Counter[str] = Counter()
    for tensor in stored.values():
        if is_float(tensor.dtype):
            counts[str(tensor.dtype)] += tensor.size
    return {
        "Size": f"{_rounded(counts.total())} parameters, {format_size(size)}",
        "Type": " and ".join(name for name, _ in counts.most_common()),
    }


def rounding_row(share: float | None) -> dict[str, str]:
    if share is None:
        return {}
    amount = "Under 0.1%" if share < 0.001 else f"{share:.1%}"
    return {"Lost to rounding": f"{amount} of the adapter's change"}


def _rounded(count: int) -> str:
    if count >= 999_500_000:
        return f"{count / 1e9:.3g} billion"
    return f"{count / 1e6:.3g} million" if count >= 1e6 else f"{count:,}"
