"""Reads a state dict of DTensors that each rank saved with `torch.save`, as verl does under FSDP."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hubtool.checkpoints.checkpoint import Checkpoint, SecondReading
from hubtool.checkpoints.pieces import Tile, joined
from hubtool.checkpoints.tree import Tree
from hubtool.checkpoints.unpickler import Share
from hubtool.checkpoints.weights import MODEL_FILES, open_with_shares
from hubtool.common.errors import InputError, first_few
from hubtool.tensors.lazy import LazyTensor, Shape

RANK_FILE = re.compile(
    r"(?!optim|extra_state|rng|random|scheduler)(?P<stem>[^/]*rank[_-]?)(?P<rank>\d+)(?P<suffix>\.pth?|\.bin)"
)
_WORLD_SIZE = re.compile(r"world_size_(\d{1,5})_")
_CLAIM = "Each rank's share of every tensor, as hubtool reads it, equals what `torch.load` reads."
GATHER_ADVICE = "Copy the folder from every node of the run into one."


def locate(tree: Tree) -> list[str]:
    """Returns the ranks' files in order, or [] if the tree has none."""
    if tree.chosen or any(name in tree.names for name in MODEL_FILES):
        return []
    found = [match for name in tree.names if (match := RANK_FILE.fullmatch(name))]
    if len({match["stem"] for match in found}) != 1:
        return []
    stem, suffix, by_rank = found[0]["stem"], found[0]["suffix"], {int(match["rank"]): match[0] for match in found}
    stated = _WORLD_SIZE.search(stem)
    if not stated and len(found) == 1:
        return []
    count = int(stated[1]) if stated else len(found)
    if absent := [f"{stem}{rank}{suffix}" for rank in range(count) if rank not in by_rank]:
        raise InputError(f"{tree.label} lacks {first_few(absent)}, one rank's part of the weights. {GATHER_ADVICE}")
    return [by_rank[rank] for rank in range(count)]


def read(paths: Mapping[str, Path]) -> Checkpoint:
    files = list(paths.values())
    ranks = [open_with_shares(path) for path in files]
    first = ranks[0]
    if len(ranks) > 1 and not any(isinstance(tensor.origin, Share) for tensor in first.tensors.values()):
        raise InputError(
            f"{files[0]} holds no DTensors, so nothing says how the ranks' files join. If each holds the whole "
            "model, pass the path of one. Otherwise, save the model with torch.distributed.checkpoint."
        )
    for path, rank in zip(files, ranks, strict=True):
        if rank.tensors.keys() != first.tensors.keys():
            raise InputError(f"{path} and {files[0].name} hold different tensors. Copy both again from one step.")
    tensors, again = {}, {}
    for name, tensor in first.tensors.items():
        readings = [rank.second_readings[0].tensors[name] for rank in ranks]
        if not isinstance(tensor.origin, Share):  # such as a buffer, which every rank holds whole
            tensors[name], again[name] = tensor, readings[0]
            continue
        parts = [rank.tensors[name] for rank in ranks]
        places = _places(parts)
        for result, pieces in ((tensors, parts), (again, readings)):
            tiles = [Tile(corner, pieces[rank]) for corner, rank in places.items()]
            whole = joined(tiles, tensor.origin.whole, tensor.dtype, name)
            if whole is None:
                raise InputError(
                    f"The ranks' files in {files[0].parent} do not add up to the whole of {name}. {GATHER_ADVICE}"
                )
            result[name] = whole
    others = [*first.others, *([first.alternative.key] if first.alternative else [])]
    return replace(
        first,
        format="ranks",
        tensors=tensors,
        second_readings=[SecondReading(_CLAIM, again)],
        alternative=None,
        is_averaged=None,
        others=others,
        has_master_weights=True,
    )


def _places(parts: Sequence[LazyTensor]) -> dict[Shape, int]:
    """Returns the corner of each distinct share, with the first rank that holds it."""
    shares = {rank: part.origin for rank, part in enumerate(parts) if isinstance(part.origin, Share)}
    mesh = [max(places) + 1 for places in zip(*(share.coordinate for share in shares.values()), strict=False)]
    places: dict[Shape, int] = {}
    for rank, share in shares.items():
        corner, sizes = [0] * len(share.whole), list(share.whole)
        for axis, place, count in zip(share.cuts, share.coordinate, mesh, strict=False):
            if axis is not None:  # as `torch.chunk` cuts: equal chunks, of which the last may be short or empty
                chunk = -(-sizes[axis] // count)
                start = min(place * chunk, sizes[axis])
                corner[axis], sizes[axis] = corner[axis] + start, min(chunk, sizes[axis] - start)
        if tuple(sizes) == share.local.shape and all(sizes):
            places.setdefault(tuple(corner), rank)
    return places
