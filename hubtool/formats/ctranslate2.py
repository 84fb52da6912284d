"""Whisper in CTranslate2's format, for faster-whisper."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from hubtool.cards.facts import CardFacts, rounding_row, weight_rows
from hubtool.checkpoints.safetensors_reader import InFile
from hubtool.formats import derived
from hubtool.formats.base import Format, PlannedFile, StoredFiles, WrittenFile, small_file
from hubtool.gate.base import Candidate
from hubtool.gate.prove import Gate, prove
from hubtool.loaders.faster_whisper import LIBRARY, FasterWhisper, StockWhisper
from hubtool.recipes.schema import Recipe
from hubtool.release.manifest import FileRecord, LoaderRecord
from hubtool.release.verification import Level, Verification
from hubtool.routes.base import VERIFY_NONE_ADVICE
from hubtool.runtime.errors import InputError
from hubtool.runtime.extras import require
from hubtool.runtime.files import json_bytes, read_json
from hubtool.runtime.frameworks import torch, transformers
from hubtool.runtime.progress import Advance, step
from hubtool.runtime.resources import require_memory
from hubtool.runtime.workers import TORCH, FrameworkError
from hubtool.tensors.dtypes import FLOAT32, named
from hubtool.tensors.lazy import LazyTensor, Tensors, from_array
from hubtool.tensors.ops import cast

_WEIGHTS, _CONFIG, _VOCABULARY = "model.bin", "config.json", "vocabulary.json"
_TOKENIZER, _PREPROCESSOR = "tokenizer.json", "preprocessor_config.json"
_FROM_CONVERTER = (_CONFIG, _VOCABULARY, _TOKENIZER)
_CONVERTED = "converted"
_HEADER_BYTES = 100_000  # more than the names and shapes of the largest Whisper take
_STOCK_CLASS = "WhisperForConditionalGeneration"
_BYTES_PER_PARAMETER = 8  # the model in float32, its fused attention weights, and the rounded copy
_SAVE_THE_PROCESSOR = "Save it beside the weights, with AutoProcessor.from_pretrained(...).save_pretrained(...)."
_VERSION = 6
_TYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")


class CTranslate2(Format):
    name_suffix = "-ct2"
    extra = "ctranslate2"
    most_source_reads = 6

    @staticmethod
    def check_recipe(recipe: Recipe) -> None:
        if recipe.quantize:
            raise InputError(
                "hubtool does not quantize for CTranslate2: int8's own error would hide a wrong model, and "
                'faster-whisper quantizes on loading. Leave out --quantize, and load with compute_type="int8".'
            )

    @staticmethod
    def require_tools(recipe: Recipe, level: Level) -> None:
        require("ctranslate2", ("ctranslate2", "torch", "transformers"), "--format ctranslate2")
        if level != "none":
            require("ctranslate2", ("faster_whisper",), "Verifying a CTranslate2 model", VERIFY_NONE_ADVICE)

    @staticmethod
    def disk_ratio(recipe: Recipe) -> int:
        return 4

    def files(self) -> list[PlannedFile]:
        self._refuse_unless_whisper()
        small_size = sum(map(len, self.plan.files.values()))
        weights_size = self._parameters * named(self._dtype).itemsize + _HEADER_BYTES
        return [
            PlannedFile(name=_WEIGHTS, size=weights_size, can_drop=self.level == "none", write=self._write_weights),
            *(PlannedFile(name=name, size=small_size, write=self._write_converted) for name in _FROM_CONVERTER),
            small_file(_PREPROCESSOR, json_bytes(_preprocessor_in(self.plan.files))),
            *derived.license_files(self.plan),
        ]

    def scratch_size(self) -> int:
        return self._parameters * (4 if self.level == "forward" else named(self._dtype).itemsize)

    def prove(self, gate: Gate, stored: StoredFiles) -> Verification:
        self._refuse_unless_whisper()
        folder, side_files = stored.folder, derived.side_files(self.plan, self.scratch)
        of_plan = derived.prove_plan(gate, self.plan, side_files)
        if gate.level == "load":
            return prove(gate, Candidate(folder, {}), [FasterWhisper(folder)]).verification
        float32_copy = self.scratch / "float32"
        try:
            with step("Converting in float32, to check"):
                self._convert("float32", float32_copy)
            for name in (*_FROM_CONVERTER, _PREPROCESSOR):
                shutil.copyfile(folder / name, float32_copy / name)
            truth = StockWhisper(side_files, self.plan.tensors)
            in_runtime = prove(
                derived.runtime_gate(gate, truth, read_model(float32_copy / _WEIGHTS), {}),
                Candidate(folder, read_model(folder / _WEIGHTS)),
                [FasterWhisper(float32_copy)],
                allow_gaps=stored.is_foreign,
            )
        finally:
            shutil.rmtree(float32_copy, ignore_errors=True)
        return derived.with_rounding_loss(derived.joined(of_plan, in_runtime.verification), self.plan, self._dtype)

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        return derived.card_of(self.plan, self.recipe, "ctranslate2.md.jinja", "ctranslate2", dtype=self._dtype)

    def weight_rows(self, size: int) -> dict[str, str]:
        return weight_rows(self.plan.stored(self._dtype), size) | rounding_row(self.plan.share_kept(self._dtype))

    def loader_record(self) -> LoaderRecord:
        return LoaderRecord(library=LIBRARY, name="WhisperModel")

    @property
    def _dtype(self) -> str:
        return self.recipe.dtype or "float16"

    @property
    def _parameters(self) -> int:
        return sum(tensor.size for tensor in self.plan.tensors.values())

    def _refuse_unless_whisper(self) -> None:
        config = derived.settings_in(self.plan.files, _CONFIG)
        if config.get("model_type") != "whisper" or config.get("architectures") not in (None, [_STOCK_CLASS]):
            raise InputError(
                f"--format ctranslate2 is for {_STOCK_CLASS} alone. For another model, convert without --format, and "
                "give that folder to CTranslate2's ct2-transformers-converter."
            )
        if _TOKENIZER not in self.plan.files and "vocab.json" not in self.plan.files:
            raise InputError(
                f"The source has no tokenizer, and faster-whisper would take whisper-tiny's. {_SAVE_THE_PROCESSOR}"
            )
        need = _BYTES_PER_PARAMETER * self._parameters
        require_memory(need, "CTranslate2's converter holds the model, and", "Or convert without --format.")

    def _write_weights(self, path: Path, advance: Advance) -> WrittenFile:
        """Runs the converter. Its other files stay in the scratch folder, for `_write_converted`."""
        self._convert(self._dtype, self.scratch / _CONVERTED)
        shutil.move(self.scratch / _CONVERTED / _WEIGHTS, path)
        advance(path.stat().st_size)
        return WrittenFile(FileRecord.of(path))

    def _write_converted(self, path: Path, advance: Advance) -> WrittenFile:
        made = self.scratch / _CONVERTED / path.name
        if path.name == _CONFIG:  # nothing reads the converter's version, and a rebuild would differ by it
            content = json_bytes({key: value for key, value in read_json(made).items() if key != "ctranslate2_version"})
        elif path.name == _TOKENIZER:
            content = _without_padding(self.plan.files.get(_TOKENIZER) or made.read_bytes())
        else:
            content = made.read_bytes().replace(b"\r\n", b"\n")
        return small_file(path.name, content).write(path, advance)

    def _convert(self, dtype: str, folder: Path) -> None:
        side_files = derived.side_files(self.plan, self.scratch)
        try:
            TORCH.call(convert, side_files, self.plan.tensors, dtype, folder.absolute())
        except FrameworkError as error:
            raise InputError(f"CTranslate2's converter failed: {error}. Upgrade it, or leave out --format.") from None


def _preprocessor_in(files: derived.Files) -> dict[str, Any]:
    """Returns the feature extractor's settings from either of transformers' files. faster-whisper reads the older."""
    nested = derived.settings_in(files, "processor_config.json").get("feature_extractor")
    if settings := nested or derived.settings_in(files, _PREPROCESSOR):
        return {key: value for key, value in settings.items() if key != "mel_filters"}
    raise InputError(f"The source has no feature extractor, so faster-whisper would guess one. {_SAVE_THE_PROCESSOR}")


def _without_padding(tokenizer: bytes) -> bytes:
    """Clears the padding and truncation that a tokenizer keeps from its last call, which faster-whisper obeys."""
    values = derived.settings_in({_TOKENIZER: tokenizer}, _TOKENIZER)
    if values.get("padding") or values.get("truncation"):
        return json_bytes(values | {"padding": None, "truncation": None}, sort_keys=False)
    return tokenizer


def convert(side_files: Path, tensors: Tensors, dtype: str, folder: Path) -> None:
    """In a worker: runs CTranslate2's converter, which makes `folder`, and adds a tokenizer.json if there is none."""
    from ctranslate2.converters import TransformersConverter

    config = transformers.AutoConfig.from_pretrained(side_files)
    weights = {}
    for name, tensor in tensors.items():
        values = tensor.whole().astype(FLOAT32)
        cast(from_array(values), named(dtype), name).whole()  # the converter would let a value overflow
        weights[name] = torch.from_numpy(values)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32
    )
    if (side_files / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(side_files)

    class Converter(TransformersConverter):  # type: ignore[misc]
        def load_model(self, *args: Any, **kwargs: Any) -> Any:
            return model

    Converter(str(side_files)).convert(str(folder), quantization=dtype)
    if not (side_files / "tokenizer.json").exists():
        transformers.AutoTokenizer.from_pretrained(side_files).backend_tokenizer.save(str(folder / "tokenizer.json"))


def read_model(path: Path) -> dict[str, LazyTensor]:
    """Returns the tensors of a model.bin, for which CTranslate2 has no reader in Python. Aliases are among them."""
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


def _read_int(file: BinaryIO, size: int) -> int:
    return int.from_bytes(file.read(size), "little")


def _read_string(file: BinaryIO) -> str:
    return file.read(_read_int(file, 2)).removesuffix(b"\0").decode()
