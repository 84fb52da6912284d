"""Opens a recipe's sources, hashes the files that are used, and checks them against their pins."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

from hubtool.checkpoints.accounting import is_ignored
from hubtool.checkpoints.archive import CorruptArchive, is_archive, is_archive_file, unpack
from hubtool.checkpoints.checkpoint import Checkpoint
from hubtool.checkpoints.recording import RECORDING_NAMES, Notes, notes_in
from hubtool.checkpoints.tree import LocalTree, Tree, fetch_one
from hubtool.checkpoints.weights import open_weights
from hubtool.common.errors import CheckFailed, InputError, SourceUnavailable, first_few
from hubtool.common.files import Stamp, stamps_of
from hubtool.common.hashing import Hashing
from hubtool.common.line_ends import refuse_changed_line_ends
from hubtool.common.privacy import is_linked_outside
from hubtool.common.progress import log
from hubtool.hub.names import file_name, hash_in_name, public_url
from hubtool.recipes.schema import MANIFEST_NAME, Source
from hubtool.streaming.downloads import Downloads
from hubtool.tensors.lazy import Tensors

if TYPE_CHECKING:
    from hubtool.hub.client import Hub
    from hubtool.hub.snapshot import Snapshot


@dataclass(frozen=True)
class FetchedSource:
    """The files of one source that a build uses, under the names that pins and manifests give them."""

    origin: Source
    paths: dict[str, Path]
    """The local path of each file that is not in `remote`."""
    _hashes: Callable[[], dict[str, str]]
    _stamps: dict[Path, Stamp]
    remote: dict[str, Tensors]
    """The tensors of each file that stays on the Hub."""
    left_out: list[str]
    """The source's other files."""
    manifest_path: Path | None = None
    """The source's own manifest, if it is a release of hubtool's."""
    base: "FetchedSource | None" = None
    """For a base that is an adapter: its own base."""

    def with_its_bases(self) -> "list[FetchedSource]":
        return [self, *(self.base.with_its_bases() if self.base else ())]

    @property
    def record(self) -> Source:
        """The source as a manifest or a lock records it. Waits for the hashes, computed in the background."""
        hashes = self._hashes()
        if changed := [str(p) for name, p in self.paths.items() if not self._stamps[p].still_holds(p, hashes[name])]:
            raise CheckFailed(
                f"{first_few(changed)} changed while it was being read. If training is still saving there, wait "
                "for it or use a copy, and run the command again."
            )
        return self.origin.model_copy(update={"files": hashes, "base": self.base and self.base.record})

    @property
    def is_recent(self) -> bool:
        """Whether a file is so new that only a hash taken before it is read can show a later change."""
        return any(self._stamps[path].is_recent for path in self.paths.values())

    def open_weights(self, names: Collection[str]) -> Checkpoint:
        """Opens the named files, which `take` must have been given as `weights`."""
        here = [self.paths[name] for name in names if name not in self.remote]
        checkpoint = open_weights(here, {name: self.remote[name] for name in names if name in self.remote})
        if self.origin.hub and checkpoint.format == "safetensors":
            # The library reads only whole files, and a release's record must not depend on whether it was streamed.
            return replace(checkpoint, second_readings=[])
        return checkpoint


