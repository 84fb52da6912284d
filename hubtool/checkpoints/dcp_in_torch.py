"""In a worker: reads rows of a tensor through torch.distributed.checkpoint's own reader.

That reader unpickles `.metadata` unsafely, so it is given metadata that was unpickled with an allowlist. The list
includes torch's private `_StorageInfo`.
"""

import importlib
import io
import pickle
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from hubtool.checkpoints.stand_ins import stand_in_for
from hubtool.checkpoints.torch_pickle import as_rows
from hubtool.common.frameworks import torch
from hubtool.tensors.dtypes import SAFETENSORS_CODES
from hubtool.tensors.lazy import Array, Rows

_DCP = "torch.distributed.checkpoint"
_REAL = {
    f"{_DCP}.metadata": (
        "Metadata",
        "MetadataIndex",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
    ),
    f"{_DCP}.filesystem": ("_StorageInfo",),
    "torch": ("Size", *SAFETENSORS_CODES),
}


@dataclass(frozen=True)
class ThroughDcp(Rows):
    metadata_files: tuple[Path, ...]
    name: str

    def read(self, start: int, stop: int) -> Array:
        dcp, helpers = importlib.import_module(_DCP), importlib.import_module(f"{_DCP}.planner_helpers")
        metadata = _metadata(self.metadata_files, self.metadata_files[0].stat().st_mtime_ns)
        entry = metadata.state_dict_metadata[self.name]
        corner, sizes = [0] * len(entry.size), list(entry.size)
        if sizes:
            corner[0], sizes[0] = start, stop - start
        wanted = dcp.ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes))
        target = _Target(torch.empty(sizes, dtype=entry.properties.dtype))
        reader = dcp.FileSystemReader(self.metadata_files[0].parent)
        reader.set_up_storage_reader(metadata, True)
        items = helpers.create_read_items_for_chunk_list(self.name, entry, [wanted])
        reader.read_data(dcp.LoadPlan(items), target).wait()
        return as_rows(target.rows)


@dataclass(frozen=True)
class _Target:
    """A minimal load planner, which tells the reader where to put each chunk."""

    rows: Any

    def resolve_tensor(self, item: Any) -> Any:
        sides = zip(item.dest_offsets, item.lengths, strict=True)
        return self.rows[tuple(slice(first, first + length) for first, length in sides)]

    def commit_tensor(self, item: Any, tensor: Any) -> None:
        pass


class _Properties:
    """Takes the place of TensorProperties, whose state was a dictionary up to torch 2.2 and is now a tuple."""

    def __setstate__(self, state: Any) -> None:
        self.dtype = state["dtype"] if isinstance(state, dict) else state[0]


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _REAL.get(module, ()):
            return getattr(importlib.import_module(module), name)
        return _Properties if name == "TensorProperties" else stand_in_for(f"{module}.{name}")


@lru_cache(maxsize=1)
def _metadata(paths: tuple[Path, ...], changed_at: int) -> Any:
    """Returns the metadata, joined into one if each rank wrote its own."""
    whole, *others = (_MetadataUnpickler(io.BytesIO(path.read_bytes())).load() for path in paths)
    for other in others:
        for name, entry in other.state_dict_metadata.items():
            chunks = getattr(whole.state_dict_metadata.setdefault(name, entry), "chunks", [])
            chunks.extend([chunk for chunk in getattr(entry, "chunks", ()) if chunk not in chunks])
        whole.storage_data = other.storage_data | whole.storage_data
    return whole
