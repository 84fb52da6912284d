"""The files of one GGUF release: how each type is split, written and verified. This needs the `gguf` extra."""

import math
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import cast

from hubtool.common.errors import CheckFailed, first_few
from hubtool.common.progress import Advance, log, step
from hubtool.common.workers import TORCH
from hubtool.formats.base import Exporter
from hubtool.formats.files import DroppedFile, PlannedFile, StoredFiles, WrittenFile, small_file
from hubtool.formats.gguf import drift, weights
from hubtool.formats.gguf.file import Contents, as_part, joined_parts, write_gguf
from hubtool.formats.gguf.llama_programs import QUANTIZER
from hubtool.formats.gguf.llama_tokenizer import TRIMMED_CHATS
from hubtool.formats.gguf.model import decoder_in, float32_contents, in_type
from hubtool.formats.gguf.ollama import LEAVE_OUT_OLLAMA, OLLAMA, require_prompting
from hubtool.formats.gguf.ollama_files import DATE, OllamaSetup, ollama_setup
from hubtool.formats.gguf.quant_types import (
    BITS_BY_TYPE,
    FLOAT_TYPES,
    WRITTEN_IN_PYTHON,
    estimated_bytes,
    file_names,
    split_into_groups,
)
from hubtool.formats.gguf.small_copy import small_copy_bytes
from hubtool.formats.gguf.tensor_types import TensorType
from hubtool.formats.gguf.verification import Case, ModelFile, next_tokens, read_model_file, read_part, verify_files
from hubtool.formats.gguf.vocabulary import Vocabulary, generation_in, vocabulary_in
from hubtool.recipes.schema import Recipe
from hubtool.release.checks import Check, Level
from hubtool.release.manifest import FileRecord
from hubtool.routes.base import ConvertedModel
from hubtool.streaming.dropped_files import recomputed_tensors
from hubtool.verification.verifier import Verifier

# The largest file that the Hub advises. Ollama cannot load a split model, so nothing smaller is split unasked.
_HUBS_LIMIT = 200_000_000_000

_PART_HEADER_BYTES = 50_000

_LARGE_TENSOR = 100_000_000
_QUANTIZED_TWICE_UNDER = 3.5


