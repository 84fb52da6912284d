"""Keeps the edits that people made to a card, when a release takes the place of another."""

import difflib
import json
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hubtool.cards.adopt import adopt_card
from hubtool.cards.document import MAX_CARD_BYTES, SECTION, Card, fault_in, parse_card, read_card_loosely
from hubtool.cards.merge import Conflict, MergedCard, merge_cards
from hubtool.common.cache import cache_folder, cache_key
from hubtool.common.errors import InputError
from hubtool.common.files import json_bytes, read_text
from hubtool.common.staging import replace_file
from hubtool.recipes.lockfile import Pins
from hubtool.release.manifest import CARD_NAME, MANIFEST_NAME, FileRecord, Manifest

_LINES_SHOWN = 40


@dataclass(frozen=True)
class EditedCard:
    """A card in a folder or a repo that is not as hubtool built it."""

    label: str
    """The name of the folder or the repo."""
    path: Path
    manifest: Manifest | None
    """The manifest of the release in that folder or repo."""

    def parse(self) -> Card:
        return parse_card(read_text(self.path, MAX_CARD_BYTES), f"the {CARD_NAME} of {self.label}")

    def fault(self, manifest: Manifest) -> str | None:
        """Returns how hubtool's part of the card differs from what was built."""
        try:
            card = self.parse()
        except InputError:
            return "is not UTF-8 text under valid YAML"
        if manifest.card is not None:
            return fault_in(card, parse_card(manifest.card, MANIFEST_NAME))
        # 0.1.0 marked no section, and kept no copy of its card.
        return None if f"Level `{manifest.verification.level}`" in card.text else "no longer says what was checked"

    def has_lost_section(self, manifest: Manifest) -> bool:
        return manifest.card is not None and not SECTION.search(read_card_loosely(self.path))


@dataclass(frozen=True)
class NewCard:
    """A card that is to be committed to a destination."""

    text: str
    built: str | None
    """The card as hubtool rendered it. None for a release of 0.1.0, which kept no copy."""
    recipe: dict[str, Any]
    sources: Pins
    edited_in: Path | None = None
    """The folder in which the card was edited."""
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class SentCard:
    """The edited card that was last copied from a folder to a destination, or pulled into that folder.

    Without this record, a second edit to a line would look like a conflict with the first, which is by then on the Hub.
    If the cache is lost, that conflict is reported, and nothing is overwritten.
    """

    built: str | None
    edited: str


def card_of_release(manifest: Manifest, path: Path) -> NewCard:
    """Returns the card at `path` with its edits, and with hubtool's section put back if it was lost."""
    card = NewCard(read_text(path, MAX_CARD_BYTES), manifest.card, manifest.recipe, manifest.sources)
    if FileRecord.of(path) == manifest.files[CARD_NAME]:
        return card
    edited = parse_card(card.text, str(path))
    if manifest.card and not edited.sections:
        adopted = adopt_card(edited, parse_card(manifest.card, "the manifest"), manifest, manifest.recipe)
        card = replace(card, text=str(adopted.card))
    return replace(card, edited_in=path.parent)


def with_converted_edits(converted: EditedCard | None, card: NewCard, repo: str | None, *, force: bool) -> NewCard:
    """Adds the edits made in the folder that `convert` wrote under the same name."""
    if card.edited_in or not converted or not converted.manifest:
        return card
    # Several models can share a default name, so the folder must be of the same sources or for the same repo.
    if converted.manifest.recipe.get("repo") != repo and not converted.manifest.has_weights_of(card.sources):
        return replace(
            card, warnings=(f"{converted.label} was built from other sources, so the edits to its card are left out.",)
        )
    return replace(with_edits_of(converted, card, force=force), edited_in=converted.path.parent)


def with_edits_of(place: EditedCard | None, new: NewCard, *, force: bool) -> NewCard:
    """Merges the edits in `place` into the new card. With `force`, the new card wins each conflict."""
    if not place or (found := read_card_loosely(place.path)) == new.text:
        return new
    if new.built is None:
        sent = last_sent(new.edited_in, place.label) if new.edited_in else None
        if force or (sent and sent.edited == found):
            return new
        raise InputError(
            f"The card of {place.label} was edited, and a release of hubtool 0.1.0 cannot merge those edits. Publish "
            "from the recipe or checkpoint to keep them, or replace that card with --force."
        )
    try:
        theirs = place.parse()
    except InputError as error:
        if not force:
            raise InputError(f"{error} Or replace that card with --force.") from None
        return replace(new, warnings=(*new.warnings, f"The card of {place.label} cannot be read, and is replaced."))
    ours = _parsed(new.text)
    merged = _merged(place, theirs, ours, new)
    warnings = [*new.warnings, *merged.warnings]
    if merged.conflicts and not force:
        raise InputError(
            f"The card of {place.label} was edited by hand, and this release changes the same lines:\n"
            f"{_format_conflicts(merged.conflicts, place.label)}\nEdit one side so that they agree. Or use --force, "
            "which overwrites these lines and keeps the other edits."
        )
    if merged.conflicts:
        warnings.append(f"Replacing edits to the card:\n{_format_conflicts(merged.conflicts, place.label)}")
    original_texts = {str(theirs): found, str(ours): new.text}
    return replace(new, text=original_texts.get(str(merged.card), str(merged.card)), warnings=tuple(warnings))


def _merged(place: EditedCard, theirs: Card, ours: Card, new: NewCard) -> MergedCard:
    old = place.manifest
    if not (old and old.card and theirs.sections):
        return adopt_card(theirs, ours, old, new.recipe)
    ancestor = _parsed(old.card)
    sent = last_sent(new.edited_in, place.label) if new.edited_in else None
    if sent and sent.built and _continues_edits(sent, new):
        ancestor = merge_cards(_parsed(sent.built), _parsed(sent.edited), ancestor).card
    return merge_cards(ancestor, theirs, ours)


def _continues_edits(sent: SentCard, new: NewCard) -> bool:
    """Returns whether the new card continues the edits that were sent. A fresh folder never had them."""
    then, now = _edited_words(sent.edited, sent.built), _edited_words(new.text, new.built)
    return 2 * (then & now).total() >= max(then.total(), now.total())


def _edited_words(edited: str, built: str | None) -> Counter[str]:
    after, before = Counter(edited.split()), Counter((built or "").split())
    return (after - before) + (before - after)


def _parsed(text: str) -> Card:
    return parse_card(text, "the release's card")


def _format_conflicts(conflicts: list[Conflict], label: str) -> str:
    lines = [f"--- {label}", "+++ this release"]
    for conflict in conflicts:
        diff = list(difflib.unified_diff(conflict.theirs.split("\n"), conflict.ours.split("\n"), n=1, lineterm=""))
        lines += ["@@" if line.startswith("@@") else line for line in diff[2:]]
    if len(lines) > _LINES_SHOWN:
        lines[_LINES_SHOWN:] = [f"... and {len(lines) - _LINES_SHOWN} more lines"]
    return "\n".join(lines)


def _record_path(folder: Path, destination: str) -> Path:
    return cache_folder("cards") / f"{cache_key(f'{folder.resolve()} {destination}')}.json"


def remember_sent(folder: Path, destination: str, sent: SentCard) -> None:
    replace_file(_record_path(folder, destination), json_bytes(asdict(sent)))


def last_sent(folder: Path, destination: str) -> SentCard | None:
    path = _record_path(folder, destination)
    return SentCard(**json.loads(path.read_bytes())) if path.exists() else None
