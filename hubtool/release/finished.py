"""A release on disk, with the hashes of all of its files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hubtool.release.holdings import of_folder, raise_faults
from hubtool.release.manifest import MANIFEST_NAME, FileRecord, Manifest
from hubtool.runtime.files import sha256_of
from hubtool.runtime.progress import step


@dataclass(frozen=True)
class Release:
    folder: Path
    manifest: Manifest

    @cached_property
    def files(self) -> dict[str, FileRecord]:
        """The manifest's files, and the manifest."""
        path = self.folder / MANIFEST_NAME
        return self.manifest.files | {MANIFEST_NAME: FileRecord(size=path.stat().st_size, sha256=sha256_of(path))}


def is_release_folder(path: Path) -> bool:
    return (path / MANIFEST_NAME).is_file()


def open_checked(folder: Path) -> Release:
    holdings = of_folder(folder)
    manifest = holdings.require_manifest()
    with step(f"Checking the hashes of {folder}"):
        faults = holdings.faults(manifest)
    raise_faults(str(folder), faults, "Build or pull the release again; a card's prose belongs in the recipe.")
    return Release(folder, manifest)
