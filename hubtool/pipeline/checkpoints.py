"""Opens any checkpoint that hubtool reads as plain tensors and configs, whatever model it holds."""

import threading
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hubtool.checkpoints import tf_locate
from hubtool.checkpoints.tf_checkpoint import TfCheckpoint
from hubtool.checkpoints.tree import Tree
from hubtool.checkpoints.weights import MODEL_FILES, TENSOR_SUFFIXES, read_tensor_file, read_weights, weight_names
from hubtool.hub.names import as_hub_id
from hubtool.recipes.schema import Source
from hubtool.recipes.sources import Fetcher
from hubtool.routes.adapter.files import adapter_folders, adapter_weights
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.files import read_json
from hubtool.tensors.dtypes import NAMES_BY_CODE, named
from hubtool.tensors.lazy import Array, LazyTensor, Rows

if TYPE_CHECKING:
    from hubtool.hub.snapshot import Snapshot

_ONE_DOWNLOAD_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class Checkpoint:
    format: str
    tensors: dict[str, LazyTensor]
    configs: dict[str, dict[str, Any]]


def open_checkpoint(what: str | Path, fetcher: Fetcher, role: str) -> Checkpoint:
    hub_id = as_hub_id(what)
    snapshot = fetcher.snapshot(Source(hub=hub_id[0], revision=hub_id[1])) if hub_id else None
    tree: Tree = snapshot or fetcher.local_tree(Path(what).expanduser(), role)
    has_weights = not tree.chosen and any(name in tree.names for name in MODEL_FILES)
    if is_tensorflow := not has_weights and tf_locate.holds_checkpoint(tree):
        kind, tensors = (
            "tensorflow",
            TfCheckpoint(list(tree.fetch(tf_locate.checkpoint_names(tree)).values())).variables,
        )
    else:
        names = _weight_files(tree, has_weights)
        kind = "safetensors" if names[-1].endswith(".safetensors") else "torch"
        is_remote = snapshot is not None and kind == "safetensors" and not snapshot.hub.offline
        tensors = _from_headers(snapshot, names) if snapshot and is_remote else read_weights(tree.fetch(names).values())
        kind = "adapter" if names[0].startswith("adapter_model.") else kind
    configs = [name for name in tree.names if name.endswith("config.json") and "/" not in name]
    beside = tree.fetch(configs) if is_tensorflow or not tree.chosen else {}
    return Checkpoint(kind, tensors, {name: read_json(path) for name, path in beside.items()})


def _weight_files(tree: Tree, has_weights: bool) -> list[str]:
    if has_weights or (tree.chosen or "").endswith(".index.json"):
        return weight_names(tree, (tree.chosen,) if tree.chosen else MODEL_FILES)
    if adapter_folders(tree):
        return [adapter_weights(tree)]
    found = [name for name in ([tree.chosen] if tree.chosen else tree.names) if name.endswith(TENSOR_SUFFIXES)]
    if len(found) != 1:
        raise InputError(
            f"{tree.label} holds {first_few(found) or 'no weights that hubtool reads'}. Pass one TensorFlow "
            f"checkpoint, model folder, adapter, or file ending in {', '.join(TENSOR_SUFFIXES)}."
        )
    return found


@dataclass(frozen=True)
class _OnHub(Rows):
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
    """Shapes come from ranged requests. A file is downloaded only when its values are read."""
    hub, tensors = snapshot.hub, {}
    for file in (name for name in names if name.endswith(".safetensors")):
        ask = partial(hub.api.parse_safetensors_file_metadata, snapshot.repo, file, revision=snapshot.commit)
        for name, info in hub.call(f"read the header of {file}", ask).tensors.items():
            if info.dtype not in NAMES_BY_CODE:
                raise InputError(f"{file}: {name} has the type {info.dtype}, which hubtool does not read.")
            tensors[name] = LazyTensor(
                tuple(info.shape), named(NAMES_BY_CODE[info.dtype]), _OnHub(snapshot, file, name)
            )
    return tensors
