"""A release of one GGUF file. The modules that need the `gguf` extra are imported once it is known to be there."""

import re
from dataclasses import replace
from pathlib import Path

from hubtool.cards.facts import CardFacts, weight_rows
from hubtool.formats import derived
from hubtool.formats.base import Format, PlannedFile, StoredFiles, WrittenFile
from hubtool.formats.gguf.pre_tokenizers import normalizers
from hubtool.gate.prove import Gate
from hubtool.loaders.llama_programs import LIBRARY, QUANTIZER, SERVER, require_program
from hubtool.recipes.schema import Recipe
from hubtool.release.file_kinds import is_read_by_runtime
from hubtool.release.manifest import FileRecord, LoaderRecord
from hubtool.release.verification import Level, Verification
from hubtool.routes.base import VERIFY_NONE_ADVICE
from hubtool.runtime.errors import CheckFailed, InputError, first_few
from hubtool.runtime.extras import require
from hubtool.runtime.progress import Advance, log
from hubtool.tensors.lazy import main_dtype

_FLOATS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_QUANTIZED = ("q8_0", "q4_k_m")
_NEEDS_QUANTIZER = "Q4_K_M"


class Gguf(Format):
    name_suffix = "-GGUF"
    extra = "gguf"
    single_file_suffix = ".gguf"
    most_source_reads = 6

    @staticmethod
    def check_recipe(recipe: Recipe) -> None:
        if recipe.quantize not in (None, *_QUANTIZED):
            raise InputError(
                f"hubtool does not quantize to '{recipe.quantize}'. Use --quantize {' or '.join(_QUANTIZED)}. "
                f"For floats, use --dtype in its place; from that file, {QUANTIZER} makes any other type."
            )
        if recipe.quantize and recipe.dtype:
            raise InputError("--quantize always starts from float32, so --dtype would do nothing. Leave one out.")

    @staticmethod
    def require_tools(recipe: Recipe, level: Level) -> None:
        require("gguf", ("gguf",), "GGUF")
        if (recipe.quantize or "").upper() == _NEEDS_QUANTIZER:
            require_program(QUANTIZER, "--quantize q4_k_m", "Or use --quantize q8_0.")
        if level != "none":
            require_program(SERVER, "Verifying a GGUF file", VERIFY_NONE_ADVICE)

    @staticmethod
    def disk_ratio(recipe: Recipe) -> int:
        return 4

    def files(self) -> list[PlannedFile]:
        from hubtool.formats.gguf.encodings import Encoding
        from hubtool.formats.gguf.file import write_gguf
        from hubtool.formats.gguf.model import contents_of
        from hubtool.formats.gguf.weights import quantize

        encoding = Encoding.F32 if self._kind == _NEEDS_QUANTIZER else getattr(Encoding, self._kind)
        contents = contents_of(self.plan.tensors, self.plan.files, self._model_name, encoding)
        size = self._quantized_size if self._kind == _NEEDS_QUANTIZER else contents.nbytes + self._header_size

        def write(path: Path, advance: Advance) -> WrittenFile:
            if self._kind != _NEEDS_QUANTIZER:
                write_gguf(path, contents, advance)
                return WrittenFile(FileRecord.of(path))
            source = self.scratch / "to-quantize.gguf"
            write_gguf(source, contents, lambda count: advance(count * size // contents.nbytes))
            log.info(f"Quantizing to {self._kind}")
            build = quantize(source, path, self._kind)
            source.unlink()
            return WrittenFile(FileRecord.of(path), {QUANTIZER: build})

        can_drop = self.level == "none"  # llama.cpp must load the file itself
        model = PlannedFile(name=self._file, size=size, can_drop=can_drop, write=write, tensors=self.plan.tensors)
        return [model, *derived.license_files(self.plan)]

    def scratch_size(self) -> int:
        if self._kind == _NEEDS_QUANTIZER:
            return self._float32_size + (self._quantized_size if self.level == "forward" else 0)
        return self._float32_size if self.level == "forward" and self._kind != "F32" else 0

    def prove(self, gate: Gate, stored: StoredFiles) -> Verification:
        from hubtool.formats.gguf.proof import prove_file

        if stored.file:
            return prove_file(stored.folder / stored.file, self.plan, gate, self.scratch, is_ours=False)
        if not (path := stored.folder / self._file).is_file():
            raise CheckFailed(f"The release has no {self._file}. Build it again.")
        if others := [name for name in self.recipe.included.files if is_read_by_runtime(name, LIBRARY)]:
            raise CheckFailed(
                f"llama.cpp may load {first_few(others)}, which was included unverified. Build the release without it."
            )
        result = prove_file(path, self.plan, gate, self.scratch, is_ours=not stored.is_foreign)
        return result if self.recipe.quantize else derived.with_rounding_loss(result, self.plan, self._dtype)

    def card(self) -> CardFacts:
        from hubtool.formats.gguf.vocabulary import chat_templates

        files = self.plan.files
        facts = derived.card_of(
            self.plan,
            self.recipe,
            "gguf.md.jinja",
            "gguf",
            file=self._file,
            kind=self._kind,
            quantized=bool(self.recipe.quantize),
            chats=bool(chat_templates(files, derived.settings_in(files, "tokenizer_config.json")).get("default")),
            composes_accents="NFC" in normalizers(derived.settings_in(files, "tokenizer.json")),
        )
        return replace(facts, metadata=facts.metadata | {"tags": [*facts.metadata.get("tags", []), "gguf", LIBRARY]})

    def weight_rows(self, size: int) -> dict[str, str]:
        if self.recipe.quantize:  # quantizing loses far more than rounding, by an amount that depends on the machine
            return weight_rows(self.plan.stored(None), size) | {"Type": self._kind}
        return super().weight_rows(size)

    def loader_record(self) -> LoaderRecord:
        return LoaderRecord(library=LIBRARY, name=self._kind)

    @property
    def _dtype(self) -> str:
        return main_dtype(self.plan.stored(self.recipe.dtype)).name

    @property
    def _kind(self) -> str:
        return self.recipe.quantize.upper() if self.recipe.quantize else _FLOATS.get(self._dtype, "F32")

    @property
    def _model_name(self) -> str:
        recipe = self.recipe
        return re.sub(r"(?i)-GGUF$", "", recipe.repo.partition("/")[2] if recipe.repo else recipe.name or "model")

    @property
    def _file(self) -> str:
        return f"{self._model_name}-{self._kind}.gguf"

    @property
    def _header_size(self) -> int:
        """An upper bound on the header's size, since it holds less than the small files do."""
        return sum(map(len, self.plan.files.values()))

    @property
    def _float32_size(self) -> int:
        return 4 * sum(tensor.size for tensor in self.plan.tensors.values())

    @property
    def _quantized_size(self) -> int:
        """An upper bound on a Q4_K_M file's size, since that type leaves rows of some lengths at 8 bits."""
        return self._float32_size * 9 // 32 + self._header_size
