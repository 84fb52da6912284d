"""Reads what torch's HuggingFaceStorageWriter saves from several ranks: safetensors files of chunks."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import safe_open

from hubtool.checkpoints.checkpoint import Checkpoint, SecondReading
from hubtool.checkpoints.pieces import Tile, joined
from hubtool.checkpoints.ranks import GATHER_ADVICE
from hubtool.checkpoints.safetensors_reader import read_safetensors
from hubtool.checkpoints.torch_pickle import through_safetensors
from hubtool.checkpoints.tree import Tree
from hubtool.checkpoints.weights import MODEL_FILES
from hubtool.common.errors import InputError
from hubtool.tensors.lazy import LazyTensor, Shape

CLAIM = "Each chunk of every tensor, as hubtool reads it, equals what the safetensors library reads."
_FILE = re.compile(r"shard-(?P<rank>\d{5})-model-\d{5}-of-\d{5}\.safetensors")


def locate(tree: Tree) -> list[str]:
    if tree.chosen or any(name in tree.names for name in MODEL_FILES):
        return []
    found = {name: int(match["rank"]) for name in tree.names if (match := _FILE.fullmatch(name))}
    if absent := sorted(set(range(1, max(found.values(), default=0))) - set(found.values())):
        raise InputError(f"{tree.label} lacks shard-{absent[0]:05}, one rank's part of the weights. {GATHER_ADVICE}")
    return list(found)


def read(paths: Mapping[str, Path]) -> Checkpoint:
    first: dict[str, list[Tile]] = {}
    second: dict[str, list[Tile]] = {}
    for path in paths.values():
        chunks = read_safetensors(path)
        corners = _corners(path, chunks)
        for tiles, reading in ((first, chunks), (second, through_safetensors(path, chunks))):
            for name, chunk in reading.items():
                tiles.setdefault(name, []).append(Tile(corners[name], chunk))
    folder = next(iter(paths.values())).parent
    tensors, again = ({name: _whole(name, tiles[name], folder) for name in tiles} for tiles in (first, second))
    return Checkpoint(
        format="dcp", tensors=tensors, second_readings=[SecondReading(CLAIM, again)], has_master_weights=True
    )


def _corners(path: Path, chunks: Mapping[str, LazyTensor]) -> dict[str, Shape]:
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    try:
        listed = json.loads(metadata["DCP_SHARDING_INFO"])
        return {name: tuple(map(int, listed[name]["saved_offsets"])) for name in chunks}
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{path} does not say where its chunks belong. Save the checkpoint again.") from None


def _whole(name: str, tiles: list[Tile], folder: Path) -> LazyTensor:
    """The files do not state a tensor's shape, so it ends where its last chunk does."""
    ends = [[first + size for first, size in zip(t.corner, t.tensor.shape, strict=False)] for t in tiles]
    whole = joined(tiles, tuple(map(max, zip(*ends, strict=False))), tiles[0].tensor.dtype, name)
    if whole is None:
        raise InputError(f"The chunks in {folder} do not add up to the whole of {name}. {GATHER_ADVICE}")
    return whole
