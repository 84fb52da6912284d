"""Merges two edited copies of one text, line by line.

A line here takes the blank lines before it along. Alone they are all alike, and would be matched with the wrong ones.
"""

import re
from dataclasses import dataclass, field
from difflib import SequenceMatcher

_ALIKE = 0.6


@dataclass(frozen=True)
class Clash:
    """One place that both sides changed, in different ways."""

    theirs: str
    ours: str


@dataclass
class Merged:
    text: str = ""
    """With our side of each clash."""
    clashes: list[Clash] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    """Our changes to lines that they had deleted."""


@dataclass(frozen=True)
class _Edit:
    start: int
    end: int
    lines: list[str]
    is_ours: bool


def merge_texts(ancestor: str, theirs: str, ours: str) -> Merged:
    old = _lines(ancestor)
    our_edits, our_spacing = _edits(old, _lines(ours), is_ours=True)
    their_edits, their_spacing = _edits(old, _lines(theirs), is_ours=False)
    old = [their_spacing.get(at) or our_spacing.get(at) or line for at, line in enumerate(old)]
    merged, done = Merged(), 0
    for group in _overlapping(their_edits + our_edits):
        start, end = group[0].start, max(edit.end for edit in group)
        merged.text += "".join(old[done:start])
        sides = [[edit for edit in group if edit.is_ours == is_ours] for is_ours in (False, True)]
        if all(sides):
            _settle(merged, *(_applied(old, start, end, side) for side in sides), is_addition=start == end)
        else:
            merged.text += _applied(old, start, end, group)
        done = end
    merged.text = (merged.text + "".join(old[done:])).strip("\n")
    return merged


def _lines(text: str) -> list[str]:
    return re.findall(r"\s*\S[^\n]*", "\n\n" + text.strip("\n").rstrip())


def _edits(old: list[str], new: list[str], *, is_ours: bool) -> tuple[list[_Edit], dict[int, str]]:
    """The edits, and by their places the lines that differ only in the space around them."""
    matcher = SequenceMatcher(None, [line.strip() for line in old], [line.strip() for line in new], autojunk=False)
    edits: list[_Edit] = []
    spacing: dict[int, str] = {}
    for action, start, end, first, last in matcher.get_opcodes():
        pairs = enumerate(new[first:last], start)
        if action == "equal":
            spacing |= {at: line for at, line in pairs if line != old[at]}
        elif end - start == last - first:  # line for line, so that neighbours do not clash
            edits += [_Edit(at, at + 1, [line], is_ours) for at, line in pairs]
        else:
            edits.append(_Edit(start, end, new[first:last], is_ours))
    return edits, spacing


def _overlapping(edits: list[_Edit]) -> list[list[_Edit]]:
    groups: list[list[_Edit]] = []
    reach = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        if groups and (edit.start < reach or groups[-1][0].start == edit.end):
            groups[-1].append(edit)
        else:
            groups.append([edit])
        reach = max(reach, edit.end)
    return groups


def _applied(old: list[str], start: int, end: int, edits: list[_Edit]) -> str:
    lines = []
    for edit in edits:
        lines += old[start : edit.start] + edit.lines
        start = edit.end
    return "".join(lines + old[start:end])


def _settle(merged: Merged, theirs: str, ours: str, *, is_addition: bool) -> None:
    if theirs == ours or _holds(theirs, ours):
        merged.text += theirs
    elif _holds(ours, theirs):
        merged.text += ours
    elif is_addition and SequenceMatcher(None, theirs.split(), ours.split()).ratio() < _ALIKE:
        # A new heading goes last, or it would take the other side's lines into its section.
        merged.text += ours + theirs if theirs.lstrip().startswith("#") else theirs + ours
    elif not theirs:
        merged.left_out.append(ours.strip())
    else:
        merged.text += ours
        merged.clashes.append(Clash(theirs.strip(), ours.strip()))


def _holds(whole: str, part: str) -> bool:
    remaining = (line.strip() for line in _lines(whole))
    return bool(part) and all(line.strip() in remaining for line in _lines(part))
