"""`pull`: downloads one commit of a release, and checks every file against its manifest."""

from dataclasses import dataclass
from pathlib import Path

from hubtool.cards.document import read_card_loosely
from hubtool.cards.edits import SentCard, last_sent, remember_sent
from hubtool.common.errors import InputError, first_few
from hubtool.common.progress import log
from hubtool.destinations.folder import FolderDestination, folder_destination
from hubtool.destinations.listing import FileListing, raise_faults
from hubtool.formats.base import commands_for
from hubtool.pipeline.releases import find_release
from hubtool.release.checks import Verification
from hubtool.release.manifest import CARD_NAME, MANIFEST_NAME


@dataclass(frozen=True)
class Pulled:
    path: Path
    commit: str | None
    files: dict[str, str]
    """Each file's sha256."""
    size: int
    card_edited: bool
    verification: Verification
    load: str
    commands: list[str]


def pull(
    release: str | Path,
    out: str | Path | None = None,
    *,
    force: bool = False,
    offline: bool = False,
    endpoint: str | None = None,
) -> Pulled:
    """Copies `NS/NAME[@REVISION]`, or a release folder, to `out`, by default `./NAME`."""
    found = find_release(release, endpoint, offline=offline)
    listing, manifest = found.listing, found.listing.require_manifest()
    faults = listing.faults_in_copy(manifest)
    raise_faults(listing.label, faults, "Nothing was written. Ask its publisher, or pull an earlier NAME@COMMIT.")
    if card := listing.edited_card():
        edited = f"The card of {listing.label} was edited after the release was built"
        if fault := card.fault(manifest):
            log.warning(f"{edited}: it {fault}.")
        else:
            log.info(edited)
    if strays := listing.strays(manifest.files, manifest.release_format):
        log.warning(f"Leaving out {first_few(strays)}, which is not part of the release, though loaders would read it.")
    files = {name: listing.record(name) for name in sorted([*manifest.files, MANIFEST_NAME])}
    target = Path(out).expanduser() if out else Path(found.name)
    with folder_destination(target, force=force) as destination:
        if not force:
            _refuse_to_lose_edits(destination, listing)
        destination.receive(files, listing.path)
    if card:
        remember_sent(target, listing.label, SentCard(manifest.card, read_card_loosely(card.path)))
    return Pulled(
        path=destination.stage.target,
        commit=found.commit,
        files={name: record.sha256 for name, record in files.items()},
        size=sum(record.size for record in files.values()),
        card_edited=card is not None,
        verification=manifest.verification,
        load=manifest.loader.line(target.as_posix()),
        commands=commands_for(manifest, None, target),
    )


def _refuse_to_lose_edits(destination: FolderDestination, source: FileListing) -> None:
    """Raises if the pull would overwrite edits to the local card. A pull is an exact copy, and does not merge."""
    here = destination.listing
    if not here.edited_card() or CARD_NAME not in source.sizes or here.has(CARD_NAME, source.record(CARD_NAME)):
        return
    sent = last_sent(destination.stage.target, source.label)
    if not sent or sent.edited != here.card_text():
        raise InputError(f"{CARD_NAME} in {here.label} was edited there. Publish or save the edit, or use --force.")
