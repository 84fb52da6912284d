"""Reads safetensors by offset. The library's reader maps the file, which would make memory grow with the model."""

import json
import math
import operator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from hubtool.common.errors import InputError, summary_of
from hubtool.common.files import MAX_TEXT_BYTES, refuse_lfs_pointer
from hubtool.common.resources import memory_for
from hubtool.tensors.dtypes import NAMES_BY_CODE, DType, named
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Shape

# The bytes of memory that the library may need to parse each byte of a header.
_HEADER_GROWTH = 48


def read_safetensors(path: Path) -> dict[str, LazyTensor]:
    refuse_lfs_pointer(path)
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
    # The library refuses a header past the limit without reading it.
    with memory_for(f"reading {path}", at_least=_HEADER_GROWTH * length if length <= MAX_TEXT_BYTES else 0):
        return _tensors_in(path, length)


def _tensors_in(path: Path, length: int) -> dict[str, LazyTensor]:
    try:
        with safe_open(path, "numpy"):  # the library judges the header: its size, its offsets and the file's length
            pass
    except SafetensorError as error:
        raise _corrupt(str(path), summary_of(error)) from None
    with path.open("rb") as file:
        file.seek(8)
        entries = parse_header(file.read(length), path.stat().st_size, str(path))
    return {name: e.tensor(name, InFile(path, e.offset, e.dtype, e.width)) for name, e in entries.items()}


@dataclass(frozen=True)
class Entry:
    shape: Shape
    dtype: DType
    offset: int
    """In bytes from the start of the file."""
    size: int

    @property
    def width(self) -> int:
        return math.prod(self.shape[1:])

    def tensor(self, name: str, origin: Rows) -> LazyTensor:
        return LazyTensor(self.shape, self.dtype, origin, frozenset({name}))


def header_length(first_bytes: bytes, file_size: int, label: str) -> int:
    if not 0 < (length := int.from_bytes(first_bytes, "little")) <= min(MAX_TEXT_BYTES, file_size - 8):
        raise _corrupt(label, "its header is too large")
    return length


def parse_header(text: bytes, file_size: int, label: str) -> dict[str, Entry]:
    """Returns the header's entries. Checks that they fill the file, as the library cannot for a file on the Hub."""
    start, entries = 8 + len(text), {}
    try:
        for name, stated in json.loads(text).items():
            if name == "__metadata__":
                continue
            if stated["dtype"] not in NAMES_BY_CODE:
                raise InputError(f"{label}: {name} has the type {stated['dtype']}. Use the model in full precision.")
            (first, last), shape = map(operator.index, stated["data_offsets"]), map(operator.index, stated["shape"])
            entries[name] = Entry(tuple(shape), named(NAMES_BY_CODE[stated["dtype"]]), start + first, last - first)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise _corrupt(label, summary_of(error)) from None
    for entry in sorted(entries.values(), key=lambda entry: (entry.offset, entry.size)):
        is_whole = entry.size == math.prod(entry.shape) * entry.dtype.itemsize and min(entry.shape, default=0) >= 0
        if entry.offset != start or not is_whole:
            raise _corrupt(label, "its offsets do not fit its shapes")
        start += entry.size
    if start != file_size:
        raise _corrupt(label, "its tensors do not fill it")
    return entries


def _corrupt(label: str, how: str) -> InputError:
    return InputError(f"{label} is truncated or corrupt ({how}). Fetch it again.")


@dataclass(frozen=True)
class InFile(Rows):
    """Rows that are contiguous in a file."""

    path: Path
    offset: int
    dtype: DType
    width: int

    def read(self, start: int, stop: int) -> Array:
        row_bytes = self.width * self.dtype.itemsize
        block = np.empty((stop - start) * row_bytes, np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset + start * row_bytes)
            if file.readinto(block.data) != block.size:
                raise InputError(f"{self.path} changed while it was being read. Run again once it is whole.")
        return block.view(self.dtype).reshape(stop - start, self.width)