@dataclass(frozen=True)
class Fetcher:
    """Opens sources for one command. The Hub client is loaded only if a source needs it."""

    scratch: Path
    downloads: Downloads
    offline: bool = False
    locked: bool = False
    release_endpoint: str | None = None
    from_manifest: bool = False
    """Whether the pins are a release's own record, and so name exactly the files to use."""
    release_ratio: int = 1
    """About how many bytes of disk the command goes on to need for each byte of a source's weights."""
    only_hashes: bool = False
    """Whether no weights will be read. Those on the Hub then stay there, and local ones' hashes are remembered."""

    @cached_property
    def hub(self) -> "Hub":
        from hubtool.hub.client import connect_for_sources

        return connect_for_sources(self.release_endpoint, offline=self.offline)

    def open(self, role: str, source: Source, local_copy: Path | None = None) -> "OpenedSource":
        if self.locked and not source.is_pinned:
            raise InputError(
                f"--locked: the {role} ({source.place or local_copy}) is not pinned. Run `hubtool lock` on its recipe; "
                "`hubtool init` writes one for a bare checkpoint."
            )
        if path := local_copy or source.path:
            tree = self.local_tree(path.expanduser(), role)
            stamps = stamps_of(tree.fetch(tree.names).values())
            return OpenedSource(self, role, source, tree, is_copy=True, stamps=stamps)
        if source.hub:
            return OpenedSource(self, role, source, self.snapshot(source), is_copy=False)
        if source.url:
            return OpenedSource(self, role, source, self._downloaded(source.url, source.sha256, role), is_copy=False)
        if self.from_manifest:
            raise SourceUnavailable(
                f"This release's {role} was a file or folder on its publisher's machine. If you have a copy, pass it "
                f"with --{role} PATH."
            )
        raise InputError(f"The recipe names no {role}. Add a [{role}] table, or pass --{role} PATH.")

    def snapshot(self, source: Source) -> "Snapshot":
        from hubtool.hub.client import RepoNotFound
        from hubtool.hub.snapshot import open_snapshot

        try:
            return open_snapshot(self.hub, str(source.hub), source.revision)
        except RepoNotFound as error:
            if not self.from_manifest:
                raise
            raise SourceUnavailable(
                f"This release was made from {source.hub}, which is private or gone. {error}"
            ) from None

    def local_tree(self, path: Path, role: str) -> LocalTree:
        if is_archive_file(path):
            return LocalTree(unpack(path, self.scratch / role), label=str(path))
        return LocalTree(path)

    def _downloaded(self, url: str, sha256: str | None, role: str) -> LocalTree:
        from hubtool.recipes.download import download

        expected = sha256 or hash_in_name(url)
        try:
            return self.local_tree(download(url, expected, offline=self.offline), role)
        except CorruptArchive:
            return self.local_tree(download(url, expected, offline=self.offline, again=True), f"{role}-again")


