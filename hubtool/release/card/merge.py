"""Puts a new release's card and the edits made to the last one together."""

from dataclasses import dataclass
from typing import Any

from hubtool.release.card.document import OUR_KEYS, SECTION, START, Card, as_yaml, words
from hubtool.release.card.three_way import Clash, merge_texts

_SETS = ("tags", "language", "datasets", "metrics")


@dataclass(frozen=True)
class MergedCard:
    card: Card
    """With our side of each clash."""
    clashes: list[Clash]
    warnings: list[str]


def merge_cards(ancestor: Card, theirs: Card, ours: Card) -> MergedCard:
    """Both `theirs` and `ours` started as `ancestor`."""
    metadata, clashes = merge_metadata(ancestor.metadata, theirs.metadata, ours.metadata)
    if theirs.sections not in (ancestor.sections, ours.sections):
        clashes.append(Clash("\n".join(theirs.sections), "\n".join(ancestor.sections)))
    # hubtool's section is one line here, so that it stays wherever they moved it.
    merged = merge_texts(*(SECTION.sub(START, card.text) for card in (ancestor, theirs, ours)))
    first_lines = [text.partition("\n")[0] for text in merged.left_out]
    warnings = [f"This part of the card was deleted by hand, so it stays out: {line}" for line in first_lines[:3]]
    card = theirs.changed(metadata, with_section(merged.text, ours))
    return MergedCard(card, clashes + merged.clashes, warnings)


def with_section(text: str, ours: Card) -> str:
    """Puts our section at the text's start marker, or else at its end."""
    before, _, after = text.partition(START)
    section = "\n\n".join(match[0] for match in SECTION.finditer(ours.text))
    return "\n\n".join(part.strip("\n") for part in (before, section, after.replace(START, "")) if part.strip())


def merge_metadata(
    ancestor: dict[str, Any], theirs: dict[str, Any], ours: dict[str, Any]
) -> tuple[dict[str, Any], list[Clash]]:
    merged, clashes = {}, []
    for key in theirs | ours:
        old, their_value, our_value = (_comparable(key, values.get(key)) for values in (ancestor, theirs, ours))
        if their_value == our_value or (our_value == old and not (key in OUR_KEYS and key in ours)):
            value = theirs.get(key)
        elif their_value == old:
            value = ours.get(key)
        elif key in _SETS:
            gone = [word for word in old if word not in their_value or word not in our_value]
            value = [word for word in dict.fromkeys(their_value + our_value) if word not in gone]
        else:
            value = ours.get(key)
            clashes.append(Clash(*(as_yaml({key: values.get(key)}).strip() for values in (theirs, ours))))
        if value is not None:
            merged[key] = value
    return merged, clashes


def _comparable(key: str, value: Any) -> Any:
    """The Hub's metadata editor turns a single value into a list."""
    return words(value) if key in (*_SETS, *OUR_KEYS) else value
