"""Streams a model into a GGUF file. The library writes the header; it would want each tensor whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import gguf

from hubtool.formats.gguf.encodings import Stored
from hubtool.runtime.progress import Advance
from hubtool.tensors.lazy import raw_bytes

Metadata = Mapping[str, gguf.GGUFValue]


@dataclass(frozen=True)
class Contents:
    metadata: Metadata
    tensors: Mapping[str, Stored]

    @property
    def nbytes(self) -> int:
        return sum(tensor.content.nbytes for tensor in self.tensors.values())

    def setting(self, key: str) -> object:
        return self.metadata[key].value if key in self.metadata else None


def write_gguf(path: Path, contents: Contents, advance: Advance) -> None:
    writer = gguf.GGUFWriter(path, str(contents.setting(gguf.Keys.General.ARCHITECTURE)))
    for key, entry in contents.metadata.items():
        if key not in (gguf.Keys.General.ARCHITECTURE, gguf.Keys.General.ALIGNMENT):  # the writer has its own
            writer.add_key_value(key, entry.value, entry.type, entry.sub_type)
    for name, tensor in contents.tensors.items():
        content = tensor.content
        writer.add_tensor_info(name, content.shape, content.dtype, content.nbytes, tensor.encoding)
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
