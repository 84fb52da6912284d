"""Reads torch.distributed.checkpoint (DCP), which FSDP saves: each tensor as chunks, listed in `.metadata`."""

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hubtool.checkpoints import dcp_safetensors
from hubtool.checkpoints.checkpoint import Checkpoint, SecondReading
from hubtool.checkpoints.dcp_in_torch import ThroughDcp
from hubtool.checkpoints.pickle_reader import unpickle
from hubtool.checkpoints.pieces import Tile, joined
from hubtool.checkpoints.ranks import GATHER_ADVICE
from hubtool.checkpoints.safetensors_reader import read_safetensors
from hubtool.checkpoints.stand_ins import fields_of
from hubtool.checkpoints.state_dicts import Keys, find_state_dicts, tensors_at
from hubtool.checkpoints.torch_pickle import through_safetensors
from hubtool.checkpoints.tree import DCP_METADATA, Tree
from hubtool.checkpoints.unpickler import DataUnpickler, Unpickled
from hubtool.checkpoints.weights import MODEL_FILES, with_alternative
from hubtool.common.errors import InputError, first_few, summary_of
from hubtool.common.text import natural_order
from hubtool.tensors.dtypes import is_known, named
from hubtool.tensors.lazy import LazyTensor, Shape

_CLAIM = "Every tensor, joined from its chunks, equals what torch.distributed.checkpoint's own reader gives."


def locate(tree: Tree) -> list[str]:
    """Returns the metadata files and then the ranks' files, or [] if the tree is not a DCP checkpoint."""
    if tree.chosen or any(name in tree.names for name in MODEL_FILES):
        return []
    holding = {posixpath.dirname(name) for name in tree.names if name.endswith(".distcp")}
    folders = sorted(folder for folder in holding if "/" not in folder and not re.match("optim", folder))
    if not folders:
        return []
    if len(folders) > 1 and folders[0]:
        raise InputError(f"{tree.label} holds several checkpoints: {first_few(folders)}. Pass the folder of one.")
    inside = [name for name in tree.names if posixpath.dirname(name) == folders[0]]
    whole = posixpath.join(folders[0], DCP_METADATA)
    # With use_collectives=False, each rank writes the metadata of its own chunks.
    metadata = [whole] if whole in inside else [name for name in inside if name.endswith(DCP_METADATA)]
    if not metadata:
        raise InputError(f"{tree.label} lacks {whole}. It is a hidden file, so copy the whole folder and not `*`.")
    ranks = [name for name in inside if name.endswith(".distcp")]
    return [*sorted(metadata, key=natural_order), *sorted(ranks, key=natural_order)]


def read(paths: Mapping[str, Path]) -> Checkpoint:
    metadata_files = tuple(path for path in paths.values() if path.name.endswith(DCP_METADATA))
    path = metadata_files[0]
    try:
        listing = _Listing(metadata_files, {rank.name: rank for rank in paths.values() if rank.suffix == ".distcp"})
        content = listing.nested()
        found = find_state_dicts(Unpickled(content, frozenset()), path.parent)

        def checkpoint_at(keys: Keys) -> Checkpoint:
            listed = tensors_at(content, keys)
            tensors = {name: listing.joined(name, tensor) for name, tensor in listed.items()}
            reading = SecondReading(_CLAIM, listed)
            if listing.is_safetensors:  # which torch writes, and cannot read back
                again = {name: listing.joined(name, tensor, through_library=True) for name, tensor in listed.items()}
                reading = SecondReading(dcp_safetensors.CLAIM, again)
            return Checkpoint(format="dcp", tensors=tensors, second_readings=[reading], has_master_weights=True)

        return with_alternative(found, checkpoint_at)
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is truncated or corrupt ({summary_of(error, 100)}). Copy it again.") from None


