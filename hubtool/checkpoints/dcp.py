"""Reads torch.distributed.checkpoint (DCP), which FSDP saves: each tensor as chunks, listed in `.metadata`."""

import itertools
import math
import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hubtool.checkpoints.checkpoint import Checkpoint, SecondReading
from hubtool.checkpoints.dcp_in_torch import ThroughDcp
from hubtool.checkpoints.pickle_reader import unpickle
from hubtool.checkpoints.pieces import Tile, Tiled
from hubtool.checkpoints.stand_ins import fields_of
from hubtool.checkpoints.state_dicts import Keys, find_state_dicts, tensors_at
from hubtool.checkpoints.tree import DCP_METADATA, Tree
from hubtool.checkpoints.unpickler import DataUnpickler, Unpickled
from hubtool.checkpoints.weights import MODEL_FILES, with_alternative
from hubtool.runtime.errors import InputError, first_few, summary_of
from hubtool.runtime.text import natural_order
from hubtool.tensors.dtypes import is_known, named
from hubtool.tensors.lazy import LazyTensor

_CLAIM = "Every tensor, joined from its chunks, equals what torch.distributed.checkpoint's own reader gives."


def locate(tree: Tree) -> list[str]:
    """Returns the metadata file and then the ranks' files, or [] if the tree is not a DCP checkpoint."""
    if tree.chosen or any(name in tree.names for name in MODEL_FILES):
        return []
    holding = {posixpath.dirname(name) for name in tree.names if name.endswith(".distcp")}
    folders = sorted(folder for folder in holding if "/" not in folder and not re.match("optim", folder))
    if not folders:
        return []
    if len(folders) > 1 and folders[0]:
        raise InputError(f"{tree.label} holds several checkpoints: {first_few(folders)}. Pass the folder of one.")
    metadata = posixpath.join(folders[0], DCP_METADATA)
    if metadata not in tree.names:
        raise InputError(f"{tree.label} lacks {metadata}. It is a hidden file, so copy the whole folder and not `*`.")
    ranks = [name for name in tree.names if name.endswith(".distcp") and posixpath.dirname(name) == folders[0]]
    return [metadata, *sorted(ranks, key=natural_order)]


def read(paths: Mapping[str, Path]) -> Checkpoint:
    path, *rank_files = paths.values()
    try:
        with path.open("rb") as file:
            saved = DataUnpickler(file).read()
        if saved.foreign:
            raise InputError(f"{path} names {first_few(saved.foreign)}, and loading that runs code. Do not use it.")
        listing = _Listing(path, fields_of(saved.content), {rank.name: rank for rank in rank_files})
        content = listing.nested()
        found = find_state_dicts(Unpickled(content, frozenset()), path.parent)

        def checkpoint_at(keys: Keys) -> Checkpoint:
            listed = tensors_at(content, keys)
            tensors = {name: listing.joined(tensor) for name, tensor in listed.items()}
            return Checkpoint(
                format="dcp", tensors=tensors, second_readings=[SecondReading(_CLAIM, listed)], has_master_weights=True
            )

        return with_alternative(found, checkpoint_at)
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is truncated or corrupt ({summary_of(error, 100)}). Copy it again.") from None


class _Listing:
    def __init__(self, path: Path, metadata: dict[str, Any], rank_files: dict[str, Path]) -> None:
        self._path, self._rank_files = path, rank_files
        self._entries = {name: fields_of(entry) for name, entry in metadata["state_dict_metadata"].items()}
        self._nesting = metadata.get("planner_data") or {}
        self._places = {
            (fields_of(index)["fqn"], fields_of(index).get("offset")): fields_of(place)
            for index, place in metadata["storage_data"].items()
        }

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
                level[last] = LazyTensor(entry["size"], named(dtype), ThroughDcp(self._path, name))
        return content

    def joined(self, listed: LazyTensor) -> LazyTensor:
        assert isinstance(listed.origin, ThroughDcp)
        name = listed.origin.name
        chunks = [fields_of(chunk) for chunk in self._entries[name]["chunks"]]
        tiles = [self._tile(name, chunk, listed) for chunk in chunks if math.prod(chunk["sizes"])]
        overlap = any(one.overlaps(other) for one, other in itertools.combinations(tiles, 2))
        if overlap or sum(tile.tensor.size for tile in tiles) != listed.size:
            raise InputError(f"The chunks that {self._path} lists do not make up {name}. Save the checkpoint again.")
        if len(tiles) == 1:
            return replace(listed, origin=tiles[0].tensor.origin)
        return replace(listed, origin=Tiled(tuple(tiles), listed.shape, listed.dtype))

    def _tile(self, name: str, chunk: dict[str, Any], whole: LazyTensor) -> Tile:
        place = self._places[name, chunk["offsets"]]
        file = self._rank_files.get(place["relative_path"])
        if file is None:
            raise InputError(
                f"{self._path.parent} lacks {place['relative_path']}, one rank's part of the weights. "
                "Copy the folder from every node of the run into one."
            )
        if place.get("transform_descriptors"):
            raise InputError(f"{file} is compressed. Save the checkpoint without extensions.")
        if place["offset"] + place["length"] > file.stat().st_size:
            raise InputError(f"{file} is truncated: it ends before {name} does. Copy it again.")
        tensor = unpickle(file, (place["offset"], place["length"])).content
        sides = zip(chunk["offsets"], chunk["sizes"], whole.shape, strict=True)
        is_inside = all(0 <= first <= limit - size for first, size, limit in sides)
        if not is_inside or (tensor.shape, tensor.dtype) != (chunk["sizes"], whole.dtype):
            raise InputError(f"{file} does not hold the chunk of {name} that {DCP_METADATA} lists. Copy both again.")
        return Tile(chunk["offsets"], tensor)
