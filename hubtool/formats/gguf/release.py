"""The files of one GGUF release: how each type is split, written and verified. This needs the `gguf` extra."""

import math
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

from hubtool.common.errors import CheckFailed, first_few
from hubtool.common.progress import Advance, log, step
from hubtool.common.workers import TORCH
from hubtool.formats.base import Exporter
from hubtool.formats.files import DroppedFile, PlannedFile, StoredFiles, WrittenFile, small_file
from hubtool.formats.gguf import drift, ollama, weights
from hubtool.formats.gguf.case import Case, ModelFile, read_model_file, read_part
from hubtool.formats.gguf.converter import SCRIPT, require_converter
from hubtool.formats.gguf.file import ARCHITECTURE, Contents, Metadata, as_part, joined_parts, write_gguf
from hubtool.formats.gguf.float_model import ByHubtool, FloatModel
from hubtool.formats.gguf.imatrix import compute_imatrix, imatrix_bytes
from hubtool.formats.gguf.llama_programs import QUANTIZER
from hubtool.formats.gguf.model import in_type
from hubtool.formats.gguf.ollama_check import require_same_template, run_in_ollama
from hubtool.formats.gguf.ollama_files import OllamaSetup, ollama_setup
from hubtool.formats.gguf.quant_types import (
    BITS_BY_TYPE,
    FLOAT_TYPES,
    IMATRIX_NAME,
    PROJECTOR_PREFIX,
    WRITTEN_IN_PYTHON,
    estimated_bytes,
    file_names,
    split_evenly,
    split_into_groups,
    uses_imatrix,
)
from hubtool.formats.gguf.tensor_types import TensorType
from hubtool.formats.gguf.verification import verify_files
from hubtool.formats.gguf.vision import Projector, has_vision, verify_projector
from hubtool.formats.gguf.whole_model import float32_file
from hubtool.release.checks import Check
from hubtool.release.manifest import FileRecord
from hubtool.streaming.dropped_files import recomputed_tensors
from hubtool.tensors.lazy import Shape
from hubtool.verification.verifier import Verifier

# The largest file that the Hub advises. Ollama cannot load a split model, so nothing smaller is split unasked.
_HUBS_LIMIT = 200_000_000_000

_PART_HEADER_BYTES = 50_000
_DESCRIPTION_BYTES = 2_000

_LARGE_TENSOR = 100_000_000
_QUANTIZED_TWICE_UNDER = 3.5