@dataclass(frozen=True)
class OpenedSource:
    """A source whose files can be listed, before it is known which of them are needed."""

    fetcher: Fetcher
    role: str
    source: Source
    tree: Tree
    is_copy: bool
    stamps: dict[Path, Stamp] = field(default_factory=dict)
    """The stamps of a local source's files, taken before any was read."""
    recording: str | None = None
    """The file of recorded outputs, if they are a part of the source. `take` then adds it, whatever the route."""

    def with_recording(self, ignore: Sequence[str]) -> "OpenedSource":
        if any(is_ignored(name, ignore) for name in RECORDING_NAMES):
            return self
        wanted = (name for name in RECORDING_NAMES if name in self.source.files or not self.fetcher.from_manifest)
        return replace(self, recording=next((name for name in wanted if name in self.tree.names), None))

    def links_outside(self, name: str) -> bool:
        """Whether a local file is a link out of its folder, and not the very file that the user named."""
        if not isinstance(self.tree, LocalTree) or name == self.tree.chosen:
            return False
        path = fetch_one(self.tree, name)
        return is_linked_outside(path, path.parents[name.count("/")])

    def notes(self) -> Notes | None:
        return notes_in(self.tree.fetch([self.recording])) if self.recording else None

    def take(self, names: Mapping[str, str], weights: Collection[str] = ()) -> FetchedSource:
        """Fetches files and checks them against their pins. `names` maps each name to record to its name in the tree.

        `weights` will be read only through `FetchedSource.open_weights`, so they may stay on the Hub.
        """
        source, revision = self.source, self.source.revision
        if self.recording:
            names = {**names, self.recording: self.recording}
        is_release = self.role == "source" and MANIFEST_NAME in self.tree.names
        if is_release and (MANIFEST_NAME in source.files or not source.files):  # pins before 0.4.0 lack it
            names = {**names, MANIFEST_NAME: MANIFEST_NAME}
        if links := list(filter(self.links_outside, names.values())):
            raise InputError(
                f"{first_few(links)} in {self.tree.label} is a link out of the folder, which could publish any file on "
                "this machine. Put the file itself there, or pass a copy of the folder made with `cp -rL`."
            )
        snapshot = cast("Snapshot", self.tree) if source.hub and not self.is_copy else None
        remote: dict[str, Tensors] = {}
        weight_files = [names[label] for label in weights]
        if snapshot and self.fetcher.only_hashes:
            remote = {name: {} for name in weight_files}
        elif snapshot:
            remote = self.fetcher.downloads.choose_remote_shards(
                snapshot, names.values(), weight_files, self.fetcher.release_ratio
            )
        fetched = self.tree.fetch(name for name in names.values() if name not in remote)
        paths = {label: fetched[name] for label, name in sorted(names.items()) if name in fetched}
        stamps = stamps_of(paths.values()) | self.stamps
        if snapshot:
            revision = snapshot.commit
            hashes = {label: snapshot.sha256(name) for label, name in sorted(names.items())}.copy
        else:
            # One base serves many builds. Trained weights, and files that a pin vouches for, are hashed every time.
            may_remember = self.fetcher.only_hashes or (self.role == "base" and not source.files)
            hashes = Hashing(paths, f"the {self.role}", may_remember=may_remember).result
        if source.files:
            self._match_pins(hashes(), paths)
        elif self.is_copy and source.hub:
            revision = self._match_hub(paths, hashes())
        elif self.is_copy and source.url:
            self._match_url(source.url, hashes)
        url = public_url(source.url) if source.url else None
        by_label = {label: remote[name] for label, name in names.items() if name in remote}
        left_out = sorted(set(self.tree.names) - set(names.values()))
        origin = Source(url=url, hub=source.hub, revision=revision)
        manifest_path = fetch_one(self.tree, MANIFEST_NAME) if is_release else None
        return FetchedSource(origin, paths, hashes, stamps, by_label, left_out, manifest_path)

    def _match_pins(self, hashes: dict[str, str], paths: dict[str, Path]) -> None:
        faults = pin_faults(self.source.files, hashes)
        if faults:
            refuse_changed_line_ends(self.source.files, hashes, paths)
        if faults and self.fetcher.from_manifest:
            raise CheckFailed(
                f"{self.tree.label} is not the {self.role} that the release was built from, by its sha256: "
                f"{first_few(faults)}. Pass the very same files."
            )
        if faults:
            raise CheckFailed(
                f"The {self.role} {self.tree.label} differs from its pin: {first_few(faults)}. "
                "Use the pinned files or, if a recipe's source changed on purpose, run `hubtool lock`."
            )

    def _match_hub(self, paths: dict[str, Path], hashes: dict[str, str]) -> str:
        """Returns the Hub commit that the release will name. Raises unless the local files are copies from it."""
        snapshot = self.fetcher.snapshot(self.source)
        remote = snapshot.files.values()
        if differing := [n for n, path in paths.items() if not any(file.matches(path, hashes[n]) for file in remote)]:
            raise CheckFailed(
                f"{self.tree.label} is not a copy of {snapshot.repo}: {first_few(differing)} differ. "
                "To publish other weights, pass them as the checkpoint, in place of the recipe's name."
            )
        return snapshot.commit

    def _match_url(self, url: str, hashes: Callable[[], dict[str, str]]) -> None:
        expected = "" if is_archive(file_name(url)) else self.source.sha256 or hash_in_name(url)
        if expected and not any(sha256.startswith(expected) for sha256 in hashes().values()):
            raise CheckFailed(
                f"{self.tree.label} is not {file_name(url)}: its sha256 should start with {expected}. "
                "To publish other weights, pass them as the checkpoint, in place of the recipe's name."
            )
        if not expected and self.fetcher.locked:
            raise InputError(
                "--locked: the recipe pins only the archive's hash, which cannot check a local copy. Run `hubtool "
                "lock` first."
            )
        if not expected:
            log.info(f"The recipe does not pin its files, so {self.tree.label} is assumed to be {file_name(url)}")


def pin_faults(pins: Mapping[str, str], hashes: Mapping[str, str]) -> list[str]:
    faults = [f"{name} is missing" for name in pins if name not in hashes]
    faults += [f"{name} is not pinned" for name in hashes if name not in pins]
    return faults + [f"{name} has changed" for name in hashes if pins.get(name, hashes[name]) != hashes[name]]
