"""Streams lazy tensors into safetensors shards, hashing on the way.

The header is written by hand because the library can neither stream nor order its metadata.
"""

import hashlib
import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory

from hubtool.runtime.files import json_bytes
from hubtool.runtime.ordering import natural_order
from hubtool.runtime.progress import Advance
from hubtool.tensors.dtypes import SAFETENSORS_CODES
from hubtool.tensors.lazy import Tensors, raw_bytes

INDEX_NAME = "model.safetensors.index.json"
_BLOCKS_IN_FLIGHT = 8


def assign_shards(tensors: Tensors, max_shard_bytes: int) -> dict[str, list[str]]:
    """The tensors of each file, in an order that does not depend on the source's."""
    ordered = {name: tensors[name] for name in sorted(tensors, key=natural_order)}
    split = split_state_dict_into_shards_factory(
        ordered,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_bytes,
    )
    return dict(split.filename_to_tensors)


def write_weights(folder: Path, tensors: Tensors, max_shard_bytes: int, advance: Advance) -> dict[str, str]:
    """Writes the shards and, for more than one, their index. Returns each file's sha256."""
    return dict(write_each(folder, tensors, max_shard_bytes, advance))


def write_each(folder: Path, tensors: Tensors, max_shard_bytes: int, advance: Advance) -> Iterator[tuple[str, str]]:
    """Yields each file's name and sha256, and starts the next file only when it is asked for."""
    shards = assign_shards(tensors, max_shard_bytes)
    for file, names in shards.items():
        yield file, _write_hashed(folder / file, _shard_bytes({name: tensors[name] for name in names}, advance))
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {name: file for file, names in shards.items() for name in names},
        }
        yield INDEX_NAME, _write_hashed(folder / INDEX_NAME, iter([memoryview(json_bytes(index))]))


def shard_size(tensors: Tensors) -> int:
    return len(_layout(tensors)[1]) + sum(tensor.nbytes for tensor in tensors.values())


def _layout(tensors: Tensors) -> tuple[list[str], bytes]:
    """The order of the tensors, and all that comes before them."""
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


def _shard_bytes(tensors: Tensors, advance: Advance) -> Iterator[memoryview]:
    names, header = _layout(tensors)
    yield memoryview(header)
    for name in names:
        tensor = tensors[name]
        for (start, stop), block in zip(tensor.spans(), tensor.blocks(), strict=True):
            assert (block.dtype, block.shape) == (tensor.dtype, (stop - start, tensor.width)), name
            yield raw_bytes(block)
            advance(block.nbytes)


def _write_hashed(path: Path, chunks: Iterator[memoryview]) -> str:
    """Making the next chunks, hashing and writing all overlap: each releases the interpreter's lock."""
    digest = hashlib.sha256()
    # Once glibc has freed this much at once, it reuses freed blocks and stops faulting in fresh pages for each.
    np.empty(16 << 20, np.uint8)
    pending: deque[Future[object]] = deque()
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher, ThreadPoolExecutor(1) as writer:
        for chunk in chunks:
            pending.extend((hasher.submit(digest.update, chunk), writer.submit(file.write, chunk)))
            while len(pending) > 2 * _BLOCKS_IN_FLIGHT:
                pending.popleft().result()
        for future in pending:
            future.result()
    return digest.hexdigest()
