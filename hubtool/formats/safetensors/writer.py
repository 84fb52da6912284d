"""Writes one safetensors file from lazy tensors, on every core.

The header is written by hand, because the library can neither stream nor order its metadata.
"""

import hashlib
import json
from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from hubtool.common.cores import on_every_core
from hubtool.common.progress import Advance, step
from hubtool.tensors import lazy
from hubtool.tensors.dtypes import SAFETENSORS_CODES
from hubtool.tensors.lazy import LazyTensor, Tensors, raw_bytes

_FEW_BATCHES = 8


def order_and_header(tensors: Tensors) -> tuple[list[str], bytes]:
    """Returns the tensors' names in file order, and the header's bytes."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # widest first keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": SAFETENSORS_CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return names, len(text).to_bytes(8, "little") + text


def shard_size(tensors: Tensors) -> int:
    _, header = order_and_header(tensors)
    return len(header) + sum(tensor.nbytes for tensor in tensors.values())


class _Block(NamedTuple):
    tensor: LazyTensor
    start: int
    stop: int

    def content(self) -> memoryview:
        rows = self.tensor.read_rows(self.start, self.stop)
        assert (rows.dtype, rows.shape) == (self.tensor.dtype, (self.stop - self.start, self.tensor.width))
        return raw_bytes(rows)


def _batches(tensors: Iterable[LazyTensor]) -> list[list[_Block]]:
    """Cuts tensors into work for threads. Small blocks go together."""
    batches: list[list[_Block]] = []
    values_in_last = 0
    for tensor in tensors:
        for start, stop in tensor.spans():
            values = (stop - start) * tensor.width
            if not batches or values_in_last + values > lazy.BLOCK_ELEMENTS:
                batches.append([])
                values_in_last = 0
            batches[-1].append(_Block(tensor, start, stop))
            values_in_last += values
    return batches


def write_shard(path: Path, tensors: Tensors, advance: Advance) -> str:
    """Returns the file's sha256. Each core makes blocks, and this thread hashes and writes them in order."""
    names, header = order_and_header(tensors)
    batches = _batches(tensors[name] for name in names)
    if len(batches) <= _FEW_BATCHES:  # threads would read all of it at once, and a streamed source is cached in order
        batches = [[block for batch in batches for block in batch]]
    digest = hashlib.sha256(header)
    made = on_every_core(lambda batch: [block.content() for block in batch], batches)
    with path.open("wb") as file, closing(made):
        advance(file.write(header))
        for content in chain.from_iterable(made):
            digest.update(content)
            advance(file.write(content))
    return digest.hexdigest()


def write_shard_in_worker(path: Path, tensors: Tensors) -> str:
    with step(f"Writing {path.name}") as advance:
        return write_shard(path, tensors, advance)
