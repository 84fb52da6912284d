"""Finds the lines that two versions of a text share."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from difflib import SequenceMatcher

# difflib's time grows with the number of lines times the number of edits, so longer texts are cut into pieces first.
_MOST_LINES_AT_ONCE = 500


def matching_lines(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """Returns, for each line of `old` that `new` has kept, its place in `new`."""
    anchors = _unique_lines_in_order(old, new) if len(old) > _MOST_LINES_AT_ONCE else []
    matches = dict(anchors)
    old_start = new_start = 0
    for old_end, new_end in [*anchors, (len(old), len(new))]:
        if old_start < old_end and new_start < new_end:
            matcher = SequenceMatcher(None, old[old_start:old_end], new[new_start:new_end])
            for in_old, in_new, size in matcher.get_matching_blocks():
                matches |= {old_start + in_old + line: new_start + in_new + line for line in range(size)}
        old_start, new_start = old_end + 1, new_end + 1
    return matches


def _unique_lines_in_order(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """Returns the most lines that occur once in each text and in the same order, as a patience diff does."""
    old_counts, new_counts = Counter(old), Counter(new)
    place_in_new = {line: place for place, line in enumerate(new) if new_counts[line] == old_counts[line] == 1}
    last_of_length: list[tuple[int, int]] = []
    before: dict[tuple[int, int], tuple[int, int] | None] = {}
    for pair in ((place, place_in_new[line]) for place, line in enumerate(old) if line in place_in_new):
        length = bisect_left(last_of_length, pair[1], key=lambda last: last[1])
        before[pair] = last_of_length[length - 1] if length else None
        last_of_length[length : length + 1] = [pair]
    longest, last = [], last_of_length[-1] if last_of_length else None
    while last:
        longest.append(last)
        last = before[last]
    return longest[::-1]
