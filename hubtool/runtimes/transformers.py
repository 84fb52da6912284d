"""A release as a stock class of transformers loads it, and as sentence-transformers does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hubtool.checkpoints.tree import LocalTree
from hubtool.common.errors import CheckFailed, first_few
from hubtool.models import behaviour, sentences
from hubtool.models.meta_model import check_keys
from hubtool.models.running import as_state, lazily_or_whole, load, run_model
from hubtool.models.stock import StockClass, read_config
from hubtool.release.manifest import LoaderRecord
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Artifact, Run, Runtime, Samples
from hubtool.verification.torch_run import fingerprints, rounding_results, run_layers, watch_weights


@dataclass(frozen=True)
class TransformersRuntime(Runtime):
    stock: StockClass
    may_ignore: tuple[str, ...] = ("",)
    """Parts of the names of stored tensors that the class need not use. The default allows any."""

    @property
    def library(self) -> str:
        return "transformers"

    @property
    def title(self) -> str:
        return "transformers, with the release's own code," if self.stock.trust_remote_code else "Stock transformers"

    def stock_for(self, artifact: Artifact) -> StockClass:
        return self.stock

    def runs_tokenizer_code(self, artifact: Artifact) -> bool:
        return self.stock.trust_remote_code

    def check_names(self, artifact: Artifact) -> None:
        shapes = {name: tensor.shape for name, tensor in artifact.tensors.items()}
        unused = check_keys(artifact.folder, self.stock_for(artifact), shapes)
        if unused := [name for name in unused if not any(part in name for part in self.may_ignore)]:
            raise CheckFailed(f"With this config, {self.stock.name} has no use for {first_few(unused)}.")

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        return lazily_or_whole(artifact.tensors, lambda whole: self._run(artifact, samples, whole=whole))

    def replay(self, artifact: Artifact, inputs: Mapping[str, Array], dtype: str = "float32") -> dict[str, Array]:
        def run(whole: bool) -> dict[str, Array]:
            return run_model(rounding_results(self.load(artifact, whole=whole), dtype), inputs).outputs

        return lazily_or_whole(artifact.tensors, run)

    def load(self, artifact: Artifact, *, whole: bool) -> Any:
        stock = self.stock_for(artifact)
        return load(stock, read_config(artifact.folder, stock), as_state(artifact.tensors, whole=whole))[0]

    def outputs(self, model: Any, artifact: Artifact, samples: Samples) -> Run:
        """Runs the model. A subclass overrides this to give the outputs the reference model's names."""
        return run_model(model, samples.inputs)

    def facts(self, model: Any, config: Any, artifact: Artifact, samples: Samples) -> dict[str, Any]:
        folder = artifact.folder
        facts = {
            behaviour.SETTINGS: behaviour.settings_of(model),
            behaviour.PREPROCESSING: behaviour.preprocessing_in(
                {name: folder / name for name in behaviour.PROCESSOR_FILES}, config
            ),
            behaviour.PROCESSOR_TEMPLATE: behaviour.processor_template_in({p.name: p for p in folder.iterdir()}),
        }
        if model.can_generate():
            generation = behaviour.generation_config_in(folder / "generation_config.json", model)
            facts |= behaviour.generation_facts(generation)
        if samples.texts:
            tokenizer = behaviour.load_tokenizer(folder, config, trust_remote_code=self.runs_tokenizer_code(artifact))
            facts |= behaviour.tokenizer_facts(tokenizer, samples.texts)
        return facts

    def _run(self, artifact: Artifact, samples: Samples, *, whole: bool) -> Run:
        stock = self.stock_for(artifact)
        config = read_config(artifact.folder, stock)
        model, absent = load(stock, config, as_state(artifact.tensors, whole=whole))
        if absent:
            raise CheckFailed(
                f"{stock.name} finds no weights for {first_few(absent)}, and would initialize them randomly."
            )
        if samples.with_weights:
            watch_weights(model)
        run = self.outputs(model, artifact, samples)
        return replace(
            run,
            layers=run_layers(model, samples.layer_inputs),
            weights=fingerprints(model.state_dict()) if samples.with_weights else {},
            facts=run.facts | self.facts(model, config, artifact, samples),
        )


@dataclass(frozen=True)
class SentenceTransformersRuntime(TransformersRuntime):
    @property
    def library(self) -> str:
        return "sentence-transformers"

    @property
    def title(self) -> str:
        return self.library

    def check_names(self, artifact: Artifact) -> None:
        super().check_names(artifact)
        if not (artifact.folder / sentences.MODULES).is_file():
            raise CheckFailed(f"It has no {sentences.MODULES}, so it would lose the source's pooling and prompts.")

    def outputs(self, model: Any, artifact: Artifact, samples: Samples) -> Run:
        tree, trust = LocalTree(artifact.folder), self.stock.trust_remote_code
        small = [name for name in tree.names if "/" not in name]
        files = tree.fetch([*small, *sentences.module_files(tree)])
        run = super().outputs(model, artifact, samples)
        return sentences.with_embeddings(run, model, files, samples.texts, trust_remote_code=trust)


def runtime_for(stock: StockClass, files: Mapping[str, bytes]) -> tuple[Runtime, LoaderRecord]:
    """Returns the runtime, and its manifest record, for a transformers release with these small files."""
    trust = stock.trust_remote_code
    if sentences.MODULES in files:
        name = sentences.class_name(files.get(sentences.SETTINGS_FILE))
        record = LoaderRecord(library="sentence-transformers", name=name, trust_remote_code=trust)
        return SentenceTransformersRuntime(stock), record
    return TransformersRuntime(stock), LoaderRecord(library="transformers", name=stock.name, trust_remote_code=trust)
