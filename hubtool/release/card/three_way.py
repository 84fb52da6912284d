"""Merges two edited copies of one text, line by line."""

from dataclasses import dataclass
from difflib import SequenceMatcher

_ALIKE = 0.6


@dataclass(frozen=True)
class Clash:
    """One place that both sides changed, in different ways."""

    theirs: str
    ours: str


@dataclass(frozen=True)
class Merged:
    lines: list[str]
    """With our side of each clash."""
    clashes: list[Clash]
    left_out: list[str]
    """Our changes to lines that they had deleted."""


@dataclass(frozen=True)
class _Edit:
    start: int
    end: int
    lines: list[str]
    is_ours: bool


def merge_lines(ancestor: list[str], theirs: list[str], ours: list[str]) -> Merged:
    edits = [*_edits(ancestor, theirs, is_ours=False), *_edits(ancestor, ours, is_ours=True)]
    merged, done = Merged([], [], []), 0
    for group in _overlapping(edits):
        start, end = group[0].start, max(edit.end for edit in group)
        merged.lines.extend(ancestor[done:start])
        sides = [[edit for edit in group if edit.is_ours == is_ours] for is_ours in (False, True)]
        if all(sides):
            _settle(merged, *(_applied(ancestor, start, end, side) for side in sides), is_addition=start == end)
        else:
            merged.lines.extend(_applied(ancestor, start, end, group))
        done = end
    merged.lines.extend(ancestor[done:])
    return merged


def _edits(old: list[str], new: list[str], *, is_ours: bool) -> list[_Edit]:
    matcher = SequenceMatcher(None, [line.rstrip() for line in old], [line.rstrip() for line in new], autojunk=False)
    edits = []
    for action, start, end, first, last in matcher.get_opcodes():
        if end - start == last - first:  # line for line, so that neighbours do not clash
            pairs = enumerate(new[first:last], start)
            edits += [_Edit(at, at + 1, [line], is_ours) for at, line in pairs if action != "equal"]
        else:
            edits.append(_Edit(start, end, new[first:last], is_ours))
    return edits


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


def _applied(ancestor: list[str], start: int, end: int, edits: list[_Edit]) -> list[str]:
    lines = []
    for edit in edits:
        lines += ancestor[start : edit.start] + edit.lines
        start = edit.end
    return lines + ancestor[start:end]


def _settle(merged: Merged, theirs: list[str], ours: list[str], *, is_addition: bool) -> None:
    their_text, our_text = "\n".join(theirs).strip(), "\n".join(ours).strip()
    if their_text == our_text or _holds(theirs, ours):
        merged.lines.extend(theirs)
    elif _holds(ours, theirs):
        merged.lines.extend(ours)
    elif is_addition and SequenceMatcher(None, their_text.split(), our_text.split()).ratio() < _ALIKE:
        merged.lines.extend(theirs + ours)
    elif not their_text:
        merged.lines.extend(theirs)
        merged.left_out.append(our_text)
    else:
        merged.lines.extend(ours)
        merged.clashes.append(Clash(their_text, our_text))


def _holds(whole: list[str], part: list[str]) -> bool:
    wanted, remaining = [line.rstrip() for line in part if line.strip()], (line.rstrip() for line in whole)
    return bool(wanted) and all(line in remaining for line in wanted)
