"""What a route knows about the model, for its card."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Prose:
    """An author's Markdown, cut where the snippet and hubtool's section go."""

    title: str = ""
    """The whole heading line."""
    opening: str = ""
    details: str = ""
    """Training, evaluation and citations."""


@dataclass(frozen=True)
class CardFacts:
    template: str
    title: str
    """For a release that has no name."""
    metadata: dict[str, Any]
    """Hub metadata that the recipe's own keys override."""
    values: dict[str, Any] = field(default_factory=dict)
    prose: Prose = Prose()
    table: dict[str, str] = field(default_factory=dict)
    """Rows of the table in hubtool's section, as plain text."""
