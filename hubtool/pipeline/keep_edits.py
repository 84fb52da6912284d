"""Commits a release with what people wrote in its card: in its own folder, in `dist`, and at the destination."""

from dataclasses import replace

from hubtool.release.card.adopt import adopt_card
from hubtool.release.card.document import MAX_CARD_BYTES, parse_card
from hubtool.release.card.sent import Sent, remember
from hubtool.release.card_edits import NewCard, with_edits_of
from hubtool.release.destination import DIST, Destination, Landing
from hubtool.release.finished import Release, is_release_folder
from hubtool.release.holdings import of_folder
from hubtool.release.manifest import CARD_NAME, Manifest
from hubtool.release.verification import Verification
from hubtool.runtime.cache import scratch_folder
from hubtool.runtime.files import read_text
from hubtool.runtime.progress import log


def commit_with_edits(
    release: Release, destination: Destination, verification: Verification, name: str = ""
) -> Landing:
    """`name` is the release's, if it comes from a recipe and may have been converted before."""
    if CARD_NAME not in release.manifest.files:
        return destination.commit(release, verification)
    manifest, own = release.manifest, _card_in(release)
    destination.refuse_to_lose_work()  # a folder may have been edited during the build
    sent = _with_converted_edits(own, manifest, destination, name)
    landed = with_edits_of(destination.holdings, sent, force=destination.may_overwrite)
    for warning in landed.warnings:
        log.warning(warning)
    if landed.text != sent.text:
        log.info(f"Keeping what was written by hand in the card of {destination.name}")
    with scratch_folder() as scratch:
        if landed.text != read_text(release.path(CARD_NAME)):
            (scratch / CARD_NAME).write_bytes(landed.text.encode())
            release = replace(release, edited_card=scratch / CARD_NAME)
        landing = destination.commit(release, verification)
    is_there = (landing.is_new or not landing.changes) and not landing.pull_request
    if is_there and sent.edited_in:
        remember(sent.edited_in, destination.name, Sent(sent.built, sent.text))
    return landing


def would_change_card(manifest: Manifest, destination: Destination, name: str) -> bool:
    """Raises, as a commit would, if the card of `manifest` clashes with an edit."""
    card = NewCard(manifest.card or "", manifest.card, manifest.recipe)
    sent = _with_converted_edits(card, manifest, destination, name)
    landed = with_edits_of(destination.holdings, sent, force=destination.may_overwrite)
    return CARD_NAME not in destination.holdings.sizes or landed.text != destination.holdings.card_text()


def _card_in(release: Release) -> NewCard:
    manifest, text = release.manifest, read_text(release.path(CARD_NAME), MAX_CARD_BYTES)
    if release.files[CARD_NAME] == manifest.files[CARD_NAME]:
        return NewCard(text, manifest.card, manifest.recipe)
    card = parse_card(text, str(release.path(CARD_NAME)))
    if manifest.card and not card.sections:
        text = str(adopt_card(card, parse_card(manifest.card, "the manifest"), manifest, manifest.recipe).card)
    return NewCard(text, manifest.card, manifest.recipe, edited_in=release.folder)


def _with_converted_edits(card: NewCard, manifest: Manifest, destination: Destination, name: str) -> NewCard:
    """Several models can share a default name, so the folder must be of the same sources or for the same repo."""
    folder = DIST / name
    if not name or card.edited_in or folder not in destination.earlier_builds(name) or not is_release_folder(folder):
        return card
    converted = of_folder(folder)
    if not converted.manifest or not converted.card_was_edited():
        return card
    if converted.manifest.recipe.get("repo") != destination.name and not converted.manifest.has_weights_of(manifest):
        return replace(card, warnings=(f"{folder} is of other sources, so the edits to its card are left out.",))
    return replace(with_edits_of(converted, card, force=destination.may_overwrite), edited_in=folder)
