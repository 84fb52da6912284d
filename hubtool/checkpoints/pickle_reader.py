"""Reads the two layouts of `torch.save` by offset, without torch."""

import io
import pickle
import struct
import tarfile
import zipfile
from pathlib import Path
from typing import IO, Any

from hubtool.checkpoints.unpickler import DataUnpickler, NotPlain, Storage, UnknownPlacement, Unpickled
from hubtool.common.errors import InputError, summary_of
from hubtool.common.files import refuse_lfs_pointer
from hubtool.tensors.dtypes import DType

SUFFIXES = (".bin", ".pt", ".pth", ".pth.tar", ".ckpt")
_OLD_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C


def unpickle(path: Path, part: tuple[int, int] | None = None) -> Unpickled:
    """Reads what `torch.save` wrote to a file, or to the `part` of the file given as (offset, length)."""
    refuse_lfs_pointer(path)
    start, length = part or (0, path.stat().st_size)
    with path.open("rb", buffering=0) as whole, io.BufferedReader(_FileRange(whole, start, length)) as file:
        try:
            read = _read_zip if file.peek(2)[:2] == b"PK" else _read_old_format
            return read(file, path, start, length)
        except InputError:
            raise
        except NotPlain:
            raise InputError(
                f"{path} holds tensors that are quantized, sparse, complex or empty. Save the model as plain floats."
            ) from None
        except UnknownPlacement as error:
            raise InputError(
                f"{path} holds DTensors placed as {error}, which hubtool cannot join. Save the model with "
                "torch.distributed.checkpoint."
            ) from None
        except Exception as error:  # a damaged pickle can raise anything
            if not part and tarfile.is_tarfile(path):
                raise _needs_resaving(path, "is in the tar format of early torch") from None
            cause = "not a torch file" if isinstance(error, pickle.UnpicklingError) else summary_of(error, 100)
            raise InputError(f"{path} is truncated or corrupt ({cause}). Fetch or save it again.") from None


def _needs_resaving(path: Path, fault: str) -> InputError:
    return InputError(
        f"{path} {fault}. If you trust it, resave it: "
        f'torch.save(torch.load({str(path)!r}, map_location="cpu", weights_only=False), "weights.pth")'
    )


def _read_zip(file: IO[bytes], path: Path, start: int, length: int) -> Unpickled:
    archive = zipfile.ZipFile(file)
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "constants.pkl" in entries:
        raise InputError(
            f"{path} is TorchScript, and loading that runs code. If you trust it, resave its weights: "
            f'torch.save(torch.jit.load({str(path)!r}, map_location="cpu").state_dict(), "weights.pth")'
        )
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
        raise _needs_resaving(path, "was compressed after torch saved it")

    def offset_of(entry: zipfile.ZipInfo, size: int) -> int:
        file.seek(entry.header_offset)
        mark, name_length, extra_length = struct.unpack("<4s22xHH", file.read(30))
        offset: int = file.tell() + name_length + extra_length
        if mark != b"PK\x03\x04" or size > entry.file_size or offset + size > length:
            raise EOFError(f"{entry.filename} is cut short")
        return offset

    def content_of(entry: zipfile.ZipInfo) -> bytes:
        if entry.CRC:
            return archive.read(entry)
        file.seek(offset_of(entry, entry.file_size))  # torch can be told to write no CRCs
        return file.read(entry.file_size)

    def locate(key: str, dtype: DType, size: int) -> Storage:
        return Storage(path, start + offset_of(entries[f"data/{key}"], size), size, dtype)

    if "byteorder" in entries and content_of(entries["byteorder"]) != b"little":
        raise _needs_resaving(path, "comes from a big-endian machine")
    return DataUnpickler(io.BytesIO(content_of(entries["data.pkl"])), locate).read()


def _read_old_format(file: IO[bytes], path: Path, start: int, length: int) -> Unpickled:
    """Reads five pickles, then each storage after its length. The fourth is read twice, first for storage sizes."""
    if DataUnpickler(file).load() != _OLD_MAGIC_NUMBER:
        raise pickle.UnpicklingError
    DataUnpickler(file).load()  # the format's version
    DataUnpickler(file).load()  # facts about the machine
    content_at = file.tell()
    storages: dict[str, Storage] = {}
    DataUnpickler(file, lambda key, dtype, size: storages.setdefault(key, Storage(path, 0, size, dtype))).load()
    keys = DataUnpickler(file).load()
    offset = file.tell()
    for key in keys:
        storages[key] = storages[key]._replace(offset=start + offset + 8)
        offset += 8 + storages[key].size
    if offset > length or set(keys) != storages.keys():
        raise EOFError("its tensors are cut short")
    file.seek(content_at)
    return DataUnpickler(file, lambda key, dtype, size: storages[key]).read()


class _FileRange(io.RawIOBase):
    def __init__(self, file: io.FileIO, start: int, length: int) -> None:
        self._file, self._start, self._length = file, start, length
        file.seek(start)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: self._start, io.SEEK_CUR: self._file.tell(), io.SEEK_END: self._start + self._length}
        return self._file.seek(origins[whence] + offset) - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(memoryview(buffer)[: max(0, self._length - self.tell())]) or 0
