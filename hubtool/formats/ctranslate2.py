"""Whisper in CTranslate2's format, for faster-whisper."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from hubtool.checkpoints.safetensors_reader import InFile
from hubtool.formats import derived
from hubtool.formats.base import Format, Written, write_small_file
from hubtool.gate.pieces import Candidate
from hubtool.gate.prove import Gate, prove
from hubtool.loaders.faster_whisper import LIBRARY, FasterWhisper, StockWhisper
from hubtool.recipes.schema import Recipe
from hubtool.release.card.facts import CardFacts
from hubtool.release.card.table import rounding_row
from hubtool.release.manifest import LoaderRecord
from hubtool.release.verification import Level, Verification
from hubtool.routes.base import WITHOUT_THE_GATE, Plan
from hubtool.runtime.errors import InputError
from hubtool.runtime.extras import require
from hubtool.runtime.files import json_bytes, read_json
from hubtool.runtime.frameworks import torch, transformers
from hubtool.runtime.progress import step
from hubtool.runtime.resources import require_memory
from hubtool.runtime.workers import TORCH, FrameworkError
from hubtool.tensors.dtypes import FLOAT32, named
from hubtool.tensors.lazy import LazyTensor, Tensors, from_array
from hubtool.tensors.ops import cast

_WEIGHTS, _CONFIG, _VOCABULARY = "model.bin", "config.json", "vocabulary.json"
_TOKENIZER, _PREPROCESSOR = "tokenizer.json", "preprocessor_config.json"
_STOCK_CLASS = "WhisperForConditionalGeneration"
_BYTES_PER_PARAMETER = 8  # the model in float32, its fused attention weights, and the rounded copy
_SAVE_THE_PROCESSOR = "Save it beside the weights, with AutoProcessor.from_pretrained(...).save_pretrained(...)."
_VERSION = 6
_TYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")


class CTranslate2(Format):
    name_suffix = "-ct2"

    def __init__(self, plan: Plan, recipe: Recipe, scratch: Path) -> None:
        super().__init__(plan, recipe, scratch)
        config = derived.settings_in(plan.files, _CONFIG)
        if config.get("model_type") != "whisper" or config.get("architectures") not in (None, [_STOCK_CLASS]):
            raise InputError(
                f"--format ctranslate2 is for {_STOCK_CLASS} alone. For another model, convert without --format, and "
                "give that folder to CTranslate2's ct2-transformers-converter."
            )
        if _TOKENIZER not in plan.files and "vocab.json" not in plan.files:
            raise InputError(
                f"The source has no tokenizer, and faster-whisper would take whisper-tiny's. {_SAVE_THE_PROCESSOR}"
            )
        self._preprocessor = _preprocessor_in(plan.files)
        self._dtype = recipe.dtype or "float16"
        self._parameters = sum(tensor.size for tensor in plan.tensors.values())
        need = _BYTES_PER_PARAMETER * self._parameters
        require_memory(need, "CTranslate2's converter holds the model, and", "Or convert without --format.")

    @staticmethod
    def require_tools(recipe: Recipe, level: Level) -> None:
        if recipe.quantize:
            raise InputError(
                "hubtool does not quantize for CTranslate2: int8's own error would hide a wrong model, and "
                'faster-whisper quantizes on loading. Leave out --quantize, and load with compute_type="int8".'
            )
        require("ctranslate2", ("ctranslate2", "torch", "transformers"), "--format ctranslate2")
        if level != "none":
            require("ctranslate2", ("faster_whisper",), "Verifying a CTranslate2 model", WITHOUT_THE_GATE)

    @property
    def size(self) -> int:
        return self._parameters * named(self._dtype).itemsize + sum(map(len, self.plan.files.values()))

    def scratch_size(self, level: Level) -> int:
        return self._parameters * 4 if level == "forward" else 0

    def write(self, folder: Path) -> Iterator[Written]:
        made = folder / ".converted"  # the converter wants a folder of its own
        self._convert(self._dtype, made, "Converting for CTranslate2")
        (made / _WEIGHTS).rename(folder / _WEIGHTS)
        config = read_json(made / _CONFIG)
        config.pop("ctranslate2_version", None)  # nothing reads it, and a rebuild would differ by it
        tokenizer = self.plan.files.get(_TOKENIZER) or (made / _TOKENIZER).read_bytes()
        small = {
            _CONFIG: json_bytes(config),
            _VOCABULARY: (made / _VOCABULARY).read_bytes().replace(b"\r\n", b"\n"),
            _TOKENIZER: _without_padding(tokenizer),
            _PREPROCESSOR: json_bytes(self._preprocessor),
        }
        shutil.rmtree(made)
        yield derived.finished(folder, _WEIGHTS)
        for name, content in (small | derived.terms_of(self.plan)).items():
            yield write_small_file(folder, name, content)

    def _convert(self, dtype: str, folder: Path, doing: str) -> None:
        side_files = derived.side_files(self.plan, self.scratch)
        try:
            with step(doing):
                TORCH.call(convert, side_files, self.plan.tensors, dtype, folder.absolute())
        except FrameworkError as error:
            raise InputError(f"CTranslate2's converter failed: {error}. Upgrade it, or leave out --format.") from None

    def prove(self, gate: Gate, folder: Path, *, allow_gaps: bool = False) -> Verification:
        if gate.level == "none":
            return Verification("none")
        side_files = derived.side_files(self.plan, self.scratch)
        of_plan = derived.prove_plan(gate, self.plan, side_files)
        if gate.level == "load":
            return prove(gate, Candidate(folder, {}), [FasterWhisper(folder)])
        twin = self.scratch / "float32"
        try:
            self._convert("float32", twin, "Converting in float32, to check")
            for name in (_CONFIG, _VOCABULARY, _TOKENIZER, _PREPROCESSOR):
                shutil.copyfile(folder / name, twin / name)
            truth = StockWhisper(side_files, self.plan.tensors)
            in_runtime = prove(
                derived.runtime_gate(gate, truth, read_model(twin / _WEIGHTS), {}),
                Candidate(folder, read_model(folder / _WEIGHTS)),
                [FasterWhisper(twin)],
                allow_gaps=allow_gaps,
            )
        finally:
            shutil.rmtree(twin, ignore_errors=True)
        return derived.with_rounding_loss(derived.joined(of_plan, in_runtime), self.plan, self._dtype)

    @property
    def card(self) -> CardFacts:
        facts = derived.card_of(self.plan, self.recipe, "ctranslate2.md.jinja", "ctranslate2", dtype=self._dtype)
        rows = {"Type": self._dtype} | rounding_row(self.plan.rounding_loss(self._dtype))
        return replace(facts, table=facts.table | rows)

    @property
    def loader_record(self) -> LoaderRecord:
        return LoaderRecord(library=LIBRARY, name="WhisperModel")


def _preprocessor_in(files: derived.Files) -> dict[str, Any]:
    """faster-whisper reads only the older of transformers' two files."""
    nested = derived.settings_in(files, "processor_config.json").get("feature_extractor")
    if settings := nested or derived.settings_in(files, _PREPROCESSOR):
        return {key: value for key, value in settings.items() if key != "mel_filters"}
    raise InputError(f"The source has no feature extractor, so faster-whisper would guess one. {_SAVE_THE_PROCESSOR}")


