"""Tensors that a distributed trainer saved in pieces."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hubtool.tensors.dtypes import DType
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Shape


@dataclass(frozen=True)
class FlatSlice:
    """Values `start` to `stop` of a flat tensor."""

    flat: LazyTensor
    start: int
    stop: int


def slices_between(slices: Sequence[FlatSlice], start: int, stop: int) -> list[FlatSlice]:
    """Returns the slices that cover values `start` to `stop` of the concatenation of `slices`."""
    kept, position = [], 0
    for piece in slices:
        length = piece.stop - piece.start
        first, last = max(start - position, 0), min(stop - position, length)
        if first < last:
            kept.append(FlatSlice(piece.flat, piece.start + first, piece.start + last))
        position += length
    return kept


@dataclass(frozen=True)
class Concatenated(Rows):
    slices: tuple[FlatSlice, ...]
    width: int

    def read(self, start: int, stop: int) -> Array:
        wanted = slices_between(self.slices, start * self.width, stop * self.width)
        parts = [piece.flat.read_rows(piece.start, piece.stop) for piece in wanted]
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(stop - start, self.width)


@dataclass(frozen=True)
class Tile:
    corner: Shape
    tensor: LazyTensor

    def is_inside(self, shape: Shape) -> bool:
        if not len(self.corner) == len(self.tensor.shape) == len(shape):
            return False
        sides = zip(self.corner, self.tensor.shape, shape, strict=True)
        return all(0 <= first <= limit - size for first, size, limit in sides)

    def overlaps(self, other: "Tile") -> bool:
        sides = zip(self.corner, self.tensor.shape, other.corner, other.tensor.shape, strict=True)
        return all(mine < theirs + their_size and theirs < mine + size for mine, size, theirs, their_size in sides)


@dataclass(frozen=True)
class Tiled(Rows):
    """A tensor made of tiles, which may be cut along any of its axes."""

    tiles: tuple[Tile, ...]
    shape: Shape
    dtype: DType

    def read(self, start: int, stop: int) -> Array:
        block = np.empty((stop - start, *self.shape[1:]), self.dtype)
        for tile in self.tiles:
            (top, *corner), (height, *sizes) = tile.corner, tile.tensor.shape
            first, last = max(start, top), min(stop, top + height)
            if first >= last:
                continue
            rows = tile.tensor.read_rows(first - top, last - top)
            if rows.size == block.size:
                return rows
            box = [slice(side, side + size) for side, size in zip(corner, sizes, strict=True)]
            block[(slice(first - start, last - start), *box)] = rows.reshape(last - first, *sizes)
        return block.reshape(stop - start, math.prod(self.shape[1:]))


def joined(tiles: Sequence[Tile], shape: Shape, dtype: DType, name: str) -> LazyTensor | None:
    """Returns the tensor that the tiles make up, or None unless they cover it exactly once."""
    tiles = [tile for tile in tiles if tile.tensor.size]
    if (
        any(tile.tensor.dtype != dtype or not tile.is_inside(shape) for tile in tiles)
        or any(one.overlaps(other) for one, other in itertools.combinations(tiles, 2))
        or sum(tile.tensor.size for tile in tiles) != math.prod(shape)
    ):
        return None
    origin = tiles[0].tensor.origin if len(tiles) == 1 else Tiled(tuple(tiles), shape, dtype)
    return LazyTensor(shape, dtype, origin, sources=frozenset({name}))
