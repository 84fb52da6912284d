"""A destination that can take a release that is larger than the disk."""

from abc import abstractmethod
from collections.abc import Collection
from pathlib import Path

from hubtool.release.destination import Destination, Landing
from hubtool.release.finished import Release
from hubtool.release.holdings import of_folder
from hubtool.release.manifest import FileRecord
from hubtool.release.verification import Verification
from hubtool.runtime.resources import require_disk


class Outlet(Destination):
    dry_run = False

    @abstractmethod
    def stream(self, shards: Collection[str], card: str, *, overlapping: bool) -> None:
        """Asked before `begin`. `put` then deletes each of these files, before it returns or, if `overlapping`,
        before the next `put` does. `card` is a draft, so that its metadata can be refused before anything is sent.
        """


class InScratch(Outlet):
    """For a build that is only read. Under a disk budget, its shards may be thrown away once they are hashed."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder, self.holdings = folder, of_folder(folder)
        self.name, self.url = str(folder), folder.as_uri()
        self._thrown_away: Collection[str] = ()

    def stream(self, shards: Collection[str], card: str, *, overlapping: bool) -> None:
        self._thrown_away = shards

    def refuse_to_lose_work(self) -> None:
        """It holds nobody's."""

    def begin(self, size: int) -> Path:
        require_disk(self.folder, size, "The release")
        return self.folder

    def put(self, name: str, record: FileRecord) -> None:
        if name in self._thrown_away:
            (self.folder / name).unlink()

    def commit(self, release: Release, verification: Verification) -> Landing:
        return Landing()
