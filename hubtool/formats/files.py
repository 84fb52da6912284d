"""The files of a release: as they are planned, as they are written, and as they are found for verifying."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hubtool.common.progress import Advance
from hubtool.release.manifest import FileRecord
from hubtool.streaming.disk_plan import SizedFile
from hubtool.tensors.lazy import LazyTensor, Tensors


@dataclass(frozen=True)
class WrittenFile:
    record: FileRecord
    tools: Mapping[str, str] = field(default_factory=dict)
    """The version of each other program that wrote its bytes."""


@dataclass(frozen=True)
class DroppedFile:
    """What verifying needs of a file that is about to be sent and deleted."""

    tensors: Tensors
    note: object = None
    """Anything else, for the exporter's `verify`."""


@dataclass(frozen=True, kw_only=True)
class PlannedFile(SizedFile):
    """A file of the release, before it is written."""

    write: Callable[[Path, Advance], WrittenFile]
    """Takes the file's path, and a function that counts the bytes written."""
    tensors: Tensors = field(default_factory=dict)
    """The tensors that `write` reads in this process, block by block."""
    is_independent: bool = False
    """Whether `write` may run in any thread, at the same time as other files'."""
    keep_for_verifying: Callable[[Path], DroppedFile] | None = None


@dataclass(frozen=True)
class StoredFiles:
    """The files that an exporter verifies."""

    folder: Path
    remote: Mapping[str, Tensors] = field(default_factory=dict)
    """The tensors of each file that is on the Hub, and not in the folder."""
    is_foreign: bool = False
    """Whether another tool made the files. If so, what they lack of the source is a warning, not a failure."""
    file: str | None = None
    """The one file to verify, for a format in which a file is a whole model."""
    notes: Mapping[str, object] = field(default_factory=dict)
    """The note that was kept of each deleted file."""


@dataclass(frozen=True, kw_only=True)
class Dequantized(LazyTensor):
    """The float32 values of a tensor that its file holds in quantized blocks."""

    quant_type: str
    stored_bytes: int


@dataclass(frozen=True)
class FileContents:
    """What `inspect` and `diff` show of one weights file."""

    tensors: Tensors
    settings: dict[str, Any] = field(default_factory=dict)
    """What its header says, in a format that has no config file."""


def small_file(name: str, content: bytes) -> PlannedFile:
    def write(path: Path, advance: Advance) -> WrittenFile:
        advance(path.write_bytes(content))
        return WrittenFile(FileRecord(size=len(content), sha256=hashlib.sha256(content).hexdigest()))

    return PlannedFile(name=name, size=len(content), write=write)
