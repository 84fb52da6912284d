"""`inspect`: the tensors of a checkpoint, without loading them."""

import threading
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hubtool.checkpoints.checkpoint import Checkpoint
from hubtool.checkpoints.readers import LONE_FILE, MODEL_FOLDER, TENSORFLOW, Located, require_located
from hubtool.checkpoints.tree import Tree
from hubtool.checkpoints.weights import locate_model, read_tensor_file, warn_of_other_weights
from hubtool.common.errors import InputError
from hubtool.common.files import read_json
from hubtool.common.text import natural_order
from hubtool.hub.names import as_hub_id
from hubtool.pipeline.job import workspace
from hubtool.pipeline.options import Options
from hubtool.recipes.schema import Source
from hubtool.recipes.sources import Fetcher
from hubtool.routes.adapter.saved.locate import adapter_folders, adapter_weights
from hubtool.tensors.dtypes import NAMES_BY_CODE, named
from hubtool.tensors.lazy import Array, LazyTensor, Rows

if TYPE_CHECKING:
    from hubtool.hub.snapshot import Snapshot

_ONE_DOWNLOAD_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class Inspected:
    format: str
    parameters: int
    size: int
    tensors: list[TensorInfo]


def inspect(path: str | Path, *, offline: bool = False) -> Inspected:
    """Reads safetensors, a torch pickle, an FSDP, ZeRO or TensorFlow checkpoint or an adapter, on disk or the Hub."""
    with workspace(Options(offline=offline)) as fetcher:
        checkpoint = open_checkpoint(path, fetcher, "source")
    tensors = checkpoint.tensors
    return Inspected(
        checkpoint.format,
        sum(tensor.size for tensor in tensors.values()),
        sum(tensor.nbytes for tensor in tensors.values()),
        [
            TensorInfo(name, tensors[name].shape, tensors[name].dtype.name)
            for name in sorted(tensors, key=natural_order)
        ],
    )


@dataclass(frozen=True)
class Contents:
    format: str
    tensors: dict[str, LazyTensor]
    configs: dict[str, dict[str, Any]]


def open_checkpoint(what: str | Path, fetcher: Fetcher, role: str) -> Contents:
    hub_id = as_hub_id(what)
    snapshot = fetcher.snapshot(Source(hub=hub_id[0], revision=hub_id[1])) if hub_id else None
    tree: Tree = snapshot or fetcher.local_tree(Path(what).expanduser(), role)
    is_adapter = bool(adapter_folders(tree)) and not locate_model(tree)
    located = Located(LONE_FILE, [adapter_weights(tree)]) if is_adapter else require_located(tree)
    is_plain = located.reader in (MODEL_FOLDER, LONE_FILE) and located.names[-1].endswith(".safetensors")
    if snapshot and is_plain and not snapshot.hub.offline:
        checkpoint = Checkpoint(format="safetensors", tensors=_from_headers(snapshot, located.names))
    else:
        checkpoint = located.reader.read(tree.fetch(located.names))
        warn_of_other_weights(checkpoint, located.names[0])
    configs = [name for name in tree.names if name.endswith("config.json") and "/" not in name]
    beside = tree.fetch(configs) if located.reader is TENSORFLOW or not tree.chosen else {}
    kind = "adapter" if is_adapter else checkpoint.format
    return Contents(kind, checkpoint.tensors, {name: read_json(path) for name, path in beside.items()})


@dataclass(frozen=True)
class _DownloadedOnRead(Rows):
    snapshot: "Snapshot"
    file: str
    name: str

    @cached_property
    def _downloaded(self) -> LazyTensor:
        return read_tensor_file(self.snapshot.fetch([self.file])[self.file])[self.name]

    def read(self, start: int, stop: int) -> Array:
        with _ONE_DOWNLOAD_AT_A_TIME:
            tensor = self._downloaded
        return tensor.read_rows(start, stop)


def _from_headers(snapshot: "Snapshot", names: list[str]) -> dict[str, LazyTensor]:
    """Returns tensors whose shapes come from ranged requests. A file is downloaded only when its values are read."""
    hub, tensors = snapshot.hub, {}
    for file in (name for name in names if name.endswith(".safetensors")):
        ask = partial(hub.api.parse_safetensors_file_metadata, snapshot.repo, file, revision=snapshot.commit)
        for name, info in hub.call(f"read the header of {file}", ask).tensors.items():
            if info.dtype not in NAMES_BY_CODE:
                raise InputError(f"{file}: {name} has the type {info.dtype}, which hubtool does not read.")
            dtype = named(NAMES_BY_CODE[info.dtype])
            tensors[name] = LazyTensor(tuple(info.shape), dtype, _DownloadedOnRead(snapshot, file, name))
    return tensors
