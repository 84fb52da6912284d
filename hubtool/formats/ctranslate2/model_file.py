"""Reads the tensors of a model.bin, for which CTranslate2 has no reader in Python."""

import math
from pathlib import Path
from typing import BinaryIO

from hubtool.checkpoints.safetensors_reader import InFile
from hubtool.common.errors import InputError
from hubtool.formats.files import FileContents
from hubtool.tensors.dtypes import named
from hubtool.tensors.lazy import LazyTensor

_VERSION = 6
_TYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")


def read_model(path: Path) -> dict[str, LazyTensor]:
    """Returns the tensors, with those that are only another name for one."""
    tensors = {}
    with path.open("rb") as file:
        if (version := _read_int(file, 4)) != _VERSION:
            raise InputError(
                f"{path} has CTranslate2's format {version}, and hubtool reads {_VERSION}. Upgrade hubtool."
            )
        _read_string(file), _read_int(file, 4)  # the kind of model, and its revision
        for _ in range(_read_int(file, 4)):
            name = _read_string(file)
            shape = tuple(_read_int(file, 4) for _ in range(_read_int(file, 1)))
            dtype, size = named(_TYPES[_read_int(file, 1)]), _read_int(file, 4)
            tensors[name] = LazyTensor(shape, dtype, InFile(path, file.tell(), dtype, math.prod(shape[1:])))
            file.seek(size, 1)
        for _ in range(_read_int(file, 4)):
            alias, original = _read_string(file), _read_string(file)
            tensors[alias] = tensors[original]
    return tensors


def read_contents(path: Path) -> FileContents:
    try:
        return FileContents(read_model(path))
    except (ValueError, LookupError):
        raise InputError(f"{path} is not a whole model of CTranslate2's. Fetch it again.") from None


def _read_int(file: BinaryIO, size: int) -> int:
    raw = file.read(size)
    if len(raw) < size:
        raise ValueError("the file is cut short")
    return int.from_bytes(raw, "little")


def _read_string(file: BinaryIO) -> str:
    return file.read(_read_int(file, 2)).removesuffix(b"\0").decode()
