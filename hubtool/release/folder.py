"""A folder as the destination of a release."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hubtool.release.destination import Destination, Landing
from hubtool.release.finished import Release
from hubtool.release.holdings import Change, Files, of_folder
from hubtool.release.verification import Verification
from hubtool.runtime.errors import CheckFailed, InputError
from hubtool.runtime.files import CHUNK_BYTES
from hubtool.runtime.progress import step
from hubtool.runtime.resources import require_disk
from hubtool.runtime.staging import Stage, staged


@contextmanager
def folder_destination(folder: Path, *, force: bool, dry_run: bool = False) -> Iterator["FolderDestination"]:
    with staged(folder) as stage:
        yield FolderDestination(stage, force=force, dry_run=dry_run)


class FolderDestination(Destination):
    """A release is written beside the folder, and swapped in."""

    def __init__(self, stage: Stage, *, force: bool, dry_run: bool) -> None:
        self.stage, self.may_overwrite, self._dry_run = stage, force, dry_run
        self.name, self.url = str(stage.target), stage.target.as_uri()
        self.holdings = of_folder(stage.target)
        self._seen = self._fingerprint()
        if self.holdings.manifest is None and "adapter_config.json" in self.holdings.sizes:
            # Loaders would apply it again on top of the release, and a folder has no history to get it back from.
            raise InputError(
                f"{stage.target} holds an adapter, which the release would replace. Choose another folder."
            )

    def refuse_to_hold(self, sources: list[Path]) -> None:
        refuse_to_overwrite(sources, self.stage.target)

    def refuse_to_lose_work(self) -> None:
        self._changes({})

    def begin(self, size: int) -> Path:
        require_disk(self.stage.folder, size, "The release")
        return self.stage.folder

    def commit(self, release: Release, verification: Verification) -> Landing:
        return self.receive(release.files, release.path)

    def receive(self, files: Files, path_of: Callable[[str], Path]) -> Landing:
        """Commits these files, wherever each one lies."""
        changes = self._changes(files)
        if changes and not self._dry_run:
            self._copy_in(files, path_of, changes)
            self.stage.commit(drop={change.path for change in changes if change.action == "delete"})
        return Landing(changes, is_new=bool(changes) and not self._dry_run)

    def _fingerprint(self) -> dict[Path, int]:
        return {path: path.lstat().st_mtime_ns for path in self.stage.target.rglob("*")}

    def _changes(self, incoming: Files) -> list[Change]:
        """With nothing incoming yet, this refuses early what can be refused early."""
        if (now := self._fingerprint()) != self._seen:  # someone wrote here during the build
            self.holdings, self._seen = of_folder(self.stage.target), now
        if not self.may_overwrite:
            self.holdings.refuse_to_lose_work(incoming, "--force")
        return self.holdings.changes(incoming) if incoming else []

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