@dataclass(frozen=True)
class GgufRelease:
    exporter: Exporter
    floats: FloatModel
    description: Metadata
    """The licence and the base model, for each file's header."""
    quant_types: Sequence[str]
    kept_types: Collection[str]

    @property
    def new_types(self) -> list[str]:
        return [quant_type for quant_type in self.quant_types if quant_type not in self.kept_types]

    def names(self, quant_type: str) -> list[str]:
        return file_names(self.floats.name, quant_type, len(self._planned_groups[quant_type]))

    @cached_property
    def ollama(self) -> OllamaSetup | None:
        if not self.exporter.recipe.ollama or not self.floats.prompting or self._is_split(self.quant_types[-1]):
            return None
        return ollama_setup(self.floats.prompting)

    @property
    def needs_new_ollama(self) -> bool:
        """Older versions have an engine of their own for many models, which may not read llama.cpp's files."""
        return not isinstance(self.floats, ByHubtool) or self.projector is not None

    @cached_property
    def projector(self) -> Projector | None:
        exporter = self.exporter
        if not exporter.recipe.vision or not self.floats.prompting or not has_vision(exporter.model):
            return None
        return Projector(exporter.model, require_converter(offline=exporter.offline), exporter.scratch)

    @property
    def projector_name(self) -> str:
        return f"{PROJECTOR_PREFIX}{self.floats.name}-F16.gguf"

    @property
    def has_imatrix(self) -> bool:
        """llama-imatrix runs only a model that predicts tokens, and whose tokenizer puts nothing after a text."""
        can_run = self.floats.prompting is not None and self.floats.prompting.last is None
        return can_run and self.exporter.recipe.imatrix and any(map(uses_imatrix, self.quant_types))

    def converter_version(self) -> dict[str, str]:
        return {SCRIPT: self.projector.converter.version} if self.projector else self.floats.tools

    def files(self) -> list[PlannedFile]:
        files = []
        if self.projector:
            files.append(PlannedFile(name=self.projector_name, size=self.projector.size, write=self._write_projector))
        if self.has_imatrix:
            size, tensors = imatrix_bytes(self.floats.shapes), self.exporter.model.tensors
            files.append(PlannedFile(name=IMATRIX_NAME, size=size, write=self._write_imatrix, tensors=tensors))
        files += [self._file(each, index) for each in self.new_types for index in range(len(self.names(each)))]
        return [*files, *self.files_for_ollama()]

    def files_for_ollama(self) -> list[PlannedFile]:
        if self.ollama:
            models = [self.names(self.quant_types[-1])[0], *([self.projector_name] if self.projector else [])]
            if needing := "this model" if self.needs_new_ollama else " and ".join(self.ollama.features):
                log.info(f"Ollama {ollama.WITH_LLAMA_SERVER} or later is needed for {needing}")
            return [small_file(name, content) for name, content in self.ollama.files(models).items()]
        if self.exporter.recipe.ollama and self.floats.prompting:
            is_split = self._is_split(self.quant_types[-1])
            cause = "cannot load a split file" if is_split else "cannot reproduce this model's chat template"
            log.warning(f"Ollama {cause}, so the release is for llama.cpp alone, and its card does not name Ollama.")
        return []

    def scratch_size(self) -> int:
        is_verified = self.exporter.level == "forward"
        held, peaks = self.floats.held_bytes, [self.floats.scratch_size(is_verified=is_verified)]
        if self.projector:
            held += self.projector.scratch_size
            peaks.append(self.floats.float32_bytes if is_verified and not self.floats.held_bytes else 0)
        if self.ollama and is_verified:
            peaks.append(ollama.copies_made() * self._bytes(self.quant_types[-1]))
        if quantized := [quant_type for quant_type in self.new_types if quant_type not in WRITTEN_IN_PYTHON]:
            # A model that is split, or coarse enough to be quantized twice, is whole in the scratch folder once.
            whole = [each for each in quantized if self._is_split(each) or BITS_BY_TYPE[each] < _QUANTIZED_TWICE_UNDER]
            peaks.append(self._bytes(self._type_to_quantize) + 2 * max(map(self._bytes, whole), default=0))
        return held + max(peaks)

    def verify(self, verifier: Verifier, stored: StoredFiles) -> list[Check]:
        case, folder = self.case(verifier, stored), stored.folder
        checks = verify_files(case)
        if verifier.level != "forward":
            return checks
        if (folder / self.projector_name).is_file():
            with float32_file(case, self.floats) as in_float32:
                checks.append(verify_projector(case.model, case.side_files, in_float32, folder / self.projector_name))
        if self.ollama and (folder / "Modelfile").is_file():
            require_same_template(case, self.ollama)
            if self.quant_types[-1] not in self.kept_types:  # or Ollama's files, which name that one, are as before
                checks += run_in_ollama(case, self.ollama, folder, needs_llama_server=self.needs_new_ollama)
        return checks

    def case(self, verifier: Verifier, stored: StoredFiles) -> Case:
        return Case(
            files=[self._stored_file(quant_type, stored) for quant_type in self.new_types],
            floats=self.floats,
            exporter=self.exporter,
            verifier=verifier,
            is_ours=not stored.is_foreign,
            imatrix=stored.folder / IMATRIX_NAME if (stored.folder / IMATRIX_NAME).is_file() else None,
            quantized_from=self._to_quantize if self._to_quantize.exists() else None,
            keeps_quantized=not set(self.kept_types) <= set(WRITTEN_IN_PYTHON),
        )

    def _stored_file(self, quant_type: str, stored: StoredFiles) -> ModelFile:
        names = self.names(quant_type)
        if dropped := [cast(ModelFile, stored.notes[name]) for name in names if name in stored.notes]:
            return replace(dropped[0], contents=joined_parts([part.contents for part in dropped]))
        if absent := [name for name in names if not (stored.folder / name).is_file()]:
            raise CheckFailed(f"The release has no {first_few(absent)}. Build it again.")
        return read_model_file([stored.folder / name for name in names])

    def _file(self, quant_type: str, index: int) -> PlannedFile:
        name, sizes = self.names(quant_type)[index], _tensor_bytes(self.floats.shapes, quant_type)
        size = sum(sizes[tensor] for tensor in self._planned_groups[quant_type][index])
        size += self._header_bytes if index == 0 else _PART_HEADER_BYTES

        def part() -> Contents:
            return as_part(self._in_type(quant_type), self._groups(quant_type), index)

        def write(path: Path, advance: Advance) -> WrittenFile:
            if quant_type in WRITTEN_IN_PYTHON:
                write_gguf(path, part(), advance)
                return WrittenFile(FileRecord.of(path), self.floats.tools)
            tools = self._write_quantized(quant_type, index, path)
            advance(size)
            return WrittenFile(FileRecord.of(path), self.floats.tools | tools)

        def keep_for_verifying(path: Path) -> DroppedFile:
            written = read_part(path)
            if quant_type in WRITTEN_IN_PYTHON:
                in_file, made_from = (
                    {key: each.content for key, each in side.tensors.items()} for side in (written, part())
                )
                again = recomputed_tensors(in_file, made_from, name)
                written = Contents(
                    written.metadata, {key: replace(written.tensors[key], content=again[key]) for key in again}
                )
            predictions = None if self._is_split(quant_type) else drift.on_prose(path)
            return DroppedFile({}, ModelFile(name, written, None, predictions))

        # The default type is written last and stays, so that llama.cpp and Ollama can run it.
        can_run_early = self.floats.prompting and (self._is_split(quant_type) or quant_type != self.new_types[-1])
        return PlannedFile(
            name=name,
            size=size,
            can_drop=self.exporter.level == "none" or bool(can_run_early),
            write=write,
            tensors=self.exporter.model.tensors,
            keep_for_verifying=keep_for_verifying,
        )

    def _write_projector(self, path: Path, advance: Advance) -> WrittenFile:
        assert self.projector
        contents = self.projector.contents
        write_gguf(path, replace(contents, metadata={**contents.metadata, **self.description}), advance)
        return WrittenFile(FileRecord.of(path), self.converter_version())

    def _write_imatrix(self, path: Path, advance: Advance) -> WrittenFile:
        if IMATRIX_NAME in self.exporter.given:
            shutil.copyfile(self.exporter.given[IMATRIX_NAME], self._imatrix)
        else:
            header = self.floats.contents
            context_length = cast(int, header.setting(f"{header.setting(ARCHITECTURE)}.context_length"))
            compute_imatrix(self._written_to_quantize(), context_length, self._imatrix)
        shutil.copyfile(self._imatrix, path)
        advance(path.stat().st_size)
        return WrittenFile(FileRecord.of(path))

    def _write_quantized(self, quant_type: str, index: int, path: Path) -> dict[str, str]:
        """Writes one file of a type that llama-quantize makes, and returns that program's build if it ran."""
        groups, tools = self._groups(quant_type), {}
        whole = path if len(groups) == 1 else self.exporter.scratch / "to-split.gguf"
        if index == 0:
            floats = self._written_to_quantize()
            imatrix = self._imatrix if self.has_imatrix and uses_imatrix(quant_type) else None
            with step(f"Quantizing to {quant_type}", self._bytes(quant_type)) as advance:
                tools[QUANTIZER] = weights.quantize(floats, whole, quant_type, advance, imatrix)
            if self.exporter.level == "forward":
                weights.require_quantized_from(read_part(whole), floats, imatrix)
        if len(groups) > 1:
            write_gguf(path, as_part(read_part(whole), groups, index), lambda count: None)
            if index == len(groups) - 1:
                whole.unlink()
        return tools

    def _written_to_quantize(self) -> Path:
        """Returns the input of llama-imatrix and llama-quantize, and makes room in memory for them."""
        if not self._to_quantize.exists():
            floats = self._in_type(self._type_to_quantize)
            with step("Writing the input for llama-quantize", floats.nbytes) as advance:
                write_gguf(self._to_quantize, floats, advance)
        if max(map(math.prod, self.floats.shapes.values())) > _LARGE_TENSOR:
            TORCH.stop_if_idle()  # llama.cpp's programs hold up to 8 bytes for each value of the largest tensor
        return self._to_quantize

    def _in_type(self, quant_type: str) -> Contents:
        floats = self.floats.contents
        described = replace(floats, metadata={**floats.metadata, **self.description})
        return in_type(described, getattr(TensorType, quant_type))

    @cached_property
    def _planned_groups(self) -> dict[str, list[list[str]]]:
        """By type, the tensors of each of its files, under the names that they have before any work."""
        limit = self.exporter.recipe.max_shard_size or _HUBS_LIMIT
        return {
            quant_type: split_into_groups(_tensor_bytes(self.floats.shapes, quant_type), self._header_bytes, limit)
            for quant_type in self.quant_types
        }

    def _groups(self, quant_type: str) -> list[list[str]]:
        """The converter renames and joins tensors, so its tensors are shared among the files that were planned."""
        shapes = {name: tensor.shape for name, tensor in self.floats.contents.tensors.items()}
        planned = self._planned_groups[quant_type]
        return (
            planned if shapes == self.floats.shapes else split_evenly(_tensor_bytes(shapes, quant_type), len(planned))
        )

    def _is_split(self, quant_type: str) -> bool:
        return len(self.names(quant_type)) > 1

    @property
    def _to_quantize(self) -> Path:
        return self.exporter.scratch / "floats.gguf"

    @property
    def _imatrix(self) -> Path:
        return self.exporter.scratch / IMATRIX_NAME

    @property
    def _type_to_quantize(self) -> str:
        """bfloat16 holds a bfloat16 source exactly, and float16 keeps more of anything else."""
        matrices = (tensor for tensor in self.exporter.model.tensors.values() if len(tensor.shape) > 1)
        is_all_bfloat16 = all(tensor.dtype.name == "bfloat16" for tensor in matrices)
        return FLOAT_TYPES[self.exporter.recipe.dtype or ("bfloat16" if is_all_bfloat16 else "float16")]

    def _bytes(self, quant_type: str) -> int:
        return sum(_tensor_bytes(self.floats.shapes, quant_type).values()) + self._header_bytes

    @cached_property
    def _header_bytes(self) -> int:
        return self.floats.header_bytes + _DESCRIPTION_BYTES


def _tensor_bytes(shapes: Mapping[str, Shape], quant_type: str) -> dict[str, int]:
    return {name: estimated_bytes(name, shape, quant_type) for name, shape in shapes.items()}
