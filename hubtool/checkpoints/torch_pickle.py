"""Reads and writes torch's own files, through torch in a worker. Only tensors and plain data are unpickled."""

import argparse
import math
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from hubtool.runtime import extras
from hubtool.runtime.errors import InputError, first_few, summary_of
from hubtool.runtime.files import refuse_lfs_pointer
from hubtool.runtime.frameworks import torch
from hubtool.runtime.progress import log
from hubtool.runtime.workers import TORCH
from hubtool.tensors.dtypes import is_known, named
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Shape

SUFFIXES = (".bin", ".pt", ".pth", ".pth.tar", ".ckpt")
_WRAPPER_KEYS = ("state_dict", "model", "model_state_dict", "net")
# Pages of a mapped file count as our memory until it is closed, so it is opened afresh after this many bytes.
_REMAP_AFTER_BYTES = 128 << 20


def read_torch_pickle(path: Path) -> dict[str, LazyTensor]:
    refuse_lfs_pointer(path)
    extras.require("torch", ("torch",), f"Reading the torch pickle {path.name}")
    listing, passed_over = TORCH.call(_list_tensors, path)
    if passed_over:
        log.warning(f"{path.name} also holds weights under {first_few(passed_over)}. To use those, save them alone.")
    return {
        name: LazyTensor(shape, named(dtype), _InPickle(path, name), frozenset({name}))
        for name, (shape, dtype) in listing.items()
    }


@dataclass(frozen=True)
class _InPickle(Rows):
    path: Path
    name: str

    def read(self, start: int, stop: int) -> Array:
        return TORCH.call(_read_rows, self.path, self.name, start, stop)


def _load_state_dict(path: Path) -> tuple[dict[str, Any], list[str]]:
    """In a worker: the file's tensors, from its top or from under a usual key, and the keys of other sets of them."""
    # Training scripts store their arguments and numpy scores beside the weights. Rebuilding these runs no code.
    numpy_scalar = np.float64(0).__reduce__()[0]
    harmless = [argparse.Namespace, np.dtype, numpy_scalar, (numpy_scalar, "numpy.core.multiarray.scalar")]
    harmless += [type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")]
    try:
        with torch.serialization.safe_globals(harmless):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        raise _unreadable(path, error) from None
    if isinstance(content, Mapping):
        if not content:
            return {}, []
        for candidate in (content, *(content.get(key) for key in _WRAPPER_KEYS)):
            if _is_state_dict(candidate):
                others = [str(k) for k, value in content.items() if _is_state_dict(value) and value is not candidate]
                return {str(name): tensor.detach() for name, tensor in candidate.items()}, others
    raise InputError(
        f"{path} holds no state dict, at its top or under {', '.join(_WRAPPER_KEYS)}. "
        'Save one with: torch.save(model.state_dict(), "weights.pth")'
    )


def _is_state_dict(value: Any) -> TypeGuard[Mapping[object, Any]]:
    return isinstance(value, Mapping) and bool(value) and all(map(torch.is_tensor, value.values()))


def _unreadable(path: Path, error: Exception) -> InputError:
    if (isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)) or "TorchScript" in str(error):
        return InputError(
            f"{path} holds a whole pickled model or other objects, and loading those runs code. If you trust it, "
            f'resave its weights: torch.save(torch.load({str(path)!r}, weights_only=False).state_dict(), "weights.pth")'
        )
    cause = "not a torch file" if isinstance(error, pickle.UnpicklingError) else summary_of(error, 100)
    return InputError(f"{path} is truncated or corrupt ({cause}). Fetch or save it again.")


@dataclass
class _OpenFile:
    path: Path
    tensors: dict[str, Any]
    passed_over: list[str]
    mapped: bool
    bytes_read: int = 0


_open: list[_OpenFile] = []


def _reopen(path: Path) -> _OpenFile:
    _open.clear()
    _open.append(_OpenFile(path, *_load_state_dict(path), zipfile.is_zipfile(path)))
    return _open[0]


def _list_tensors(path: Path) -> tuple[dict[str, tuple[Shape, str]], list[str]]:
    listing, opened = {}, _reopen(path)
    for name, tensor in opened.tensors.items():
        dtype = str(tensor.dtype).removeprefix("torch.")
        if not is_known(dtype) or tensor.layout != torch.strided:
            raise InputError(f"{path}: {name} is quantized, sparse or complex ({dtype}). Save it as plain floats.")
        listing[name] = (tuple(tensor.shape), dtype)
    return listing, opened.passed_over


def _read_rows(path: Path, name: str, start: int, stop: int) -> Array:
    if not _open or _open[0].path != path or (_open[0].mapped and _open[0].bytes_read > _REMAP_AFTER_BYTES):
        _reopen(path)
    tensor = torch.atleast_1d(_open[0].tensors[name])
    rows = tensor[start:stop].clone(memory_format=torch.contiguous_format).reshape(-1)
    _open[0].bytes_read += rows.nbytes
    block = rows.view(torch.uint8).numpy().view(named(str(tensor.dtype).removeprefix("torch.")))
    return np.asarray(block.reshape(stop - start, math.prod(tensor.shape[1:])))


def load_any(path: Path) -> dict[str, Any]:
    """In a worker: the tensors of one file, through the library that owns its format."""
    if path.suffix == ".safetensors":
        from safetensors.torch import load_file

        return dict(load_file(path))
    return _load_state_dict(path)[0]


def save_as_pickle(shards: list[Path], target: Path) -> None:
    """In a worker: writes the tensors of all `shards` as one state dict."""
    torch.save({name: tensor for shard in shards for name, tensor in load_any(shard).items()}, target)
