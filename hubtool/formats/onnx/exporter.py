"""Exports an encoder or an image classifier with torch.onnx, and verifies it in onnxruntime."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from hubtool.cards.facts import CardFacts
from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.files import json_bytes, sha256_of
from hubtool.common.progress import step
from hubtool.common.resources import require_memory
from hubtool.common.workers import TORCH, FrameworkError
from hubtool.formats import derived
from hubtool.formats.base import Exporter, ExportPlan
from hubtool.formats.files import StoredFiles, small_file
from hubtool.formats.onnx import graph, runtime
from hubtool.formats.onnx.runtime import LIBRARY, OnnxRuntime
from hubtool.models import sentences
from hubtool.recipes.schema import Recipe
from hubtool.release.checks import COSINE_DISTANCE, LABELS_CHANGED, Check
from hubtool.release.manifest import LoaderRecord
from hubtool.release.scores import RELEASE
from hubtool.runtimes.timm import TimmRuntime
from hubtool.runtimes.torchvision import TorchvisionRuntime
from hubtool.scoring.base import ScoredModel, SideFiles
from hubtool.scoring.in_torch import main_runtime
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Artifact
from hubtool.verification.recorded import Replay
from hubtool.verification.verifier import Verifier, in_worker, verify_outputs

_MODEL, _QUANTIZED = "onnx/model.onnx", "onnx/model_quantized.onnx"
_LARGEST_IN_ONE_FILE = 2_000_000_000  # protobuf's limit, less room for the graph
_GRAPH_BYTES = 5_000_000
_COPIES_IN_MEMORY = 3
_LIMITS = {COSINE_DISTANCE: 0.1, LABELS_CHANGED: 0.4}
_LIMIT_FOR_PICTURES = 0.75  # made-up pictures show nothing, so many classes are nearly tied


@dataclass(frozen=True)
class _Task:
    name: str
    """As transformers.js calls it."""
    outputs: tuple[str, ...] = ("logits",)


_IMAGES, _EMBEDDINGS = _Task("image-classification"), _Task("feature-extraction", ("last_hidden_state",))
# By the end of the name of the model's class.
_TASKS = {
    "ForSequenceClassification": _Task("text-classification"),
    "ForTokenClassification": _Task("token-classification"),
    "ForQuestionAnswering": _Task("question-answering", ("start_logits", "end_logits")),
    "ForImageClassification": _IMAGES,
}


class OnnxExporter(Exporter):
    quant_types = ("int8",)

    @staticmethod
    def unused_options(recipe: Recipe) -> dict[str, str]:
        advice = "hubtool writes ONNX in float32. Leave out --dtype. For a smaller file, pass --quantize int8."
        return {"dtype": advice} if recipe.dtype not in (None, "float32") else {}

    @property
    def dtype(self) -> str:
        return "float32"

    def plan(self) -> ExportPlan:
        files = [small_file(name, content) for name, content in self._small_files.items()]
        need = _COPIES_IN_MEMORY * self._bytes
        require_memory(need, "The ONNX exporter, which loads the whole model,", "Or remove onnx from --format.")
        return ExportPlan(
            files=files,
            estimated=dict.fromkeys(self._graphs, self._bytes + _GRAPH_BYTES),
            loader=LoaderRecord(library=LIBRARY, name="InferenceSession"),
            scratch_size=self._bytes if self.recipe.quantize else 0,
        )

    def export(self, folder: Path) -> dict[str, str]:
        model, path = self._replay, (folder / _MODEL).absolute()
        try:
            inputs = TORCH.call(runtime.batches, model.artifact.folder, takes_pictures=self._task is _IMAGES)["traced"]
            tracing = TORCH.submit(graph.export, model, inputs, self._task.outputs, path, is_external=self._is_external)
            tracing.watch("Exporting with torch.onnx")
            if self.recipe.quantize:
                self._quantize(folder, folder)
        except FrameworkError as error:
            raise InputError(f"This model cannot be exported to ONNX: {error}. Remove onnx from --format.") from None
        return {}

    def verify(self, verifier: Verifier, stored: StoredFiles) -> list[Check]:
        artifact, quantized = Artifact(stored.folder, {}), OnnxRuntime(_QUANTIZED)
        expect = partial(runtime.in_own_library, self._replay, self._task.outputs, takes_pictures=self._task is _IMAGES)
        if verifier.level == "forward":
            verifier = verifier.on_other_samples(f"the converted model in {self._replay.runtime.library}", expect)
        checks = verify_outputs(verifier, artifact, OnnxRuntime(_MODEL))
        if verifier.level != "forward":
            return checks
        checks.append(derived.require_same_files(stored.folder, self._small_files))
        if not self.recipe.quantize:
            return checks
        self._quantize(stored.folder, self.scratch)
        for again in (self.scratch / "onnx").iterdir():
            if sha256_of(again) != sha256_of(stored.folder / "onnx" / again.name):
                raise CheckFailed(f"Verification failed. {_QUANTIZED} is not what quantizing {_MODEL} gives.")
        expected, name = verifier.expected(), f"{self._task.outputs[0]} (many)"
        with step(f"Running {_QUANTIZED} in {LIBRARY}"):
            found = in_worker(quantized, partial(quantized.run, artifact, expected.samples)).outputs[name]
        metric, value = self._drift(expected.run.outputs[name], found)
        text = f"`{_QUANTIZED}` was run in {LIBRARY}, and its {metric} is within the limit."
        check = derived.published_check(_QUANTIZED, quantized, self._task.outputs[0], text)
        limit = _LIMIT_FOR_PICTURES if self._task is _IMAGES else _LIMITS[metric]
        return [*checks, derived.within_limit(replace(check, metric=metric, value=value, limit=limit))]

    def scored_models(self, stored: StoredFiles, files: SideFiles) -> list[ScoredModel]:
        _, load = main_runtime(self.model.runtimes, self._replay.artifact)
        return [
            self.as_scored(
                runtime.InOnnxRuntime(load, self.model.tensors, files, stored.folder / name),
                stored.folder.glob(f"{name}*"),
                RELEASE if name == _MODEL else name,
            )
            for name in self._graphs
        ]

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        facts, files = (
            super().card({name: size for name, size in sizes.items() if name.startswith(_MODEL)}),
            self.model.files,
        )
        config = derived.settings_in(files, "config.json")
        # transformers.js has three poolings, and no module after them but the normalization.
        is_plain = not any("Dense" in name for name in files) and _pooling_in(files) in ("mean", "cls", "last_token")
        in_javascript = "model_type" in config and "pretrained_cfg" not in config and is_plain
        values = {
            "task": self._task.name,
            "in_javascript": in_javascript,
            "is_reranker": self._task.name == "text-classification" and len(config.get("id2label", "ab")) == 1,
            "pooling": _pooling_in(files),
            "quantized": bool(self.recipe.quantize),
        }
        library = "transformers.js" if in_javascript else "onnx"
        metadata = facts.metadata | {"library_name": library, "tags": [*facts.metadata.get("tags", []), "onnx"]}
        return replace(facts, metadata=metadata, values=facts.values | values)

    def _drift(self, exact: Array, rough: Array) -> tuple[str, float]:
        if self._task is _EMBEDDINGS:
            first, second = (
                side[:, 0] if _pooling_in(self.model.files) == "cls" else side.sum(axis=1) for side in (exact, rough)
            )
            cosines = (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
            return COSINE_DISTANCE, float(max(0, 1 - cosines.min()))
        if exact.shape[-1] == 1:  # a reranker has no labels, so each pair of texts counts, by which scores higher
            pairs = np.triu_indices(len(exact), 1)
            return LABELS_CHANGED, float(np.mean(((exact > exact.T) != (rough > rough.T))[pairs]))
        return LABELS_CHANGED, float(np.mean((exact.argmax(-1) != rough.argmax(-1))[exact.any(axis=-1)]))

    def _quantize(self, source: Path, target: Path) -> None:
        (target / "onnx").mkdir(exist_ok=True)
        paths = (source / _MODEL).absolute(), (target / _QUANTIZED).absolute()
        TORCH.submit(graph.quantize, *paths, is_external=self._is_external).watch("Quantizing to int8")

    @cached_property
    def _task(self) -> _Task:
        files, name = self.model.files, derived.class_name_of(self.model.files)
        if isinstance(self.model.runtimes[0], TimmRuntime | TorchvisionRuntime):
            return _IMAGES
        for ending, task in _TASKS.items():
            if name.endswith(ending):
                return task
        is_encoder = name.endswith("Model") and not derived.is_text_decoder(files) and "tokenizer_config.json" in files
        if is_encoder and not derived.settings_in(files, "config.json").get("is_encoder_decoder"):
            return _EMBEDDINGS
        instead = (
            "whisper.cpp or ctranslate2"
            if "Whisper" in name
            else "gguf or mlx"
            if derived.is_text_decoder(files)
            else None
        )
        raise InputError(
            f"hubtool writes ONNX for embedding models, rerankers, classifiers and question answering, and this is a "
            f"{name}. " + (f"Use --format {instead}." if instead else "Remove onnx from --format.")
        )

    @cached_property
    def _small_files(self) -> dict[str, bytes]:
        files = {name: content for name, content in self.model.files.items() if not name.endswith(".py")}
        if self._task is not _IMAGES:
            files.setdefault("tokenizer.json", TORCH.call(runtime.tokenizer_json, self.side_files()))
        if self._is_external:
            chunks = {"use_external_data_format": {Path(name).name: 1 for name in self._graphs}}
            files["config.json"] = json_bytes(
                derived.settings_in(files, "config.json") | {"transformers.js_config": chunks}
            )
        return files

    @cached_property
    def _replay(self) -> Replay:
        return Replay(self.model.runtimes[0], Artifact(self.side_files(), self.model.tensors))

    @property
    def _graphs(self) -> list[str]:
        return [_MODEL, _QUANTIZED] if self.recipe.quantize else [_MODEL]

    @property
    def _bytes(self) -> int:
        return 4 * sum(tensor.size for tensor in self.model.tensors.values())

    @property
    def _is_external(self) -> bool:
        return self._bytes > _LARGEST_IN_ONE_FILE


def _pooling_in(files: derived.Files) -> str:
    """Returns a sentence-transformers model's pooling by transformers.js's name, or "mean" if the model states none."""
    modes = sentences.pooling_modes(files) if sentences.MODULES in files else []
    return " and ".join(modes).replace("lasttoken", "last_token") or "mean"
