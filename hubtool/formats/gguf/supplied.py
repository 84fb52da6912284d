"""A GGUF file that another tool made: verifying it, and publishing it as a release."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import gguf

from hubtool.common.errors import HubError, InputError
from hubtool.common.progress import Advance, log
from hubtool.formats.base import Exporter
from hubtool.formats.files import PlannedFile, StoredFiles, WrittenFile
from hubtool.formats.gguf.case import Case, read_model_file
from hubtool.formats.gguf.file import FILE_TYPE, Contents, write_gguf
from hubtool.formats.gguf.float_model import FloatModel, float_model
from hubtool.formats.gguf.quant_types import BITS_BY_TYPE, IMATRIX_NAME
from hubtool.formats.gguf.release import GgufRelease
from hubtool.formats.gguf.verification import verify_files
from hubtool.formats.gguf.vision import TEXT_ONLY, has_vision
from hubtool.formats.gguf.vocabulary import name_for_tokenizer
from hubtool.release.checks import Check
from hubtool.release.manifest import FileRecord
from hubtool.tensors.lazy import Shape
from hubtool.verification.verifier import Verifier

# Converters fill the other general keys from folder names and old cards, and llama-quantize records its files' paths.
_GENERAL_KEYS = ("architecture", "type", "file_type", "quantization_version", "size_label", "sampling.")


def with_other_parts(path: Path) -> list[Path]:
    """Returns the file and, if it is the first part of a split model, the others."""
    if not (first := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name)):
        return [path]
    return [path.with_name(f"{first[1]}-{part + 1:05}-of-{first[2]}.gguf") for part in range(int(first[2]))]


def verify_file(exporter: Exporter, verifier: Verifier, path: Path) -> list[Check]:
    return verify_files(_case_of(exporter, verifier, path))


def _case_of(exporter: Exporter, verifier: Verifier, path: Path) -> Case:
    file, imatrix, floats = read_model_file(with_other_parts(path)), path.with_name(IMATRIX_NAME), None
    with suppress(InputError, HubError):  # then the file is judged by its outputs alone
        chosen = float_model(exporter.model, "model", exporter.scratch, offline=exporter.offline)
        floats = chosen if chosen.shapes else None
    if floats is None:
        log.info("The source cannot be converted here, so the file's tensors may not be compared")
    return Case(
        files=[file],
        floats=floats,
        exporter=exporter,
        verifier=verifier,
        is_ours=False,
        imatrix=imatrix if imatrix.is_file() else None,
    )


def type_of(path: Path) -> str:
    number = read_model_file(with_other_parts(path)).contents.setting(FILE_TYPE)
    names = {each.value: each.name.partition("_")[2] for each in gguf.LlamaFileType}
    if (name := names.get(number, "unknown")) not in BITS_BY_TYPE:
        raise InputError(
            f"The quantization type of {path.name} is {name}, which hubtool cannot verify. Publish its source with "
            "--format gguf."
        )
    return str(name)


@dataclass(frozen=True)
class ByAnotherTool(FloatModel):
    path: Path

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self.contents.tensors.items()}

    @cached_property
    def contents(self) -> Contents:
        found = read_model_file(with_other_parts(self.path)).contents
        kept = {
            key: entry
            for key, entry in found.metadata.items()
            if not key.startswith(("general.", "quantize.")) or key.removeprefix("general.").startswith(_GENERAL_KEYS)
        }
        name = gguf.GGUFValue(name_for_tokenizer(self.name, self.vocabulary), gguf.GGUFValueType.STRING)
        return replace(found, metadata=kept | {gguf.Keys.General.NAME: name})

    def scratch_size(self, *, is_verified: bool) -> int:
        return 0


class SuppliedRelease(GgufRelease):
    """Its tensors are published as they are. Its header gets the release's name, licence and base model."""

    projector = None

    def files(self) -> list[PlannedFile]:
        if self.exporter.recipe.vision and has_vision(self.exporter.model):
            raise InputError(
                "The source takes pictures, and one GGUF file holds only its text model. To publish both parts, "
                f"publish the source with --format gguf. {TEXT_ONLY}"
            )
        found = self.floats.contents
        contents = replace(found, metadata={**found.metadata, **self.description})

        def write(path: Path, advance: Advance) -> WrittenFile:
            write_gguf(path, contents, advance)
            return WrittenFile(FileRecord.of(path))

        size = contents.nbytes + self._header_bytes
        return [PlannedFile(name=self.names(self.quant_types[0])[0], size=size, write=write), *self.files_for_ollama()]

    def names(self, quant_type: str) -> list[str]:
        return [f"{self.floats.name}-{quant_type}.gguf"]

    @property
    def has_imatrix(self) -> bool:
        return False

    def case(self, verifier: Verifier, stored: StoredFiles) -> Case:
        return _case_of(self.exporter, verifier, stored.folder / self.names(self.quant_types[0])[0])