@dataclass(frozen=True)
class GgufRelease:
    model: ConvertedModel
    recipe: Recipe
    level: Level
    scratch: Path
    name: str
    quant_types: Sequence[str]
    kept_types: Collection[str]

    @property
    def new_types(self) -> list[str]:
        return [quant_type for quant_type in self.quant_types if quant_type not in self.kept_types]

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_in(self.model.files)

    @cached_property
    def floats(self) -> Contents:
        decoder_in(self.model.files)  # an unknown architecture is the first thing to say
        return float32_contents(self.model.tensors, self.model.files, self.vocabulary, self.name)

    @cached_property
    def groups(self) -> dict[str, list[list[str]]]:
        """By type, the tensors of each of its files."""
        limit = self.recipe.max_shard_size or _HUBS_LIMIT
        return {
            quant_type: split_into_groups(self._tensor_bytes(quant_type), self._header_bytes, limit)
            for quant_type in self.quant_types
        }

    def names(self, quant_type: str) -> list[str]:
        return file_names(self.name, quant_type, len(self.groups[quant_type]))

    @cached_property
    def ollama(self) -> OllamaSetup | None:
        if not self.recipe.ollama or len(self.groups[self.quant_types[-1]]) > 1:
            return None
        return ollama_setup(self.floats, self.vocabulary.roles, generation_in(self.model.files))

    def files(self) -> list[PlannedFile]:
        models = [
            self._file(quant_type, index)
            for quant_type in self.new_types
            for index in range(len(self.groups[quant_type]))
        ]
        for_ollama = self.ollama.files(self.names(self.quant_types[-1])[0]) if self.ollama else {}
        if self.recipe.ollama and not self.ollama:
            cause = (
                "cannot load a split file"
                if len(self.groups[self.quant_types[-1]]) > 1
                else "cannot reproduce this model's chat template"
            )
            log.warning(f"Ollama {cause}, so the release is for llama.cpp alone, and its card does not name Ollama.")
        return [*models, *(small_file(name, content) for name, content in for_ollama.items())]

    def scratch_size(self) -> int:
        shapes = {name: tensor.shape for name, tensor in self.floats.tensors.items()}
        to_check = (
            small_copy_bytes(shapes, decoder_in(self.model.files)) + self._header_bytes
            if self.level == "forward"
            else 0
        )
        if not (quantized := [quant_type for quant_type in self.new_types if quant_type not in WRITTEN_IN_PYTHON]):
            return to_check
        # A model that is split, or coarse enough to be quantized twice, is whole in the scratch folder once.
        whole = [
            self._bytes(quant_type)
            for quant_type in quantized
            if len(self.groups[quant_type]) > 1 or BITS_BY_TYPE[quant_type] < _QUANTIZED_TWICE_UNDER
        ]
        return max(to_check, self._bytes(self._type_to_quantize) + 2 * max(whole, default=0))

    def verify(self, exporter: Exporter, verifier: Verifier, stored: StoredFiles) -> list[Check]:
        case = Case(
            files=[self._stored_file(quant_type, stored) for quant_type in self.new_types],
            exporter=exporter,
            verifier=verifier,
            is_ours=not stored.is_foreign,
            quantized_from=self._to_quantize if self._to_quantize.exists() else None,
            keeps_quantized=not set(self.kept_types) <= set(WRITTEN_IN_PYTHON),
        )
        checks = verify_files(case)
        if verifier.level != "forward" or not self.ollama or not (stored.folder / "Modelfile").is_file():
            return checks
        return [*checks, *self._check_in_ollama(self.ollama, case, stored.folder)]

    def _check_in_ollama(self, setup: OllamaSetup, case: Case, folder: Path) -> list[Check]:
        wanted = TORCH.call(next_tokens(case, {}).for_ollama)
        if setup.chat:
            for name, prompt in wanted.prompts.items():
                ours = setup.chat.render(TRIMMED_CHATS[name]).replace(DATE, date.today().isoformat())
                if ours != prompt:
                    raise CheckFailed(
                        f"Verification failed. Ollama's template gives {ours!r}, not {prompt!r}. {LEAVE_OUT_OLLAMA}"
                    )
        if self.quant_types[-1] in self.kept_types:  # Ollama's files name that one, so they have not changed
            return []
        if not shutil.which(OLLAMA):
            log.info("Ollama is not installed, so its files were compared with the chat template, and not run")
            return []
        require_prompting(wanted, folder, case.main.name, self.scratch)
        text = f"Ollama gives {case.main.name} the same prompts, token counts and stop tokens as transformers."
        return [
            Check(
                kind="prompts",
                text=text,
                subject=case.main.name,
                runtime=OLLAMA,
                against="transformers",
                is_optional=True,
            )
        ]

    def _stored_file(self, quant_type: str, stored: StoredFiles) -> ModelFile:
        names = self.names(quant_type)
        if dropped := [cast(ModelFile, stored.notes[name]) for name in names if name in stored.notes]:
            return replace(dropped[0], contents=joined_parts([part.contents for part in dropped]))
        if absent := [name for name in names if not (stored.folder / name).is_file()]:
            raise CheckFailed(f"The release has no {first_few(absent)}. Build it again.")
        return read_model_file([stored.folder / name for name in names])

    def _file(self, quant_type: str, index: int) -> PlannedFile:
        groups, name = self.groups[quant_type], self.names(quant_type)[index]
        sizes = self._tensor_bytes(quant_type)
        size = sum(sizes[tensor] for tensor in groups[index]) + (
            self._header_bytes if index == 0 else _PART_HEADER_BYTES
        )
        part = (
            as_part(in_type(self.floats, getattr(TensorType, quant_type)), groups, index)
            if quant_type in WRITTEN_IN_PYTHON
            else None
        )

        def write(path: Path, advance: Advance) -> WrittenFile:
            if part:
                write_gguf(path, part, advance)
                return WrittenFile(FileRecord.of(path))
            tools = self._write_quantized(quant_type, index, path)
            advance(size)
            return WrittenFile(FileRecord.of(path), tools)

        def keep_for_verifying(path: Path) -> DroppedFile:
            written = read_part(path)
            if part:
                in_file, made_from = (
                    {key: each.content for key, each in side.tensors.items()} for side in (written, part)
                )
                again = recomputed_tensors(in_file, made_from, name)
                written = Contents(
                    written.metadata, {key: replace(written.tensors[key], content=again[key]) for key in again}
                )
            return DroppedFile({}, ModelFile(name, written, None, drift.on_prose(path) if len(groups) == 1 else None))

        # The default type is written last and stays, so that llama.cpp and Ollama can run it.
        can_drop = self.level == "none" or len(groups) > 1 or quant_type != self.new_types[-1]
        return PlannedFile(
            name=name,
            size=size,
            can_drop=can_drop,
            write=write,
            tensors=self.model.tensors,
            keep_for_verifying=keep_for_verifying,
        )

    def _write_quantized(self, quant_type: str, index: int, path: Path) -> dict[str, str]:
        """Writes one file of a type that llama-quantize makes, and returns that program's build if it ran."""
        groups, tools = self.groups[quant_type], {}
        whole = path if len(groups) == 1 else self.scratch / "to-split.gguf"
        if index == 0:
            if not self._to_quantize.exists():
                floats = in_type(self.floats, getattr(TensorType, self._type_to_quantize))
                with step("Writing the input for llama-quantize", floats.nbytes) as advance:
                    write_gguf(self._to_quantize, floats, advance)
            if max(math.prod(tensor.shape) for tensor in self.floats.tensors.values()) > _LARGE_TENSOR:
                TORCH.stop_if_idle()  # llama-quantize holds 8 bytes for each value of the largest tensor
            with step(f"Quantizing to {quant_type}", self._bytes(quant_type)) as advance:
                tools[QUANTIZER] = weights.quantize(self._to_quantize, whole, quant_type, advance)
            if self.level == "forward":
                weights.require_quantized_from(read_part(whole), self._to_quantize, self.scratch)
        if len(groups) > 1:
            write_gguf(path, as_part(read_part(whole), groups, index), lambda count: None)
            if index == len(groups) - 1:
                whole.unlink()
        return tools

    @property
    def _to_quantize(self) -> Path:
        return self.scratch / "floats.gguf"

    @property
    def _type_to_quantize(self) -> str:
        """bfloat16 holds a bfloat16 source exactly, and float16 keeps more of anything else."""
        return FLOAT_TYPES[self.recipe.dtype or ("bfloat16" if self._is_all_bfloat16 else "float16")]

    @property
    def _is_all_bfloat16(self) -> bool:
        return all(tensor.dtype.name == "bfloat16" for tensor in self.model.tensors.values() if len(tensor.shape) > 1)

    def _tensor_bytes(self, quant_type: str) -> dict[str, int]:
        return {name: estimated_bytes(name, tensor.shape, quant_type) for name, tensor in self.floats.tensors.items()}

    def _bytes(self, quant_type: str) -> int:
        return sum(self._tensor_bytes(quant_type).values()) + self._header_bytes

    @cached_property
    def _header_bytes(self) -> int:
        """An upper bound: each value's text, with its length or as a number, and the tensors' names and shapes."""
        values = [
            entry.value if isinstance(entry.value, list) else [entry.value] for entry in self.floats.metadata.values()
        ]
        in_values = sum(8 + len(item.encode()) if isinstance(item, str) else 4 for items in values for item in items)
        return in_values + 100 * (len(values) + len(self.floats.tensors))
