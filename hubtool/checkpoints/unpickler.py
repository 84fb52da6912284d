"""An unpickler that builds only plain data: each tensor becomes a place in a file, and each object a stand-in."""

import math
import pickle
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from hubtool.checkpoints.safetensors_reader import InFile
from hubtool.checkpoints.stand_ins import StandIn, fields_of, is_harmless, is_of_a_trainer, stand_in_for
from hubtool.tensors.dtypes import DType, is_known, named
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Shape

_STORAGE_TYPES = {
    "torch.DoubleStorage": "float64",
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.LongStorage": "int64",
    "torch.IntStorage": "int32",
    "torch.ShortStorage": "int16",
    "torch.CharStorage": "int8",
    "torch.ByteStorage": "uint8",
    "torch.BoolStorage": "bool",
    "torch.storage.UntypedStorage": "uint8",
}
_NOT_PLAIN = ("qtensor", "sparse", "Complex", "QInt", "QUInt", "_rebuild_meta_tensor")
DTENSOR_NAMES = ("torch.distributed.tensor.DTensor", "torch.distributed._tensor.api.DTensor")
_GETATTR = "builtins.getattr"


@dataclass(frozen=True)
class Unpickled:
    content: Any
    """Plain data, with a LazyTensor for each tensor and a StandIn for each other object."""
    stood_in: frozenset[str]
    excused: frozenset[str] = frozenset()
    """Names that are not harmless in general, but were in every use that this pickle made of them."""

    @property
    def foreign(self) -> list[str]:
        """The classes and functions that the pickle names and that are not known to be harmless."""
        return sorted(name for name in self.stood_in - self.excused if not is_harmless(name))


class Storage(NamedTuple):
    """Where a storage lies in a file. It is immutable, so a pickle cannot point it at another file."""

    path: Path
    offset: int
    size: int
    dtype: DType


class DataUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], locate: Callable[[str, DType, int], Storage] | None = None) -> None:
        super().__init__(file, encoding="utf-8", errors="replace")
        self._locate = locate
        self._stood_in: set[str] = set()
        self._excused = {_GETATTR}

    def read(self) -> Unpickled:
        return Unpickled(self.load(), frozenset(self._stood_in), frozenset(self._excused))

    def find_class(self, module: str, name: str) -> Any:
        # torch writes the pickle protocol of Python 2, and with it that version's names.
        module = {"__builtin__": "builtins", "torch.cuda": "torch"}.get(module, module)
        if module == "builtins":
            name = {"long": "int", "unicode": "str", "xrange": "range"}.get(name, name)
        full_name = f"{module}.{name}"
        if full_name in _BUILDERS:
            return _BUILDERS[full_name]
        if full_name in _STORAGE_TYPES:
            return _STORAGE_TYPES[full_name]
        if module == "torch" and is_known(name):
            return name
        if module.partition(".")[0] == "torch" and any(mark in name for mark in _NOT_PLAIN):
            raise NotPlain
        self._stood_in.add(full_name)
        return self._enum_member if full_name == _GETATTR else stand_in_for(full_name)

    def _enum_member(self, owner: Any, name: Any) -> StandIn:
        """Replaces `getattr`, through which Python 3.11.2 pickles an enum's member. Any other use is foreign."""
        is_known_class = isinstance(owner, type) and issubclass(owner, StandIn) and is_of_a_trainer(owner.name)
        if not is_known_class or not isinstance(name, str) or name.startswith("_"):
            self._excused.clear()
        return StandIn(name)

    def persistent_load(self, identity: Any) -> Any:
        if identity[0] == "module":  # the old format keeps a pickled model's source code this way
            return identity[1]
        _, type_name, key, _, count, *view = identity
        if self._locate is None or any(view):
            raise pickle.UnpicklingError
        dtype = named(type_name)
        return self._locate(key, dtype, count * dtype.itemsize)


class NotPlain(Exception):
    """A tensor is not a dense array of real numbers."""


