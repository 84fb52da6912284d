"""The files that a folder or a repo holds now, their faults, and what putting a release there would change."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from hubtool.cards.document import read_card_loosely
from hubtool.cards.edits import EditedCard
from hubtool.checkpoints.weights import is_loaded_as_weights
from hubtool.common.errors import CheckFailed, InputError, first_few
from hubtool.common.files import CHUNK_BYTES
from hubtool.common.hashing import Hashing
from hubtool.common.line_ends import (
    GIT_ATTRIBUTES,
    HAS_OTHER_LINE_ENDS,
    KEEP_LINE_ENDS,
    differs_by_line_ends,
    with_rules,
)
from hubtool.common.privacy import is_linked_outside, refuse_access_tokens
from hubtool.common.progress import log
from hubtool.release.file_kinds import holds_weights, is_loaded, is_loaded_as_settings, reason_for
from hubtool.release.formats import DEFAULT_FORMAT
from hubtool.release.manifest import (
    CARD_NAME,
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    FileRecord,
    LaterFormat,
    Manifest,
    read_manifest,
)

if TYPE_CHECKING:
    from hubtool.hub.snapshot import Snapshot

Files = Mapping[str, FileRecord]

GENERATED_FILES = (GIT_ATTRIBUTES, ".DS_Store", "Thumbs.db")


@dataclass(frozen=True)
class Change:
    action: Literal["add", "change", "delete"]
    path: str
    size: int
    reason: str = ""
    """Why the file is in the release, or why it goes."""


def with_reasons(changes: list[Change], included: Collection[str], format: str) -> list[Change]:
    gone = "the new release does not have it"
    return [replace(c, reason=gone if c.action == "delete" else reason_for(c.path, included, format)) for c in changes]


@dataclass(frozen=True)
class FileListing:
    label: str
    sizes: dict[str, int]
    sha256: Callable[[str], str]
    path: Callable[[str], Path]
    hash_together: Callable[[Collection[str]], object] = lambda names: None
    """Makes `sha256` ready for these files, in less time than one by one."""

    def require_manifest(self) -> Manifest:
        if MANIFEST_NAME not in self.sizes:
            raise InputError(
                f"{self.label} has no manifest ({MANIFEST_NAME}), so hubtool did not make it and cannot check it. `hf "
                "download` fetches any repo, and `hubtool verify --source` checks any folder against its checkpoint."
            )
        if self.sizes[MANIFEST_NAME] > MAX_MANIFEST_BYTES:
            raise InputError(f"{MANIFEST_NAME} of {self.label} is over the limit of 20 MB. It is not hubtool's.")
        return read_manifest(self.path(MANIFEST_NAME))

    @cached_property
    def manifest(self) -> Manifest | None:
        try:
            return self.require_manifest()
        except LaterFormat:
            raise
        except InputError:
            return None

    def record(self, name: str) -> FileRecord:
        return FileRecord(size=self.sizes[name], sha256=self.sha256(name))

    def has(self, name: str, record: FileRecord) -> bool:
        return self.sizes.get(name) == record.size and self.sha256(name) == record.sha256

    def faults(self, manifest: Manifest) -> dict[str, str]:
        """Returns how each file differs from the manifest, by name. In the card, only hubtool's part is compared."""
        self.hash_together([name for name, record in manifest.files.items() if self.sizes.get(name) == record.size])
        faults = {
            name: self._how_it_differs(name, record) if name in self.sizes else "is missing"
            for name, record in manifest.files.items()
            if not self.has(name, record)
        }
        if CARD_NAME in faults and CARD_NAME in self.sizes:
            del faults[CARD_NAME]
            if (card := self.edited_card()) and (fault := card.fault(manifest)):
                faults[CARD_NAME] = fault
        strays = self.strays(manifest.files, manifest.release_format)
        return faults | dict.fromkeys(strays, "is not in the manifest, and loaders read it")

    def _how_it_differs(self, name: str, record: FileRecord) -> str:
        may_be_text = not holds_weights(name) and self.sizes[name] != record.size
        if may_be_text and differs_by_line_ends(self.path(name), record.sha256):
            return HAS_OTHER_LINE_ENDS
        return "does not match the manifest"

    def faults_in_copy(self, manifest: Manifest) -> dict[str, str]:
        """Returns the faults that matter when the manifest's files are copied elsewhere, ignoring card edits."""
        strays = self.strays(manifest.files, manifest.release_format)
        harmless = [name for name in strays if not is_loaded_as_weights(name)]
        if CARD_NAME in self.sizes:
            harmless.append(CARD_NAME)
        return {name: how for name, how in self.faults(manifest).items() if name not in harmless}

    def is_whole(self, manifest: Manifest) -> bool:
        """Returns whether every file of the release is intact, ignoring added files and allowed card edits."""
        return not self.faults(manifest).keys() & manifest.files.keys()

    def strays(self, files: Files, format: str = DEFAULT_FORMAT) -> list[str]:
        """Returns the files that loaders read and that are not among `files`."""
        return [name for name in self.sizes if name not in files and is_loaded(name, format)]

    def in_the_way(self, files: Files) -> list[str]:
        """Returns the strays that transformers would load in place of a release. Only these are ever deleted."""
        return [name for name in self.strays(files) if is_loaded_as_weights(name) or is_loaded_as_settings(name)]

    def git_attributes(self) -> bytes | None:
        """Returns a .gitattributes that keeps git from changing a release's line ends, or None if it has one."""
        return with_rules(self.path(GIT_ATTRIBUTES) if GIT_ATTRIBUTES in self.sizes else None, ["* -text"])

    def card_text(self) -> str | None:
        return read_card_loosely(self.path(CARD_NAME)) if CARD_NAME in self.sizes else None

    def edited_card(self) -> EditedCard | None:
        """Returns the card, or None if there is none or it is as hubtool built it."""
        built = self.manifest.files.get(CARD_NAME) if self.manifest else None
        if CARD_NAME not in self.sizes or (built and self.has(CARD_NAME, built)):
            return None
        return EditedCard(self.label, self.path(CARD_NAME), self.manifest)

    def refuse_to_lose_work(self, incoming: Files, flags: str) -> None:
        """Raises if writing `incoming` would replace something that hubtool did not write. Cards are merged instead."""
        if self.manifest is None:
            theirs = [name for name in self.sizes if name not in (*GENERATED_FILES, CARD_NAME)]
            if any(name not in incoming or not self.has(name, incoming[name]) for name in theirs):
                removed = first_few(
                    self.in_the_way(incoming) if incoming else filter(is_loaded_as_weights, self.sizes), 8
                )
                raise InputError(
                    f"{self.label} holds files that are not a hubtool release ({first_few(theirs)}). "
                    f"Choose another place, or use {flags}." + (f" That would remove {removed}." if removed else "")
                )
            return
        ours = self.manifest.files
        edited = [
            name
            for name in self.sizes
            if name not in (MANIFEST_NAME, CARD_NAME) and (name in ours or name in incoming)
            if not any(name in files and self.has(name, files[name]) for files in (ours, incoming))
        ]
        if converted := [n for n in edited if n in ours and self._how_it_differs(n, ours[n]) == HAS_OTHER_LINE_ENDS]:
            raise InputError(
                f"{first_few(converted)} in {self.label} {HAS_OTHER_LINE_ENDS}. Use {flags}. {KEEP_LINE_ENDS}"
            )
        if edited:
            raise InputError(
                f"{first_few(edited)} in {self.label} was edited or added since hubtool wrote the release. "
                f"Save the edit, then use {flags}."
            )

    def changes_by_name(self, sizes: Mapping[str, int]) -> list[Change]:
        """Returns the changes for files whose hashes are not known, taking each to differ from what is here."""
        written = [Change("change" if name in self.sizes else "add", name, sizes[name]) for name in sorted(sizes)]
        outgoing = self.manifest.files.keys() - {CARD_NAME} if self.manifest else self.in_the_way({})
        gone = sorted(name for name in outgoing if name in self.sizes and name not in sizes)
        return written + [Change("delete", name, self.sizes[name]) for name in gone]

    def changes(self, incoming: Files, *, may_leave_stale: bool) -> list[Change]:
        """Returns the changes that `incoming` makes. Added files stay, but with no manifest, those in the way go."""
        changes = [
            Change("change" if name in self.sizes else "add", name, record.size)
            for name, record in sorted(incoming.items())
            if not self.has(name, record)
        ]
        outgoing = self.manifest.files if self.manifest else self.in_the_way(incoming)
        gone = sorted(name for name in outgoing if name in self.sizes and name not in incoming)
        if gone and not self.manifest:
            log.warning(f"The release replaces {first_few(gone, 8)} in {self.label}.")
        changes += [Change("delete", name, self.sizes[name]) for name in gone]
        added = [name for name in self.sizes if name not in incoming and name not in gone]
        if kept := [name for name in added if is_loaded_as_settings(name)]:
            log.warning(f"{self.label} also holds {first_few(kept)}, which loaders may read in place of the release.")
        changes_weights = any(holds_weights(change.path) for change in changes)
        stale = [name for name in added if is_loaded(name) and name not in kept]
        if changes_weights and stale:
            problem = (
                f"Someone added {first_few(stale)} to {self.label}. The weights are changing, so it would be stale"
            )
            if not may_leave_stale:
                raise InputError(f"{problem}. Delete it there, or use --force to keep it, and then regenerate it.")
            log.warning(f"{problem}. Make it again, or delete it.")
        return changes


