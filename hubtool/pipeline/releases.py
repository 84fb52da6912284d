"""Opens RELEASE arguments: a folder, or `NS/NAME[@REVISION]` on the Hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hubtool.checkpoints.tree import LocalTree, Tree
from hubtool.checkpoints.weights import is_loaded_as_weights
from hubtool.common.errors import InputError
from hubtool.destinations.listing import FileListing, list_folder, list_snapshot
from hubtool.formats.files import StoredFiles
from hubtool.hub.names import as_hub_id
from hubtool.streaming.downloads import Downloads

if TYPE_CHECKING:
    from hubtool.hub.snapshot import Snapshot


@dataclass(frozen=True)
class OpenedRelease:
    name: str
    listing: FileListing
    tree: Tree
    snapshot: "Snapshot | None" = None

    @property
    def commit(self) -> str | None:
        return self.snapshot.commit if self.snapshot else None

    def local_folder(self, names: list[str]) -> Path:
        """Returns a folder that holds these files, downloading them if need be."""
        name, path = next(iter(self.tree.fetch(names).items()))
        return path.parents[name.count("/")]

    def stored_files(self, names: list[str], downloads: Downloads) -> StoredFiles:
        """Fetches the named files to a folder, except shards that do not fit on the disk, which stay on the Hub."""
        weights = [name for name in names if is_loaded_as_weights(name)]
        remote = downloads.choose_remote_shards(self.snapshot, names, weights) if self.snapshot else {}
        return StoredFiles(self.local_folder([name for name in names if name not in remote]), remote)


def on_the_hub(snapshot: "Snapshot") -> OpenedRelease:
    return OpenedRelease(snapshot.repo.partition("/")[2], list_snapshot(snapshot), snapshot, snapshot)


def find_release(release: str | Path, endpoint: str | None, *, offline: bool) -> OpenedRelease:
    if hub_id := as_hub_id(release, endpoint):
        from hubtool.hub.client import connect
        from hubtool.hub.snapshot import open_snapshot

        return on_the_hub(open_snapshot(connect(endpoint, offline=offline), *hub_id))
    folder = Path(release).expanduser()
    if not folder.is_dir():
        raise InputError(f"{release} is not a folder, nor a Hub id. Pass a release's folder, or NAMESPACE/NAME.")
    return OpenedRelease(folder.resolve().name, list_folder(folder), LocalTree(folder))