class UnknownPlacement(Exception):
    """A DTensor is neither plainly sharded nor replicated."""


@dataclass(frozen=True)
class _Strided(Rows):
    """A view whose values are not in row order, such as a transposed or channels-last weight."""

    path: Path
    offset: int
    dtype: DType
    shape: Shape
    strides: Shape

    def read(self, start: int, stop: int) -> Array:
        mapped = np.memmap(self.path, np.uint8, "r")
        view: Array = np.ndarray(self.shape, self.dtype, mapped, self.offset, self.strides)
        return np.array(view[start:stop], order="C").reshape(stop - start, -1)


def _tensor(storage: Storage, first: int, shape: Shape, steps: Shape, *rest: Any) -> LazyTensor:
    """Replaces torch's `_rebuild_tensor`. `rest` is requires_grad, the hooks, and flags such as lazy negation."""
    if not isinstance(storage, Storage) or not all(type(n) is int and n >= 0 for n in (first, *shape, *steps)):
        raise pickle.UnpicklingError
    if any(rest[2:]):
        raise NotPlain
    shape, dtype = tuple(shape), storage.dtype
    last = first + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    if all(shape) and (last + 1) * dtype.itemsize > storage.size:
        raise EOFError("a tensor reaches past its storage")
    offset = storage.offset + first * dtype.itemsize
    if all(size == 1 or steps[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape)):
        return LazyTensor(shape, dtype, InFile(storage.path, offset, dtype, math.prod(shape[1:])))
    strides = tuple(step * dtype.itemsize for step in steps)
    return LazyTensor(shape, dtype, _Strided(storage.path, offset, dtype, shape, strides))


def _typed_tensor(storage: Storage, first: int, shape: Shape, steps: Shape, *rest: Any) -> LazyTensor:
    needs_gradients, hooks, type_name, *marks = rest
    if not is_known(type_name):
        raise NotPlain
    return _tensor(storage._replace(dtype=named(type_name)), first, shape, steps, needs_gradients, hooks, *marks)


@dataclass(frozen=True)
class Share(Rows):
    """One rank's part of a DTensor."""

    local: LazyTensor
    whole: Shape
    coordinate: tuple[int, ...]
    """The rank's place along each axis of the device mesh."""
    cuts: tuple[int | None, ...]
    """For each axis of the mesh, the tensor's axis that is cut along it, or None if the tensor is replicated."""

    def read(self, start: int, stop: int) -> Array:
        return self.local.read_rows(start, stop)


def _dtensor_shape(kind: Any, dtype: Any, shape: Shape, *rest: Any) -> Shape:
    if kind.name not in DTENSOR_NAMES:
        raise NotPlain
    return tuple(shape)


def _of_subclass(build: Callable[..., Any], kind: Any, arguments: tuple[Any, ...], state: Any) -> Any:
    built = build(*arguments)
    if build is not _dtensor_shape:
        return built
    fields = state[1] if isinstance(state, tuple) else state  # a class with slots keeps them second
    local, spec = fields["_local_tensor"], fields_of(fields["_spec"])
    cuts = tuple(_cut_axis(placement, len(built)) for placement in spec["placements"])
    if local.shape == built and all(axis is None for axis in cuts):
        return local
    coordinate = tuple(fields_of(spec["mesh"])["_coordinate_on_dim"])
    return LazyTensor(local.shape, local.dtype, Share(local, built, coordinate, cuts))


def _cut_axis(placement: StandIn, dimensions: int) -> int | None:
    kind = placement.name.rpartition(".")[2]
    if kind not in ("Shard", "Replicate"):
        raise UnknownPlacement(kind)
    return int(fields_of(placement)["dim"]) % dimensions if kind == "Shard" else None


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._tensor._rebuild_from_type_v2": _of_subclass,
    "torch._utils._rebuild_wrapper_subclass": _dtensor_shape,
}