def raise_faults(label: str, faults: dict[str, str], remedy: str) -> None:
    if faults:
        remedy = f"{remedy} {KEEP_LINE_ENDS}" if HAS_OTHER_LINE_ENDS in faults.values() else remedy
        raise CheckFailed(f"In {label}, {first_few(f'{name} {how}' for name, how in faults.items())}. {remedy}")


def list_folder(folder: Path) -> FileListing:
    paths = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    paths = {name: path for name, path in paths.items() if not name.startswith(".git/")}

    def path(name: str) -> Path:
        if is_linked_outside(paths[name], folder):  # or an untrusted release could publish a private file
            raise InputError(f"{paths[name]} is a link to a file outside the release. Put the file itself there.")
        return paths[name]

    sizes = {name: file.stat().st_size for name, file in paths.items()}
    hashes: dict[str, str] = {}

    def hash_together(names: Collection[str]) -> dict[str, str]:
        hashes.update(Hashing({name: path(name) for name in names if name not in hashes}, str(folder)).result())
        return hashes

    return FileListing(str(folder), sizes, lambda name: hash_together([name])[name], path, hash_together)


def list_snapshot(snapshot: "Snapshot") -> FileListing:
    sizes = {name: file.size for name, file in snapshot.files.items()}
    return FileListing(snapshot.repo, sizes, snapshot.sha256, lambda name: snapshot.fetch([name])[name])


