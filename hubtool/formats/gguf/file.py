"""Reads and writes a GGUF file by offset.

The library writes only the header. Its writer wants each tensor whole, and its reader maps the file and makes an array
for each token, so with either one memory would grow with the model.
"""

import hashlib
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import gguf
from gguf import GGUFValueType as Kind

from hubtool.checkpoints.safetensors_reader import InFile
from hubtool.common.errors import InputError, summary_of
from hubtool.common.files import refuse_lfs_pointer
from hubtool.common.progress import Advance
from hubtool.formats.files import FileContents
from hubtool.formats.gguf.tensor_types import StoredTensor, TensorType, content_layout, values_of
from hubtool.tensors.lazy import LazyTensor, Shape, raw_bytes

Metadata = Mapping[str, gguf.GGUFValue]
_VERSIONS = (2, 3)

ARCHITECTURE, FILE_TYPE = gguf.Keys.General.ARCHITECTURE, gguf.Keys.General.FILE_TYPE
_STRUCT_CODES = {
    Kind.UINT8: "B",
    Kind.INT8: "b",
    Kind.UINT16: "H",
    Kind.INT16: "h",
    Kind.UINT32: "I",
    Kind.INT32: "i",
    Kind.UINT64: "Q",
    Kind.INT64: "q",
    Kind.FLOAT32: "f",
    Kind.FLOAT64: "d",
    Kind.BOOL: "?",
}
_LARGEST_HEADER_BYTES = 200_000_000
_LONGEST_LIST_SHOWN = 16


