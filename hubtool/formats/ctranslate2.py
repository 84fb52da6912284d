"""Whisper in CTranslate2's format, for faster-whisper."""

import math
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from hubtool.cards.facts import CardFacts, weight_rows
from hubtool.cards.transformers import speech_settings
from hubtool.checkpoints.safetensors_reader import InFile
from hubtool.formats import derived
from hubtool.formats.base import Format, PlannedFile, StoredFiles, WrittenFile, small_file
from hubtool.gate.base import Candidate, Expected
from hubtool.gate.prove import Gate, in_worker, prove
from hubtool.gate.published import FineTune, judge_effect
from hubtool.loaders.faster_whisper import LIBRARY, FasterWhisper, StockWhisper
from hubtool.recipes.schema import Recipe
from hubtool.release.manifest import FileRecord, LoaderRecord
from hubtool.release.verification import Check, Level
from hubtool.routes.base import VERIFY_NONE_ADVICE
from hubtool.runtime.errors import InputError
from hubtool.runtime.extras import require
from hubtool.runtime.files import json_bytes, read_json
from hubtool.runtime.frameworks import torch, transformers
from hubtool.runtime.progress import Advance, step
from hubtool.runtime.resources import require_memory
from hubtool.runtime.workers import TORCH, FrameworkError
from hubtool.tensors.dtypes import FLOAT32, named
from hubtool.tensors.lazy import Array, LazyTensor, Tensors
from hubtool.tensors.ops import cast, rounding_without_bias, same_values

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
    most_source_reads = 7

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

    def prove(self, gate: Gate, stored: StoredFiles) -> list[Check]:
        self._refuse_unless_whisper()
        folder, side_files = stored.folder, derived.side_files(self.plan, self.scratch)
        of_plan = derived.prove_plan(gate, self.plan, side_files)
        if gate.level == "load":
            return prove(gate, Candidate(folder, {}), [FasterWhisper(folder)])
        float32_copy = self.scratch / "float32"
        try:
            with step("Converting in float32, to check"):
                self._convert("float32", float32_copy)
            for name in (*_FROM_CONVERTER, _PREPROCESSOR):
                shutil.copyfile(folder / name, float32_copy / name)
            exact = read_model(float32_copy / _WEIGHTS)
            if any(tensor.rounding_key for tensor in self.plan.tensors.values()):
                exact = {name: rounding_without_bias(tensor, name) for name, tensor in exact.items()}
            runtime_gate = derived.runtime_gate(gate, StockWhisper(side_files, self.plan.tensors), exact, {})
            candidate = Candidate(folder, read_model(folder / _WEIGHTS))
            in_runtime = prove(runtime_gate, candidate, [FasterWhisper(float32_copy)], allow_gaps=stored.is_foreign)
            if self.plan.before_merge and _is_rounded_to_nearest(candidate.tensors, exact):
                derived.require_nearest_keeps_adapter(gate, self.plan, self._dtype, side_files)
        finally:
            shutil.rmtree(float32_copy, ignore_errors=True)
        return [*of_plan, *in_runtime, *self._run_published(candidate, runtime_gate.expected(), side_files)]

    def _run_published(self, candidate: Candidate, expected: Expected, side_files: Path) -> list[Check]:
        """Runs model.bin itself, unless it has the float32 weights that have just been run."""
        if self._dtype == "float32":
            return []
        loader, planned, before_merge = FasterWhisper(candidate.folder), self.plan.tensors, self.plan.before_merge
        with step(f"Running {_WEIGHTS} in {LIBRARY}"):
            outputs = in_worker(loader, partial(loader.run, candidate, expected.trial)).outputs

        def in_transformers(tensors: Tensors, description: str) -> dict[str, Array]:
            return TORCH.submit(StockWhisper(side_files, tensors).run).watch(description).run.outputs

        trained = {"logits": expected.run.outputs["logits"]}
        base = in_transformers(planned | before_merge, "Running the base model") if before_merge else {}
        check = Check(
            kind="published",
            text=f"The published {self._dtype} weights were run in {LIBRARY}, against those in float32.",
            name="logits",
            subject=f"{self._dtype} weights",
            runtime=LIBRARY,
            runtime_version=loader.version(),
            against="the float32 weights in transformers",
        )
        fine_tune = FineTune({}, trained, base, planned, before_merge, in_transformers)
        return judge_effect(check, fine_tune, outputs, self._dtype)

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        values = {"dtype": self._dtype, "speech": speech_settings(self.plan.files)}
        return derived.card_of(self.plan, self.recipe, "ctranslate2.md.jinja", "ctranslate2", **values)

    def weight_rows(self, size: int) -> dict[str, str]:
        return weight_rows(self.plan.stored(self._dtype), size)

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
            config = {key: value for key, value in read_json(made).items() if key != "ctranslate2_version"}
            content = json_bytes(config | self._only_language())
        elif path.name == _TOKENIZER:
            content = _without_padding(self.plan.files.get(_TOKENIZER) or made.read_bytes())
        else:
            content = made.read_bytes().replace(b"\r\n", b"\n")
        return small_file(path.name, content).write(path, advance)

    def _only_language(self) -> dict[str, list[int]]:
        """faster-whisper reads no generation config, but it detects only the languages that `lang_ids` lists."""
        language = speech_settings(self.plan.files).get("language")
        ids = derived.settings_in(self.plan.files, "generation_config.json").get("lang_to_id") or {}
        return {"lang_ids": [ids[f"<|{language}|>"]]} if f"<|{language}|>" in ids else {}

    def _convert(self, dtype: str, folder: Path) -> None:
        side_files = derived.side_files(self.plan, self.scratch)
        try:
            TORCH.call(convert, side_files, self.plan.tensors, dtype, folder.absolute())
        except FrameworkError as error:
            raise InputError(f"CTranslate2's converter failed: {error}. Upgrade it, or leave out --format.") from None


def _is_rounded_to_nearest(stored: Tensors, exact: Tensors) -> bool:
    return all(
        same_values(tensor, cast(derived.to_nearest(exact[name]), tensor.dtype, name))
        for name, tensor in stored.items()
    )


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
        # The converter would round to nearest, which loses a faint adapter, and would let a value overflow.
        values = cast(tensor, named(dtype), name).whole().astype(FLOAT32)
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
