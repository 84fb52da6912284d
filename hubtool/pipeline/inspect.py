"""`inspect`: the tensors of a checkpoint, without loading them."""

import pkgutil
import posixpath
import re
import threading
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hubtool.checkpoints.checkpoint import Checkpoint
from hubtool.checkpoints.readers import LONE_FILE, MODEL_FOLDER, TENSORFLOW, Located, require_located
from hubtool.checkpoints.tree import Tree
from hubtool.checkpoints.weights import locate_model, read_tensor_file, warn_of_other_weights
from hubtool.common import extras
from hubtool.common.errors import InputError
from hubtool.common.files import read_json
from hubtool.common.text import natural_order
from hubtool.formats.files import Dequantized, FileContents
from hubtool.hub.names import as_hub_id
from hubtool.pipeline.job import workspace
from hubtool.pipeline.options import Options
from hubtool.recipes.schema import Source
from hubtool.recipes.sources import Fetcher
from hubtool.release.formats import FORMATS, FormatSpec
from hubtool.routes.adapter.saved.locate import adapter_folders, adapter_weights
from hubtool.tensors.dtypes import NAMES_BY_CODE, named
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Tensors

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
    """Reads any checkpoint that hubtool converts, or any format that it writes, on disk or on the Hub."""
    with workspace(Options(offline=offline)) as fetcher:
        checkpoint = open_checkpoint(path, fetcher, "source")
    tensors = checkpoint.tensors(with_labels=len(checkpoint.models) > 1)
    return Inspected(
        checkpoint.format,
        sum(tensor.size for tensor in tensors.values()),
        sum(tensor.stored_bytes if isinstance(tensor, Dequantized) else tensor.nbytes for tensor in tensors.values()),
        [
            TensorInfo(name, tensors[name].shape, type_name(tensors[name]))
            for name in sorted(tensors, key=natural_order)
        ],
    )


def type_name(tensor: LazyTensor) -> str:
    return tensor.quant_type if isinstance(tensor, Dequantized) else tensor.dtype.name


@dataclass(frozen=True)
class Contents:
    format: str
    models: dict[str, FileContents]
    """A release may hold the model several times, each under a label such as its quantization type."""
    config_files: dict[str, dict[str, Any]]

    def tensors(self, *, with_labels: bool) -> Tensors:
        return {
            f"{label}: {name}" if with_labels and label else name: tensor
            for label, model in self.models.items()
            for name, tensor in model.tensors.items()
        }

    def configs(self, *, with_labels: bool) -> dict[str, dict[str, Any]]:
        headers = {label: model.settings for label, model in self.models.items() if model.settings}
        return self.config_files | {
            f"{label} header" if with_labels else "header": each for label, each in headers.items()
        }


def open_checkpoint(what: str | Path, fetcher: Fetcher, role: str) -> Contents:
    hub_id = as_hub_id(what)
    snapshot = fetcher.snapshot(Source(hub=hub_id[0], revision=hub_id[1])) if hub_id else None
    tree: Tree = snapshot or fetcher.local_tree(Path(what).expanduser(), role)
    for format, spec in FORMATS.items():
        if names := _weights_of(spec, tree):
            return Contents(format, _read_models(spec, tree.fetch(names)), {} if tree.chosen else _config_files(tree))
    is_adapter = bool(adapter_folders(tree)) and not locate_model(tree)
    located = Located(LONE_FILE, [adapter_weights(tree)]) if is_adapter else require_located(tree)
    is_plain = located.reader in (MODEL_FOLDER, LONE_FILE) and located.names[-1].endswith(".safetensors")
    if snapshot and is_plain and not snapshot.hub.offline:
        checkpoint = Checkpoint(format="safetensors", tensors=_from_headers(snapshot, located.names))
    else:
        checkpoint = located.reader.read(tree.fetch(located.names))
        warn_of_other_weights(checkpoint, located.names[0])
    configs = _config_files(tree) if located.reader is TENSORFLOW or not tree.chosen else {}
    return Contents("adapter" if is_adapter else checkpoint.format, {"": FileContents(checkpoint.tensors)}, configs)


def _config_files(tree: Tree) -> dict[str, dict[str, Any]]:
    names = [name for name in tree.names if name.endswith("config.json") and "/" not in name]
    return {name: read_json(path) for name, path in tree.fetch(names).items()}


def _weights_of(spec: FormatSpec, tree: Tree) -> list[str]:
    """Returns the files of a format that has a reader of its own. A folder's transformers model comes before them."""
    if not spec.reader or not any(fnmatchcase(name, spec.companion) for name in tree.names):
        return []
    if tree.chosen:
        return [tree.chosen] if fnmatchcase(tree.chosen.lower(), posixpath.basename(spec.weights)) else []
    names = [name for name in tree.names if fnmatchcase(name.lower(), spec.weights)]
    return [] if locate_model(tree) or adapter_folders(tree) else names


def _read_models(spec: FormatSpec, paths: dict[str, Path]) -> dict[str, FileContents]:
    extras.require(str(spec.extra), spec.reader_modules, f"Reading {spec.title} files")
    read, models = pkgutil.resolve_name(str(spec.reader)), dict[str, FileContents]()
    for name, path in paths.items():
        whole = re.sub(r"(-\d+-of-\d+)?\.\w+$", "", name)  # the parts of a split file make one model
        part, before = read(path), models.get(whole, FileContents({}))
        models[whole] = FileContents({**before.tensors, **part.tensors}, part.settings | before.settings)
    # A label leaves out the model's name, so that two releases' files of one type are compared with each other.
    labels = ["mmproj" if name.startswith("mmproj") else re.split("[-/]", name)[-1] for name in models]
    return dict(zip(labels, models.values(), strict=True)) if len(set(labels)) == len(models) else models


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