@dataclass(frozen=True)
class Contents:
    metadata: Metadata
    tensors: Mapping[str, StoredTensor]
    fixed: frozenset[str] | None = None
    """The tensors that keep their type in a file of any type, if llama.cpp's converter has said which."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.content.nbytes for tensor in self.tensors.values())

    def with_settings(self, changes: Mapping[str, object]) -> "Contents":
        """Returns the contents with new values for those of the keys that they have."""
        changed = {key: replace(entry, value=changes[key]) for key, entry in self.metadata.items() if key in changes}
        return replace(self, metadata={**self.metadata, **changed})

    def setting(self, key: str) -> object:
        return self.metadata[key].value if key in self.metadata else None


def write_gguf(path: Path, contents: Contents, advance: Advance) -> None:
    writer = gguf.GGUFWriter(path, str(contents.setting(ARCHITECTURE)))
    for key, entry in contents.metadata.items():
        if key not in (ARCHITECTURE, gguf.Keys.General.ALIGNMENT):  # the writer has its own
            writer.add_key_value(key, entry.value, entry.type, entry.sub_type)
    for name, tensor in contents.tensors.items():
        content = tensor.content
        writer.add_tensor_info(
            name, (*tensor.shape[:-1], content.shape[-1]), content.dtype, content.nbytes, tensor.tensor_type
        )
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:
        writer.write_padding(file, file.tell())
        for tensor in contents.tensors.values():
            for block in tensor.content.blocks():
                file.write(raw_bytes(block))
                advance(block.nbytes)
            writer.write_padding(file, tensor.content.nbytes)


def as_part(whole: Contents, groups: Sequence[Sequence[str]], index: int) -> Contents:
    """Returns one file of a model that is split into `groups` of tensors. The first has the header."""
    if len(groups) == 1:
        return whole
    first = whole.metadata if index == 0 else {ARCHITECTURE: whole.metadata[ARCHITECTURE]}
    marks = {
        gguf.Keys.Split.LLM_KV_SPLIT_NO: gguf.GGUFValue(index, Kind.UINT16),
        gguf.Keys.Split.LLM_KV_SPLIT_COUNT: gguf.GGUFValue(len(groups), Kind.UINT16),
        gguf.Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT: gguf.GGUFValue(len(whole.tensors), Kind.INT32),
    }
    return Contents({**first, **marks}, {name: whole.tensors[name] for name in groups[index]})


def joined_parts(parts: Sequence[Contents]) -> Contents:
    """Returns the model that `as_part` split. Raises unless each part has the marks that llama.cpp looks for."""
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    whole = Contents({key: entry for key, entry in parts[0].metadata.items() if not key.startswith("split.")}, tensors)
    for index, part in enumerate(parts):
        marks = [part.setting(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if marks != [index, len(parts), len(tensors)] and (len(parts) > 1 or marks[1] not in (None, 0, 1)):
            raise InputError(
                f"This file is not part {index + 1} of {len(parts)} of a split model. Put all the parts in one "
                "folder, and pass the first."
            )
    return whole


def _squeezed(shape: Shape) -> Shape:
    """Returns the shape without leading ones, which mean nothing to llama.cpp, and which llama-quantize drops."""
    return _squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape


def read_gguf(path: Path) -> Contents:
    refuse_lfs_pointer(path)
    try:
        with path.open("rb") as file:
            return _read(path, _Header(file))
    except (ValueError, KeyError, IndexError, ZeroDivisionError, struct.error) as error:
        raise InputError(
            f"{path} is not a whole GGUF file of a kind that hubtool reads ({summary_of(error)}). "
            "Fetch it again, or upgrade the gguf package if it is of a new type."
        ) from None


def read_contents(path: Path) -> FileContents:
    contents = read_gguf(path)
    settings = {key: _in_brief(entry.value) for key, entry in contents.metadata.items() if not key.startswith("split.")}
    return FileContents({name: values_of(tensor) for name, tensor in contents.tensors.items()}, settings)


def _in_brief(value: object) -> object:
    """A vocabulary is too long to show, and its hash tells whether it has changed."""
    if isinstance(value, list) and len(value) > _LONGEST_LIST_SHOWN:
        return f"{len(value):,} values, sha256 {hashlib.sha256(ascii(value).encode()).hexdigest()[:16]}"
    return value


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self.file = file

    def take(self, count: int) -> bytes:
        if count > _LARGEST_HEADER_BYTES or len(taken := self.file.read(count)) < count:
            raise ValueError("its header is cut short")
        return taken

    def numbers(self, kind: Kind, count: int) -> list[Any]:
        code = _STRUCT_CODES[kind]
        return list(struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(code))))

    def count(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self) -> str | bytes:
        raw = self.take(self.count(8))
        try:
            return raw.decode()
        except UnicodeDecodeError:  # some vocabularies hold parts of characters
            return raw

    def values(self, kind: Kind, count: int) -> list[Any]:
        return [self.text() for _ in range(count)] if kind == Kind.STRING else self.numbers(kind, count)

    def entry(self) -> gguf.GGUFValue:
        if (kind := Kind(self.count(4))) != Kind.ARRAY:
            return gguf.GGUFValue(self.values(kind, 1)[0], kind)
        items = Kind(self.count(4))
        return gguf.GGUFValue(self.values(items, self.count(8)), kind, items)


def _read(path: Path, header: _Header) -> Contents:
    if header.count(4) != gguf.GGUF_MAGIC or header.count(4) not in _VERSIONS:
        raise ValueError("it does not start as one")
    tensor_count, key_count = header.count(8), header.count(8)
    entries = {str(header.text()): header.entry() for _ in range(key_count)}
    metadata = {key: entry for key, entry in entries.items() if entry.value != []}  # an empty list cannot be written
    places = {}
    for _ in range(tensor_count):
        name = str(header.text())
        shape = tuple(reversed(header.numbers(Kind.UINT64, header.count(4))))
        places[name] = _squeezed(shape), TensorType(header.count(4)), header.count(8)
    stated = metadata.get(gguf.Keys.General.ALIGNMENT)
    start = gguf.GGUFWriter.ggml_pad(header.file.tell(), int(stated.value) if stated else gguf.GGUF_DEFAULT_ALIGNMENT)
    tensors, size = {}, path.stat().st_size
    for name, (shape, tensor_type, offset) in places.items():
        layout, dtype = content_layout(shape, tensor_type)
        content = LazyTensor(layout, dtype, InFile(path, start + offset, dtype, math.prod(layout[1:])))
        if start + offset + content.nbytes > size:
            raise ValueError(f"it ends before {name} does")
        tensors[name] = StoredTensor(shape, tensor_type, content)
    return Contents(metadata, tensors)
