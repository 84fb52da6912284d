"""A card as a file: YAML metadata, then Markdown, in which two comments mark hubtool's section."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubtool.cards.metadata import as_yaml, read_metadata, words
from hubtool.common.errors import InputError

MAX_CARD_BYTES = 2_000_000
OUR_KEYS = ("library_name", "base_model", "base_model_relation")
"""The metadata keys that hubtool owns, wherever it gives them a value."""

START = "<!-- hubtool:start (hubtool rewrites this section, and keeps your edits to the rest of the card) -->"
END = "<!-- hubtool:end -->"
SECTION = re.compile(r"^<!-- hubtool:start\b[^\n]*\n(.*?)^<!-- hubtool:end -->[ \t]*$", re.S | re.M)
_MARKER = re.compile(r"^<!-- hubtool:(?:start|end)\b.*\n?", re.M)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.S | re.M)


@dataclass(frozen=True)
class Card:
    metadata: dict[str, Any]
    text: str
    front_matter: str = ""
    """The metadata's original YAML, with its comments."""

    @property
    def sections(self) -> list[str]:
        """The text between each pair of markers, without trailing spaces, which editors trim."""
        return [re.sub(r"[ \t]+$", "", inside, flags=re.M).strip() for inside in SECTION.findall(self.text)]

    def __str__(self) -> str:
        text = self.text.strip("\n")
        return f"---\n{self.front_matter or as_yaml(self.metadata)}---\n\n{text}\n"


def split_card(content: str) -> tuple[str, str]:
    """Returns a card's YAML and its Markdown."""
    block = _FRONT_MATTER.match(content)
    return (block[1], content[block.end() :]) if block else ("", content)


def parse_card(content: str, label: str) -> Card:
    front_matter, text = split_card(content)
    try:
        metadata = read_metadata(front_matter)
    except ValueError as error:
        raise InputError(
            f"The metadata at the top of {label} is not valid YAML: {error}. Fix it, and run the command again."
        ) from None
    if metadata is None:  # a card may open with a horizontal rule
        return Card({}, _with_markers_alone(content))
    return Card(metadata, _with_markers_alone(text), front_matter)


def _with_markers_alone(text: str) -> str:
    """Moves text that was typed on a marker's line to a line of its own, outside hubtool's section if it was."""
    text = re.sub(rf"^(.*\S)[ \t]*({re.escape(START)})", r"\1\n\n\2", text, flags=re.M)
    text = re.sub(r"^(<!-- hubtool:start\b.*?-->)[ \t]*(\S.*)$", r"\2\n\n\1", text, flags=re.M)
    text = re.sub(rf"^(.*[^\s`])[ \t]*({END})", r"\1\n\2", text, flags=re.M)
    return re.sub(rf"^({END})[ \t]*(?=\S)", r"\1\n\n", text, flags=re.M)


def read_card_loosely(path: Path) -> str:
    """Returns the text for comparing, even if the file is not UTF-8."""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def without_section(text: str) -> str:
    """Removes hubtool's section and markers, so that an author's text cannot claim what hubtool checked."""
    return _MARKER.sub("", SECTION.sub("", text))


def fault_in(card: Card, built: Card) -> str | None:
    """Returns how hubtool's part of `card` differs from that of `built`, or None if it does not."""
    if not card.sections:
        return "has lost hubtool's marked section"
    if card.sections != built.sections:
        return "was edited inside hubtool's marked section"
    for key in OUR_KEYS:
        if key in built.metadata and words(card.metadata.get(key)) != words(built.metadata[key]):
            return f"no longer has hubtool's value for {key}"
    return None
