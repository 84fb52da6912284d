"""A folder as the destination of a release."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.files import CHUNK_BYTES
from hubtool.common.line_ends import GIT_ATTRIBUTES
from hubtool.common.progress import step
from hubtool.common.resources import require_disk
from hubtool.common.staging import Stage, staged
from hubtool.destinations.base import CommitResult, Destination
from hubtool.destinations.listing import Change, Files, Release, list_folder
from hubtool.release.checks import Verification
from hubtool.release.manifest import LoaderRecord
from hubtool.streaming.disk_plan import DiskPlan


@contextmanager
def folder_destination(folder: Path, *, force: bool, dry_run: bool = False) -> Iterator["FolderDestination"]:
    with staged(folder) as stage:
        yield FolderDestination(stage, folder, force=force, dry_run=dry_run)


class FolderDestination(Destination):
    """Writes the release beside the target folder, and then swaps it in."""

    def __init__(self, stage: Stage, as_typed: Path, *, force: bool, dry_run: bool) -> None:
        self.stage, self._as_typed, self.may_overwrite, self.dry_run = stage, as_typed, force, dry_run
        self.is_forced = force
        self.name, self.url = str(stage.target), stage.target.as_uri()
        self.listing = list_folder(stage.target)
        self._times_when_listed = self._modification_times()
        if self.listing.manifest is None and "adapter_config.json" in self.listing.sizes:
            # Loaders would apply it again on top of the release, and a folder has no history to get it back from.
            raise InputError(
                f"{stage.target} holds an adapter, which the release would replace. Choose another folder."
            )

    def refuse_to_overwrite_sources(self, sources: list[Path]) -> None:
        refuse_to_overwrite(sources, self.stage.target)

    def refuse_to_lose_work(self) -> None:
        self._changes({})

    @contextmanager
    def begin(self, disk: DiskPlan) -> Iterator[Path]:
        require_disk(self.stage.folder, disk.folder_size, "The release")
        yield self.stage.folder

    def load_line(self, loader: LoaderRecord, result: CommitResult) -> str:
        return loader.line(self._as_typed.as_posix())

    def _commit(self, release: Release, verification: Verification) -> CommitResult:
        return self.receive(release.files, release.path)

    def receive(self, files: Files, path_of: Callable[[str], Path]) -> CommitResult:
        """Commits `files`, reading each from the path that `path_of` gives."""
        changes = self._changes(files)
        if changes and not self.dry_run:
            self._copy_in(files, path_of, changes)
            if attributes := self.listing.git_attributes():
                (self.stage.folder / GIT_ATTRIBUTES).write_bytes(attributes)
            self.stage.commit(drop={change.path for change in changes if change.action == "delete"})
        return CommitResult(changes, is_new=bool(changes) and not self.dry_run)

    def _modification_times(self) -> dict[Path, int]:
        return {path: path.lstat().st_mtime_ns for path in self.stage.target.rglob("*")}

    def _changes(self, incoming: Files) -> list[Change]:
        """Returns the changes that `incoming` makes. Raises if work would be lost, even with `incoming` empty."""
        if (now := self._modification_times()) != self._times_when_listed:  # someone wrote here during the build
            self.listing, self._times_when_listed = list_folder(self.stage.target), now
        if not self.may_overwrite:
            self.listing.refuse_to_lose_work(incoming, "--force")
        return self.listing.changes(incoming, may_leave_stale=self.is_forced) if incoming else []

    def _copy_in(self, files: Files, path_of: Callable[[str], Path], changes: list[Change]) -> None:
        """Copies the files that change to the stage, checking each hash on the way. The others stay as they are."""
        wanted = {change.path: path_of(change.path) for change in changes if change.action != "delete"}
        wanted = {name: path for name, path in wanted.items() if path != self.stage.folder / name}
        if not wanted:
            return
        total = sum(files[name].size for name in wanted)
        require_disk(self.stage.folder, total, "The release")
        with step(f"Copying to {self.stage.target}", total) as advance:
            for name, path in wanted.items():
                digest, copy = hashlib.sha256(), self.stage.folder / name
                copy.parent.mkdir(parents=True, exist_ok=True)
                with path.open("rb") as source, copy.open("wb") as target:
                    while chunk := source.read(CHUNK_BYTES):
                        digest.update(chunk)
                        advance(target.write(chunk))
                if digest.hexdigest() != files[name].sha256:
                    raise CheckFailed(f"{path} changed while it was being copied. Run the command again.")


def refuse_to_overwrite(sources: list[Path], folder: Path) -> None:
    if any(path.parent.resolve() == folder for path in sources):
        raise InputError(f"{folder} holds the source itself. Write the release to another folder.")