def _metadata_in(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        saved = DataUnpickler(file).read()
    if saved.foreign:
        raise InputError(f"{path} refers to {first_few(saved.foreign)}, and loading that runs code. Do not use it.")
    return fields_of(saved.content)


class _Listing:
    def __init__(self, metadata_files: tuple[Path, ...], rank_files: dict[str, Path]) -> None:
        self._metadata_files, self._path, self._rank_files = metadata_files, metadata_files[0], rank_files
        self._entries: dict[str, dict[str, Any]] = {}
        self._chunks: dict[str, dict[Shape, Shape]] = {}
        self._nesting: dict[str, tuple[Any, ...]] = {}
        self._places: dict[tuple[str, Shape | None], dict[str, Any]] = {}
        self._opened: set[Path] = set()
        self._safetensors: dict[Path, dict[str, LazyTensor]] = {}
        # Where ranks list the same chunk, the first one's counts.
        for metadata in map(_metadata_in, reversed(metadata_files)):
            self._nesting |= metadata.get("planner_data") or {}
            for name, entry in metadata["state_dict_metadata"].items():
                self._entries[name] = fields_of(entry)
                chunks = map(fields_of, self._entries[name].get("chunks", ()))
                self._chunks.setdefault(name, {}).update({c["offsets"]: c["sizes"] for c in chunks if all(c["sizes"])})
            for index, place in metadata["storage_data"].items():
                self._places[fields_of(index)["fqn"], fields_of(index).get("offset")] = fields_of(place)

    @property
    def is_safetensors(self) -> bool:
        return bool(self._safetensors)

    def nested(self) -> dict[Any, Any]:
        """Returns the saved dictionary, in which each tensor is read through torch's reader."""
        content: dict[Any, Any] = {}
        for name, entry in self._entries.items():
            *outer, last = self._nesting.get(name, (name,))
            level = content
            for key in outer:
                level = level.setdefault(key, {})
            level[last] = None
            if "size" in entry:
                properties = entry["properties"].state
                dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
                if not is_known(dtype):
                    raise InputError(f"{self._path}: {name} is quantized or complex. Save it as plain floats.")
                level[last] = LazyTensor(entry["size"], named(dtype), ThroughDcp(self._metadata_files, name))
        return content

    def joined(self, key: str, listed: LazyTensor, *, through_library: bool = False) -> LazyTensor:
        assert isinstance(listed.origin, ThroughDcp)
        name, tiles = listed.origin.name, []
        for corner, sizes in self._chunks[name].items():
            file, chunk = self._chunk(name, corner)
            if chunk.shape != sizes:
                raise InputError(
                    f"{file} does not hold the chunk of {name} that {DCP_METADATA} lists. Copy both again."
                )
            tiles.append(Tile(corner, through_safetensors(file, {name: chunk})[name] if through_library else chunk))
        whole = joined(tiles, listed.shape, listed.dtype, key)
        if whole is None:
            raise InputError(
                f"The chunks that {self._path} lists do not add up to the whole of {name}. {GATHER_ADVICE}"
            )
        return whole

    def _chunk(self, name: str, corner: Shape) -> tuple[Path, LazyTensor]:
        place = self._places[name, corner]
        file = self._rank_files.get(place["relative_path"])
        if file is None:
            lacking = place["relative_path"]
            raise InputError(f"{self._path.parent} lacks {lacking}, one rank's part of the weights. {GATHER_ADVICE}")
        if place.get("transform_descriptors"):
            raise InputError(f"{file} is compressed. Save the checkpoint without extensions.")
        if place["offset"] + place["length"] > file.stat().st_size:
            raise InputError(f"{file} is truncated: it ends before {name} does. Copy it again.")
        if file not in self._opened:
            self._opened.add(file)
            if _is_safetensors(file):
                self._safetensors[file] = read_safetensors(file)
        if file in self._safetensors:
            return file, self._safetensors[file][name]
        return file, unpickle(file, (place["offset"], place["length"])).content


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"