@dataclass(frozen=True)
class Release:
    folder: Path
    manifest: Manifest
    edited_card: Path | None = None
    """The card to send in place of the folder's."""

    def path(self, name: str) -> Path:
        return self.edited_card if name == CARD_NAME and self.edited_card else self.folder / name

    def refuse_access_tokens(self) -> None:
        for name in self.files:
            if not holds_weights(name) or name in self.manifest.included:
                with self.path(name).open("rb") as file:
                    refuse_access_tokens(name, iter(partial(file.read, CHUNK_BYTES), b""))

    @cached_property
    def files(self) -> dict[str, FileRecord]:
        """The manifest's files, with the card as it is now, and the manifest itself."""
        names = (CARD_NAME, MANIFEST_NAME) if CARD_NAME in self.manifest.files else (MANIFEST_NAME,)
        return self.manifest.files | {name: FileRecord.of(self.path(name)) for name in names}


def is_release_folder(path: Path) -> bool:
    return (path / MANIFEST_NAME).is_file()


def checked_manifest(listing: FileListing, remedy: str) -> Manifest:
    """Returns the manifest of a release that is about to be copied. Raises unless its files match it."""
    manifest = listing.require_manifest()
    raise_faults(listing.label, listing.faults_in_copy(manifest), remedy)
    card = listing.edited_card()
    if card and not card.has_lost_section(manifest) and (fault := card.fault(manifest)):  # a lost one is put back
        raise_faults(listing.label, {CARD_NAME: fault}, "Undo that edit, or convert again with --force.")
    own = (*manifest.files, MANIFEST_NAME, *GENERATED_FILES)
    if added := [name for name in listing.sizes if name not in own and not name.startswith(".")]:
        log.warning(
            f"{first_few(added)} in {listing.label} is not part of the release, and is not published. To publish a "
            "file, name it in the recipe's `include` and convert again."
        )
    return manifest
