"""A release on disk, with the hashes of all of its files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hubtool.release.card.document import LOST_SECTION
from hubtool.release.holdings import NOBODYS_WORK, of_folder, raise_faults
from hubtool.release.manifest import CARD_NAME, MANIFEST_NAME, FileRecord, Manifest
from hubtool.runtime.errors import first_few
from hubtool.runtime.progress import log, step


@dataclass(frozen=True)
class Release:
    folder: Path
    manifest: Manifest
    edited_card: Path | None = None
    """The card to send in place of the folder's."""

    def path(self, name: str) -> Path:
        return self.edited_card if name == CARD_NAME and self.edited_card else self.folder / name

    @cached_property
    def files(self) -> dict[str, FileRecord]:
        """The manifest's files, with the card as it is now, and the manifest."""
        names = (CARD_NAME, MANIFEST_NAME) if CARD_NAME in self.manifest.files else (MANIFEST_NAME,)
        return self.manifest.files | {name: FileRecord.of(self.path(name)) for name in names}


def is_release_folder(path: Path) -> bool:
    return (path / MANIFEST_NAME).is_file()


def open_checked(folder: Path) -> Release:
    holdings = of_folder(folder)
    manifest = holdings.require_manifest()
    with step(f"Checking the hashes of {folder}"):
        faults = holdings.faults_in_copy(manifest)
    raise_faults(str(folder), faults, "Build or pull the release again.")
    if (fault := holdings.card_fault(manifest)) and fault != LOST_SECTION:  # a lost one is put back
        raise_faults(str(folder), {CARD_NAME: fault}, "Undo that edit, or convert again with --force.")
    own = (*manifest.files, MANIFEST_NAME, *NOBODYS_WORK)
    if added := [name for name in holdings.sizes if name not in own and not name.startswith(".")]:
        log.warning(
            f"{first_few(added)} in {folder} is no part of the release, and is not published. "
            "To publish a file, name it in the recipe's `include` and convert again."
        )
    return Release(folder, manifest)
