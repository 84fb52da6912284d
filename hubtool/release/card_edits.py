"""Keeps the edits that people made to a card, when a release takes the place of another."""

import difflib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hubtool.release.card.adopt import adopt_card
from hubtool.release.card.document import Card, parse_card
from hubtool.release.card.merge import MergedCard, merge_cards
from hubtool.release.card.sent import Sent, last_sent
from hubtool.release.card.three_way import Clash
from hubtool.release.holdings import Holdings
from hubtool.runtime.errors import InputError

_LINES_SHOWN = 40


@dataclass(frozen=True)
class NewCard:
    """A card on its way to a destination."""

    text: str
    built: str | None
    """As hubtool rendered it, which a release of 0.1.0 does not say."""
    recipe: dict[str, Any]
    edited_in: Path | None = None
    """The folder whose edits it holds."""
    warnings: tuple[str, ...] = ()


def with_edits_of(place: Holdings, new: NewCard, *, force: bool) -> NewCard:
    """With `force`, the new card wins where both changed the same lines."""
    if not place.card_was_edited() or (found := place.card_text()) == new.text:
        return new
    if new.built is None:
        sent = last_sent(new.edited_in, place.label) if new.edited_in else None
        if force or (sent and sent.edited == found):
            return new
        raise InputError(
            f"The card of {place.label} was edited, and a release of hubtool 0.1.0 cannot take edits over. "
            "Publish its recipe or checkpoint, which keeps them, or replace that card with --force."
        )
    try:
        theirs = place.card()
    except InputError as error:
        if not force:
            raise InputError(f"{error} Or replace that card with --force.") from None
        return replace(new, warnings=(*new.warnings, f"The card of {place.label} cannot be read, and is replaced."))
    ours = _parsed(new.text)
    merged = _merged(place, theirs, ours, new)
    warnings = [*new.warnings, *merged.warnings]
    if merged.clashes and not force:
        raise InputError(
            f"The card of {place.label} was edited in lines that this release writes too:\n"
            f"{_difference(merged.clashes, place.label)}\n"
            "Make the two agree, or use --force, which takes this release's lines there and keeps the other edits."
        )
    if merged.clashes:
        warnings.append(f"Replacing edits to the card:\n{_difference(merged.clashes, place.label)}")
    as_spelt = {str(theirs): found, str(ours): new.text}
    return replace(new, text=as_spelt.get(str(merged.card), str(merged.card)), warnings=tuple(warnings))


def _merged(place: Holdings, theirs: Card, ours: Card, new: NewCard) -> MergedCard:
    old = place.manifest
    if not (old and old.card and theirs.sections):
        return adopt_card(theirs, ours, old, new.recipe)
    ancestor = _parsed(old.card)
    sent = last_sent(new.edited_in, place.label) if new.edited_in else None
    if sent and sent.built and _grew_from(sent, new):
        ancestor = merge_cards(_parsed(sent.built), _parsed(sent.edited), ancestor).card
    return merge_cards(ancestor, theirs, ours)


def _grew_from(sent: Sent, new: NewCard) -> bool:
    """A folder that was made afresh lacks the edits that were sent, though nobody deleted them."""
    then, now = _edited_words(sent.edited, sent.built), _edited_words(new.text, new.built)
    return 2 * (then & now).total() >= max(then.total(), now.total())


def _edited_words(edited: str, built: str | None) -> Counter[str]:
    after, before = Counter(edited.split()), Counter((built or "").split())
    return (after - before) + (before - after)


def _parsed(text: str) -> Card:
    return parse_card(text, "the release's card")


def _difference(clashes: list[Clash], label: str) -> str:
    lines = [f"--- {label}", "+++ this release"]
    for clash in clashes:
        changed = list(difflib.unified_diff(clash.theirs.split("\n"), clash.ours.split("\n"), n=1, lineterm=""))[2:]
        lines += ["@@" if line.startswith("@@") else line for line in changed]
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"... and {len(lines) - _LINES_SHOWN} more lines"]
    return "\n".join(lines)
