"""In a worker: reads and writes through torch and safetensors, which share no offset or stride with our readers."""

import math
import threading
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hubtool.checkpoints.pickle_reader import unpickle
from hubtool.checkpoints.stand_ins import stand_in_for
from hubtool.checkpoints.state_dicts import Keys, entry_at, find_state_dicts
from hubtool.checkpoints.unpickler import DTENSOR_NAMES
from hubtool.common.errors import InputError, first_few, summary_of
from hubtool.common.frameworks import torch
from hubtool.tensors.dtypes import named
from hubtool.tensors.lazy import Array, LazyTensor, Rows

# Pages of a mapped file count as our memory until it is closed, so it is opened afresh after this many bytes.
_REMAP_AFTER_BYTES = 256 << 20


def torch_load(path: Path) -> Any:
    saved = unpickle(path)
    if saved.foreign:
        raise InputError(f"{path} refers to {first_few(saved.foreign)}, and loading that runs code. Do not use it.")
    stand_ins = [(_dtensor_stand_in() if n in DTENSOR_NAMES else stand_in_for(n), n) for n in saved.stood_in]
    # Importing torch.distributed allows its real classes, which would compete with the stand-ins.
    allowed_before = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        raise InputError(
            f"torch's safe reader cannot open {path} ({summary_of(error.__context__ or error, 160)}). "
            'Save the weights alone: torch.save(model.state_dict(), "weights.pth")'
        ) from None
    finally:
        torch.serialization.add_safe_globals(allowed_before)


def _dtensor_stand_in() -> type:
    """Returns a class that torch can rebuild a DTensor as, with no process group. It only holds `_local_tensor`."""
    return type("DTensor", (torch.Tensor,), {"__torch_dispatch__": classmethod(lambda *_: NotImplemented)})


def load_any(path: Path) -> dict[str, Any]:
    """Returns the tensors of one file, read by its format's own library."""
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return dict(load_file(path))
    keys = find_state_dicts(unpickle(path), path).usual
    return {
        str(name): value.detach() for name, value in entry_at(torch_load(path), keys).items() if torch.is_tensor(value)
    }


def save_as_pickle(shards: list[Path], target: Path) -> None:
    """Writes the tensors of all `shards` as one state dict."""
    torch.save({name: tensor for shard in shards for name, tensor in load_any(shard).items()}, target)


def as_rows(tensor: Any) -> Array:
    """Returns a copy of a torch tensor as a matrix whose rows are its first axis."""
    tensor = torch.atleast_1d(tensor.detach())
    values = tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8).numpy()
    matrix: Array = values.view(named(str(tensor.dtype).removeprefix("torch.")))
    return matrix.reshape(len(tensor), math.prod(tensor.shape[1:]))


def through_torch(path: Path, content: Any, keys: Keys = ()) -> Any:
    """Returns a copy of a pickle's content in which each tensor gets its values from `torch.load`."""
    if isinstance(content, LazyTensor):
        return replace(content, origin=_ThroughTorch(path, keys))
    if isinstance(content, dict):
        return {key: through_torch(path, value, (*keys, key)) for key, value in content.items()}
    if isinstance(content, list):
        return [through_torch(path, value, (*keys, index)) for index, value in enumerate(content)]
    return content


def through_safetensors(path: Path, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    return {name: replace(tensor, origin=_ThroughSafetensors(path, name)) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class _ThroughSafetensors(Rows):
    path: Path
    name: str

    def read(self, start: int, stop: int) -> Array:
        from safetensors import safe_open

        with safe_open(self.path, "pt") as file:
            view = file.get_slice(self.name)
            return as_rows(view[start:stop] if view.get_shape() else file.get_tensor(self.name))


class _OpenFiles:
    def __init__(self) -> None:
        self._contents: dict[Path, Any] = {}
        self._bytes_held = 0
        self._lock = threading.Lock()

    def rows(self, path: Path, keys: Keys, start: int, stop: int) -> Array:
        with self._lock:
            is_mapped = zipfile.is_zipfile(path)  # torch reads its old format whole, so one such file is open at most
            if (is_mapped and self._bytes_held > _REMAP_AFTER_BYTES) or (not is_mapped and path not in self._contents):
                self.close()
            if path not in self._contents:
                self._contents[path] = torch_load(path)
            saved = entry_at(self._contents[path], keys)
            rows = as_rows(torch.atleast_1d(getattr(saved, "_local_tensor", saved))[start:stop])
            self._bytes_held += rows.nbytes
            return rows

    def close(self) -> None:
        self._contents.clear()
        self._bytes_held = 0


OPEN_FILES = _OpenFiles()


@dataclass(frozen=True)
class _ThroughTorch(Rows):
    path: Path
    keys: Keys

    def read(self, start: int, stop: int) -> Array:
        return OPEN_FILES.rows(self.path, self.keys, start, stop)
