"""Merges a new release's card with the edits made to the last one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

from hubtool.cards.document import OUR_KEYS, SECTION, START, Card
from hubtool.cards.matching import matching_lines
from hubtool.cards.metadata import as_yaml, rewritten, words

_SET_KEYS = ("tags", "language", "datasets", "metrics")
_MIN_SIMILARITY = 0.6


@dataclass(frozen=True)
class Conflict:
    """One place that both sides changed, in different ways."""

    theirs: str
    ours: str


@dataclass
class MergedText:
    parts: list[str] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Our changes to lines that they had deleted."""

    @property
    def text(self) -> str:
        return "".join(self.parts).strip("\n")


@dataclass(frozen=True)
class MergedCard:
    card: Card
    """The merged card, with our side of each conflict."""
    conflicts: list[Conflict]
    warnings: list[str]


def merge_cards(ancestor: Card, theirs: Card, ours: Card) -> MergedCard:
    """Merges two cards that both started as `ancestor`."""
    metadata, conflicts = merge_metadata(ancestor.metadata, theirs.metadata, ours.metadata)
    if theirs.sections not in (ancestor.sections, ours.sections):
        conflicts.append(Conflict("\n".join(theirs.sections), "\n".join(ancestor.sections)))
    # hubtool's section is one line here, so that it stays wherever they moved it.
    merged = merge_texts(*(SECTION.sub(START, card.text) for card in (ancestor, theirs, ours)))
    first_lines = [text.partition("\n")[0] for text in merged.left_out]
    warnings = [f"This part of the card was deleted by hand, so it stays out: {line}" for line in first_lines[:3]]
    first, second = (ours, theirs) if theirs.front_matter == ancestor.front_matter else (theirs, ours)
    typed = rewritten(first.front_matter, metadata, [second.front_matter], outdated=ancestor.front_matter)
    card = Card(metadata, with_section(merged.text, ours), typed)
    return MergedCard(card, conflicts + merged.conflicts, warnings)


def with_section(text: str, ours: Card) -> str:
    """Puts our section at the text's start marker, or else at its end."""
    before, _, after = text.partition(START)
    section = "\n\n".join(match[0] for match in SECTION.finditer(ours.text))
    return "\n\n".join(part.strip("\n") for part in (before, section, after.replace(START, "")) if part.strip())


def merge_metadata(
    ancestor: dict[str, Any], theirs: dict[str, Any], ours: dict[str, Any]
) -> tuple[dict[str, Any], list[Conflict]]:
    merged, conflicts = {}, []
    for key in theirs | ours:
        old, their_value, our_value = (_comparable(key, values.get(key)) for values in (ancestor, theirs, ours))
        if their_value == our_value or (our_value == old and not (key in OUR_KEYS and key in ours)):
            value = theirs.get(key)
        elif their_value == old:
            value = ours.get(key)
        elif key in _SET_KEYS:
            gone = [word for word in old if word not in their_value or word not in our_value]
            value = [word for word in dict.fromkeys(their_value + our_value) if word not in gone]
        else:
            value = ours.get(key)
            conflicts.append(Conflict(*(as_yaml({key: values.get(key)}).strip() for values in (theirs, ours))))
        if value is not None:
            merged[key] = value
    return merged, conflicts


def _comparable(key: str, value: Any) -> Any:
    """Returns a value in a form for comparing, since the Hub's metadata editor turns a single value into a list."""
    return words(value) if key in (*_SET_KEYS, *OUR_KEYS) else value


def merge_texts(ancestor: str, theirs: str, ours: str) -> MergedText:
    """Merges two edited copies of a text line by line, and takes our side where both changed the same lines."""
    merged = MergedText()
    base, their_lines, our_lines = _lines(ancestor), _lines(theirs), _lines(ours)
    in_theirs = matching_lines(_stripped(base), _stripped(their_lines))
    in_ours = matching_lines(_stripped(base), _stripped(our_lines))
    unchanged = [(line, in_theirs[line], in_ours[line]) for line in sorted(in_theirs.keys() & in_ours.keys())]
    start = their_start = our_start = 0
    for line, their_line, our_line in [*unchanged, (len(base), len(their_lines), len(our_lines))]:
        changed = base[start:line], their_lines[their_start:their_line], our_lines[our_start:our_line]
        for old, their_part, our_part in _line_by_line(*changed) if any(changed) else ():
            _resolve(merged, old, their_part, our_part)
        if line < len(base):  # the three differ at most in the space around them
            merged.parts.append(
                our_lines[our_line] if their_lines[their_line] == base[line] else their_lines[their_line]
            )
        start, their_start, our_start = line + 1, their_line + 1, our_line + 1
    return merged


def _lines(text: str) -> list[str]:
    """Returns the lines, each with the blank lines before it. On their own, blank lines would be matched wrongly."""
    return re.findall(r"\s*\S[^\n]*", "\n\n" + text.strip("\n").rstrip())


def _line_by_line(old: list[str], theirs: list[str], ours: list[str]) -> Iterator[tuple[str, str, str]]:
    """Splits off the lines that one side left alone at either end, so that edits to neighbours do not conflict."""
    last_lines = []
    for end in (0, -1):
        while old and theirs and ours and _can_split_off_line(old, theirs, ours, end):
            lines = old.pop(end), theirs.pop(end), ours.pop(end)
            if end:
                last_lines.append(lines)
            else:
                yield lines
    yield "".join(old), "".join(theirs), "".join(ours)
    yield from reversed(last_lines)


def _can_split_off_line(old: list[str], theirs: list[str], ours: list[str], end: int) -> bool:
    """Returns whether one side kept the line at this end, and the other put exactly one line in its place."""
    neighbour = slice(-2, -1) if end else slice(1, 2)
    for kept, other in ((theirs, ours), (ours, theirs)):
        is_one_for_one = len(other) == len(old) or _stripped(other[neighbour]) == _stripped(old[neighbour])
        if kept[end].strip() == old[end].strip() and is_one_for_one:
            return True
    return False


def _resolve(merged: MergedText, old: str, theirs: str, ours: str) -> None:
    if _same_lines(ours, old):
        merged.parts.append(theirs)
    elif _same_lines(theirs, old):
        merged.parts.append(ours)
    elif theirs == ours or _contains(theirs, ours):
        merged.parts.append(theirs)
    elif _contains(ours, theirs):
        merged.parts.append(ours)
    elif not old and SequenceMatcher(None, theirs.split(), ours.split()).ratio() < _MIN_SIMILARITY:
        # A new heading goes last, or it would take the other side's lines into its section.
        merged.parts.append(ours + theirs if theirs.lstrip().startswith("#") else theirs + ours)
    elif not theirs:
        merged.left_out.append(ours.strip())
    else:
        merged.parts.append(ours)
        merged.conflicts.append(Conflict(theirs.strip(), ours.strip()))


def _stripped(lines: list[str]) -> list[str]:
    return [line.strip() for line in lines]


def _same_lines(first: str, second: str) -> bool:
    return _stripped(_lines(first)) == _stripped(_lines(second))


def _contains(whole: str, part: str) -> bool:
    remaining = (line.strip() for line in _lines(whole))
    return bool(part) and all(line.strip() in remaining for line in _lines(part))
