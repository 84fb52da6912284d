"""What a route and a format know about the model, for its card."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from hubtool.common.text import format_size
from hubtool.release.scores import Evaluation
from hubtool.tensors.dtypes import is_float
from hubtool.tensors.lazy import Tensors


@dataclass(frozen=True)
class Prose:
    """An author's Markdown, split where the snippet and hubtool's section go."""

    title: str = ""
    """The whole heading line."""
    opening: str = ""
    details: str = ""
    """Training, evaluation and citations."""


@dataclass(frozen=True)
class CardFacts:
    template: str
    title: str
    """The title of a release that has no name."""
    metadata: dict[str, Any]
    """Hub metadata that the recipe's own keys override."""
    values: dict[str, Any] = field(default_factory=dict)
    prose: Prose = Prose()
    table: dict[str, str] = field(default_factory=dict)
    """Rows of the table in hubtool's section, as plain text."""
    front_matter: str = ""
    """The metadata of the checkpoint's README as it was typed."""
    evaluation: Evaluation | None = None
    """The scores as they are published."""


def weight_rows(stored: Tensors, size: int) -> dict[str, str]:
    """Returns the table rows for the size and type of the weights, whose files have `size` bytes."""
    counts: Counter[str] = Counter()
    for tensor in stored.values():
        if is_float(tensor.dtype):
            counts[str(tensor.dtype)] += tensor.size
    return {
        "Size": f"{_format_count(counts.total())} parameters, {format_size(size)}",
        "Type": " and ".join(name for name, _ in counts.most_common()),
    }


def _format_count(count: int) -> str:
    if count >= 999_500_000:
        return f"{count / 1e9:.3g} billion"
    return f"{count / 1e6:.3g} million" if count >= 1e6 else f"{count:,}"
