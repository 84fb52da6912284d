"""Runs CTranslate2's own converter, and verifies its files in faster-whisper."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hubtool.cards.facts import CardFacts
from hubtool.cards.transformers import speech_settings
from hubtool.common.errors import InputError
from hubtool.common.files import json_bytes, read_json, write_files
from hubtool.common.frameworks import torch, transformers
from hubtool.common.progress import step
from hubtool.common.resources import require_memory
from hubtool.common.workers import TORCH, FrameworkError
from hubtool.formats import derived
from hubtool.formats.base import Exporter, ExportPlan
from hubtool.formats.ctranslate2.model_file import read_model
from hubtool.formats.ctranslate2.runtime import LIBRARY, FasterWhisper, InFasterWhisper, in_transformers
from hubtool.formats.files import StoredFiles, small_file
from hubtool.recipes.schema import Recipe
from hubtool.release.checks import Check
from hubtool.release.manifest import LoaderRecord
from hubtool.scoring.base import ScoredModel, SideFiles
from hubtool.tensors.dtypes import FLOAT32, named
from hubtool.tensors.lazy import Array, Tensors
from hubtool.tensors.ops import cast, rounding_without_bias, same_values
from hubtool.verification.base import Artifact, Expected
from hubtool.verification.verifier import Verifier, in_worker, verify_artifact, verify_outputs

_WEIGHTS, _CONFIG, _VOCABULARY = "model.bin", "config.json", "vocabulary.json"
_TOKENIZER, _PREPROCESSOR = "tokenizer.json", "preprocessor_config.json"
_FROM_CONVERTER = (_CONFIG, _VOCABULARY, _TOKENIZER)
_HEADER_BYTES = 100_000  # more than the names and shapes of the largest Whisper take
_STOCK_CLASS = "WhisperForConditionalGeneration"
_BYTES_PER_PARAMETER = 8  # the model in float32, its fused attention weights, and the rounded copy
_SAVE_THE_PROCESSOR = "Save it beside the weights, with AutoProcessor.from_pretrained(...).save_pretrained(...)."


class CTranslate2Exporter(Exporter):
    @staticmethod
    def unused_options(recipe: Recipe) -> dict[str, str]:
        advice = (
            "hubtool does not quantize for CTranslate2, since faster-whisper does that when it loads the model. "
            'Leave out --quantize, and load with compute_type="int8".'
        )
        return {"quantize": advice} if recipe.quantize else {}

    @property
    def dtype(self) -> str:
        return self.recipe.dtype or "float16"

    def plan(self) -> ExportPlan:
        self._refuse_unless_whisper()
        weights_size = self._parameters * named(self.dtype).itemsize
        small_size = sum(map(len, self.model.files.values()))
        return ExportPlan(
            files=[small_file(_PREPROCESSOR, json_bytes(_preprocessor_in(self.model.files))), *self.license_files()],
            estimated={_WEIGHTS: weights_size + _HEADER_BYTES} | dict.fromkeys(_FROM_CONVERTER, small_size),
            loader=LoaderRecord(library=LIBRARY, name="WhisperModel"),
            scratch_size=4 * self._parameters if self.level == "forward" else weights_size,
        )

    def export(self, folder: Path) -> dict[str, str]:
        made = self.scratch / "converted"
        with step("Converting with CTranslate2"):
            self._convert(self.dtype, made)
        shutil.move(made / _WEIGHTS, folder / _WEIGHTS)
        config = read_json(made / _CONFIG) | self._only_language()
        config.pop("ctranslate2_version", None)  # nothing reads it, and a rebuild would differ by it
        small_files = {
            _CONFIG: json_bytes(config),
            _TOKENIZER: _without_padding(self.model.files.get(_TOKENIZER) or (made / _TOKENIZER).read_bytes()),
            _VOCABULARY: (made / _VOCABULARY).read_bytes().replace(b"\r\n", b"\n"),
        }
        write_files(folder, small_files)
        return {}

    def verify(self, verifier: Verifier, stored: StoredFiles) -> list[Check]:
        self._refuse_unless_whisper()
        folder, side_files = stored.folder, self.side_files()
        if verifier.level == "load":
            return verify_outputs(verifier, Artifact(folder, {}), FasterWhisper(folder))

        float32_copy = self.scratch / "float32"
        with step("Converting a float32 copy, to verify it"):
            self._convert("float32", float32_copy)
        for name in (*_FROM_CONVERTER, _PREPROCESSOR):
            shutil.copyfile(folder / name, float32_copy / name)
        exact = read_model(float32_copy / _WEIGHTS)
        if any(tensor.rounding_key for tensor in self.model.tensors.values()):
            exact = {name: rounding_without_bias(tensor, name) for name, tensor in exact.items()}
        expect = partial(in_transformers, side_files, self.model.tensors)
        of_clip = replace(verifier.on_other_samples("the converted model in transformers", expect), planned=exact)
        artifact = Artifact(folder, read_model(folder / _WEIGHTS))
        checks = verify_artifact(of_clip, artifact, [FasterWhisper(float32_copy)], allow_gaps=stored.is_foreign)
        if self.model.before_merge and _is_rounded_to_nearest(artifact.tensors, exact):
            derived.require_nearest_keeps_adapter(verifier, self.model, self.dtype, side_files)
        return [*checks, *self._run_published(artifact, of_clip.expected(), side_files)]

    def _run_published(self, artifact: Artifact, expected: Expected, side_files: Path) -> list[Check]:
        """Runs model.bin itself, unless it has the float32 weights that have just been run."""
        if self.dtype == "float32":
            return []
        runtime = FasterWhisper(artifact.folder)
        with step(f"Running {_WEIGHTS} in {LIBRARY}"):
            outputs = in_worker(runtime, partial(runtime.run, artifact, expected.samples)).outputs

        def run_other(tensors: Tensors, description: str) -> dict[str, Array]:
            return TORCH.submit(in_transformers, side_files, tensors).watch(description).run.outputs

        trained = {"logits": expected.run.outputs["logits"]}
        return derived.judge_rounding(self.model, runtime, self.dtype, trained, outputs, run_other)

    def scored_models(self, stored: StoredFiles, files: SideFiles) -> list[ScoredModel]:
        predictor = InFasterWhisper(stored.folder, speech_settings(self.model.files))
        return [self.as_scored(predictor, [stored.folder / _WEIGHTS])]

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        facts = super().card(sizes)
        return replace(facts, values=facts.values | {"dtype": self.dtype, "speech": speech_settings(self.model.files)})

    @property
    def _parameters(self) -> int:
        return sum(tensor.size for tensor in self.model.tensors.values())

    def _refuse_unless_whisper(self) -> None:
        config = derived.settings_in(self.model.files, _CONFIG)
        if config.get("model_type") != "whisper" or config.get("architectures") not in (None, [_STOCK_CLASS]):
            raise InputError(
                f"--format ctranslate2 supports only {_STOCK_CLASS}. Remove ctranslate2 from --format, and give the "
                "safetensors release to CTranslate2's ct2-transformers-converter."
            )
        if _TOKENIZER not in self.model.files and "vocab.json" not in self.model.files:
            raise InputError(
                f"The source has no tokenizer, and faster-whisper would take whisper-tiny's. {_SAVE_THE_PROCESSOR}"
            )
        need = _BYTES_PER_PARAMETER * self._parameters
        require_memory(
            need, "CTranslate2's converter, which loads the whole model,", "Or remove ctranslate2 from --format."
        )

    def _only_language(self) -> dict[str, list[int]]:
        """faster-whisper reads no generation config, but it detects only the languages that `lang_ids` lists."""
        language = speech_settings(self.model.files).get("language")
        ids = derived.settings_in(self.model.files, "generation_config.json").get("lang_to_id") or {}
        return {"lang_ids": [ids[f"<|{language}|>"]]} if f"<|{language}|>" in ids else {}

    def _convert(self, dtype: str, folder: Path) -> None:
        try:
            TORCH.call(convert, self.side_files(), self.model.tensors, dtype, folder.absolute())
        except FrameworkError as error:
            raise InputError(
                f"CTranslate2's converter failed: {error}. Upgrade it, or remove ctranslate2 from --format."
            ) from None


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
