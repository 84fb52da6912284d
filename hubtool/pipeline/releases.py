"""Opens RELEASE arguments: a folder, or `NS/NAME[@REVISION]` on the Hub."""

from dataclasses import dataclass
from pathlib import Path

from hubtool.checkpoints.tree import LocalTree, Tree
from hubtool.hub.names import as_hub_id
from hubtool.release.holdings import Holdings, of_folder, of_snapshot
from hubtool.runtime.errors import InputError


@dataclass(frozen=True)
class Found:
    name: str
    holdings: Holdings
    tree: Tree
    commit: str | None

    def local_folder(self, names: list[str]) -> Path:
        """A folder that holds these files, downloaded if need be."""
        name, path = next(iter(self.tree.fetch(names).items()))
        return path.parents[name.count("/")]


def find_release(release: str | Path, endpoint: str | None, *, offline: bool) -> Found:
    if hub_id := as_hub_id(release):
        from hubtool.hub.client import connect
        from hubtool.hub.snapshot import open_snapshot

        snapshot = open_snapshot(connect(endpoint, offline=offline), *hub_id)
        return Found(snapshot.repo.partition("/")[2], of_snapshot(snapshot), snapshot, snapshot.commit)
    folder = Path(release).expanduser()
    if not folder.is_dir():
        raise InputError(f"{release} is not a folder, nor a Hub id. Pass a release's folder, or NAMESPACE/NAME.")
    return Found(folder.resolve().name, of_folder(folder), LocalTree(folder), None)
