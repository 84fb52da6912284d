"""Reads safetensors by offset. The library's reader maps the file, which would make memory grow with the model."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from hubtool.runtime.errors import InputError, summary_of
from hubtool.runtime.files import MAX_TEXT_BYTES, refuse_lfs_pointer
from hubtool.runtime.memory import memory_for
from hubtool.tensors.dtypes import NAMES_BY_CODE, DType, named
from hubtool.tensors.lazy import Array, LazyTensor, Rows

# What the library may take to parse each byte of a header.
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
        raise InputError(f"{path} is truncated or corrupt ({summary_of(error)}). Fetch it again.") from None
    with path.open("rb") as file:
        file.seek(8)
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in NAMES_BY_CODE:
            raise InputError(f"{path}: {name} has the type {entry['dtype']}. Use the model in full precision.")
        dtype, shape = named(NAMES_BY_CODE[entry["dtype"]]), tuple(entry["shape"])
        place = InFile(path, 8 + length + entry["data_offsets"][0], dtype, math.prod(shape[1:]))
        tensors[name] = LazyTensor(shape, dtype, place, frozenset({name}))
    return tensors


@dataclass(frozen=True)
class InFile(Rows):
    """Rows that lie one after another in a file."""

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
