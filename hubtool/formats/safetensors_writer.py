"""Writes one safetensors file from lazy tensors, on every core.

The header is written by hand, because the library can neither stream nor order its metadata.
"""

import hashlib
import json
import threading
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from hubtool.runtime.cores import on_every_core
from hubtool.runtime.progress import Advance, step
from hubtool.runtime.resources import reserve_disk, reuse_freed_memory
from hubtool.tensors import lazy
from hubtool.tensors.dtypes import SAFETENSORS_CODES
from hubtool.tensors.lazy import LazyTensor, Tensors, raw_bytes

_FEW_BATCHES = 8
_MOST_BATCHES_BEHIND = 2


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
    return _file_size(header, tensors)


def _file_size(header: bytes, tensors: Tensors) -> int:
    return len(header) + sum(tensor.nbytes for tensor in tensors.values())


class _Block(NamedTuple):
    tensor: LazyTensor
    start: int
    stop: int

    def content(self) -> memoryview:
        rows = self.tensor.read_rows(self.start, self.stop)
        assert (rows.dtype, rows.shape) == (self.tensor.dtype, (self.stop - self.start, self.tensor.width))
        return raw_bytes(rows)


def _batches(tensors: Iterable[LazyTensor], offset: int) -> list[tuple[int, list[_Block]]]:
    """Cuts tensors into work for threads, each part with its place in the file. Small blocks go together."""
    batches: list[tuple[int, list[_Block]]] = []
    values_in_last = 0
    for tensor in tensors:
        for start, stop in tensor.spans():
            values = (stop - start) * tensor.width
            if not batches or values_in_last + values > lazy.BLOCK_ELEMENTS:
                batches.append((offset, []))
                values_in_last = 0
            batches[-1][1].append(_Block(tensor, start, stop))
            values_in_last += values
            offset += values * tensor.dtype.itemsize
    return batches


def write_shard(path: Path, tensors: Tensors, advance: Advance) -> str:
    """Returns the file's sha256. Each core makes blocks, and this thread hashes them in order.

    It writes them too while it keeps up, so that the others do not wait for their turn at the file. Once it falls
    behind, they write their own blocks in place.
    """
    names, header = order_and_header(tensors)
    batches = _batches((tensors[name] for name in names), len(header))
    if len(batches) <= _FEW_BATCHES:  # threads would read all of it at once, and a streamed source is cached in order
        batches = [(len(header), [block for _, blocks in batches for block in blocks])]
    digest, seeking, hashed = hashlib.sha256(header), threading.Lock(), 0

    def write_batch(index: int, contents: list[memoryview]) -> None:
        with seeking:
            file.seek(batches[index][0])
            file.writelines(contents)

    def make_batch(index: int) -> tuple[list[memoryview], bool]:
        contents = [block.content() for block in batches[index][1]]
        if is_written := index - hashed > _MOST_BATCHES_BEHIND:
            write_batch(index, contents)
        return contents, is_written

    reuse_freed_memory()
    with path.open("wb") as file, closing(on_every_core(make_batch, range(len(batches)))) as made:
        reserve_disk(file.fileno(), _file_size(header, tensors))
        advance(file.write(header))
        for contents, is_written in made:
            for content in contents:
                digest.update(content)
                advance(len(content))
            if not is_written:
                write_batch(hashed, contents)
            hashed += 1
    return digest.hexdigest()


def write_shard_in_worker(path: Path, tensors: Tensors) -> str:
    with step(f"Writing {path.name}") as advance:
        return write_shard(path, tensors, advance)
