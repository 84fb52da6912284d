"""Reads the tensors of a model.bin by offset. CTranslate2 has no reader of its own in Python."""

import math
from pathlib import Path
from typing import BinaryIO

from hubtool.checkpoints.safetensors_reader import InFile
from hubtool.runtime.errors import InputError
from hubtool.tensors.dtypes import named
from hubtool.tensors.lazy import LazyTensor

_VERSION = 6
_TYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")


def read_model(path: Path) -> dict[str, LazyTensor]:
    """A tensor that is stored once for several names is given under each."""
    tensors = {}
    with path.open("rb") as file:
        if (version := _number(file, 4)) != _VERSION:
            raise InputError(
                f"{path} has CTranslate2's format {version}, and hubtool reads {_VERSION}. Upgrade hubtool."
            )
        _name(file), _number(file, 4)  # the kind of model, and its revision
        for _ in range(_number(file, 4)):
            name = _name(file)
            shape = tuple(_number(file, 4) for _ in range(_number(file, 1)))
            dtype, size = named(_TYPES[_number(file, 1)]), _number(file, 4)
            tensors[name] = LazyTensor(shape, dtype, InFile(path, file.tell(), dtype, math.prod(shape[1:])))
            file.seek(size, 1)
        for _ in range(_number(file, 4)):
            alias, original = _name(file), _name(file)
            tensors[alias] = tensors[original]
    return tensors


def _number(file: BinaryIO, size: int) -> int:
    return int.from_bytes(file.read(size), "little")


def _name(file: BinaryIO) -> str:
    return file.read(_number(file, 2)).removesuffix(b"\0").decode()
