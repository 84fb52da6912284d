"""A folder as the destination of a release."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from hubtool.release.holdings import Change, Files, Holdings, of_folder
from hubtool.runtime.errors import CheckFailed, InputError
from hubtool.runtime.files import CHUNK_BYTES
from hubtool.runtime.progress import step
from hubtool.runtime.resources import require_disk
from hubtool.runtime.staging import Stage


class FolderDestination:
    """Lives inside `staged`, which holds the folder's lock."""

    def __init__(self, stage: Stage, *, force: bool) -> None:
        self.stage, self._force = stage, force
        self.holdings: Holdings = of_folder(stage.target)
        self._seen = self._fingerprint()
        if self.holdings.manifest is None and "adapter_config.json" in self.holdings.sizes:
            # Loaders would apply it again on top of the release, and a folder has no history to get it back from.
            raise InputError(
                f"{stage.target} holds an adapter, which the release would replace. Choose another folder."
            )

    def _fingerprint(self) -> dict[Path, int]:
        return {path: path.lstat().st_mtime_ns for path in self.stage.target.rglob("*")}

    def changes(self, incoming: Files) -> list[Change]:
        """With nothing incoming yet, this refuses early what can be refused early."""
        if (now := self._fingerprint()) != self._seen:  # someone wrote here during the build
            self.holdings, self._seen = of_folder(self.stage.target), now
        if not self._force:
            self.holdings.refuse_to_lose_work(incoming, "--force")
        return self.holdings.changes(incoming) if incoming else []

    def commit(self, changes: list[Change]) -> None:
        """Swaps in what was written to the stage."""
        if changes:
            self.stage.commit(drop={change.path for change in changes if change.action == "delete"})

    def copy_in(self, files: Files, path_of: Callable[[str], Path], changes: list[Change]) -> None:
        """Copies the files that change to the stage, checking each hash on the way. The others stay as they are."""
        wanted = {change.path: path_of(change.path) for change in changes if change.action != "delete"}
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