def _without_padding(tokenizer: bytes) -> bytes:
    """A tokenizer that is saved after training keeps its last call's settings, and faster-whisper would obey them."""
    values = derived.settings_in({_TOKENIZER: tokenizer}, _TOKENIZER)
    if values.get("padding") or values.get("truncation"):
        return json_bytes(values | {"padding": None, "truncation": None}, sort_keys=False)
    return tokenizer


def convert(side_files: Path, tensors: Tensors, dtype: str, folder: Path) -> None:
    """Makes `folder`, with a tokenizer.json too if the source has its tokenizer in older files."""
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
    """A tensor that is stored once for several names is given under each."""
    tensors = {}
    with path.open("rb") as file:
        if (version := _number(file, 4)) != _VERSION:
            raise InputError(
                f"{path} has CTranslate2's format {version}, and hubtool reads {_VERSION}. Upgrade hubtool."
            )
        _name(file), _number(file, 4)  # the kind of model, and its revision
        for _ in range(_number(file, 4)):
            name = _name(file)
            shape = tuple(_number(file, 4) for _ in range(_number(file, 1)))
            dtype, size = named(_TYPES[_number(file, 1)]), _number(file, 4)
            tensors[name] = LazyTensor(shape, dtype, InFile(path, file.tell(), dtype, math.prod(shape[1:])))
            file.seek(size, 1)
        for _ in range(_number(file, 4)):
            alias, original = _name(file), _name(file)
            tensors[alias] = tensors[original]
    return tensors


def _number(file: BinaryIO, size: int) -> int:
    return int.from_bytes(file.read(size), "little")


def _name(file: BinaryIO) -> str:
    return file.read(_number(file, 2)).removesuffix(b"\0").decode()
