"""Opens RELEASE arguments: a folder, or `NS/NAME[@REVISION]` on the Hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from hubtool.checkpoints.tree import LocalTree, Tree
from hubtool.checkpoints.weights import is_loaded_as_weights
from hubtool.hub.names import as_hub_id
from hubtool.recipes.streams import Streams
from hubtool.release.holdings import Holdings, of_folder, of_snapshot
from hubtool.runtime.errors import InputError
from hubtool.tensors.lazy import Tensors

if TYPE_CHECKING:
    from hubtool.hub.snapshot import Snapshot


@dataclass(frozen=True)
class Found:
    name: str
    holdings: Holdings
    tree: Tree
    snapshot: "Snapshot | None" = None

    @property
    def commit(self) -> str | None:
        return self.snapshot.commit if self.snapshot else None

    def local_folder(self, names: list[str], streams: Streams | None = None) -> Path:
        """A folder that holds these files, downloaded if need be."""
        if self.snapshot and streams:
            streams.charge(self.snapshot, names)
        name, path = next(iter(self.tree.fetch(names).items()))
        return path.parents[name.count("/")]

    def open(self, names: list[str], streams: Streams | None) -> tuple[Path, dict[str, Tensors]]:
        """A folder that holds these files, but for shards that are streamed instead, and the tensors of those."""
        streamed: dict[str, Tensors] = {}
        if self.snapshot and streams:
            streamed = streams.leave_on_hub(self.snapshot, [name for name in names if is_loaded_as_weights(name)])
        return self.local_folder([name for name in names if name not in streamed], streams), streamed


def find_release(release: str | Path, endpoint: str | None, *, offline: bool) -> Found:
    if hub_id := as_hub_id(release):
        from hubtool.hub.client import connect
        from hubtool.hub.snapshot import open_snapshot

        snapshot = open_snapshot(connect(endpoint, offline=offline), *hub_id)
        return Found(snapshot.repo.partition("/")[2], of_snapshot(snapshot), snapshot, snapshot)
    folder = Path(release).expanduser()
    if not folder.is_dir():
        raise InputError(f"{release} is not a folder, nor a Hub id. Pass a release's folder, or NAMESPACE/NAME.")
    return Found(folder.resolve().name, of_folder(folder), LocalTree(folder))
