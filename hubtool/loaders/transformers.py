"""A release as a stock class of transformers loads it, and as sentence-transformers does."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from hubtool.checkpoints.tree import LocalTree
from hubtool.gate.base import Candidate, Loader, Run, Trial
from hubtool.gate.torch_run import fingerprints, rounding_results, run_layers, watch_weights
from hubtool.models import behaviour, sentences
from hubtool.models.meta_model import check_keys
from hubtool.models.running import as_state, lazily_or_whole, load, run_model
from hubtool.models.stock import StockClass, read_config
from hubtool.release.manifest import LoaderRecord
from hubtool.runtime.errors import CheckFailed, first_few
from hubtool.tensors.lazy import Array


@dataclass(frozen=True)
class TransformersLoader(Loader):
    stock: StockClass
    may_ignore: tuple[str, ...] = ("",)
    """Parts of the names of stored tensors that the class need not use. The default allows any."""

    @property
    def library(self) -> str:
        return "transformers"

    @property
    def title(self) -> str:
        return "transformers, with the release's own code," if self.stock.trust_remote_code else "Stock transformers"

    def stock_for(self, candidate: Candidate) -> StockClass:
        return self.stock

    def runs_tokenizer_code(self, candidate: Candidate) -> bool:
        return self.stock.trust_remote_code

    def check_names(self, candidate: Candidate) -> None:
        shapes = {name: tensor.shape for name, tensor in candidate.tensors.items()}
        unused = check_keys(candidate.folder, self.stock_for(candidate), shapes)
        if unused := [name for name in unused if not any(part in name for part in self.may_ignore)]:
            raise CheckFailed(f"With this config, {self.stock.name} has no use for {first_few(unused)}.")

    def run(self, candidate: Candidate, trial: Trial) -> Run:
        return lazily_or_whole(candidate.tensors, lambda whole: self._run(candidate, trial, whole=whole))

    def replay(self, candidate: Candidate, inputs: Mapping[str, Array], dtype: str = "float32") -> dict[str, Array]:
        stock = self.stock_for(candidate)

        def run(whole: bool) -> dict[str, Array]:
            model, _ = load(stock, read_config(candidate.folder, stock), as_state(candidate.tensors, whole=whole))
            return run_model(rounding_results(model, dtype), inputs).outputs

        return lazily_or_whole(candidate.tensors, run)

    def outputs(self, model: Any, candidate: Candidate, trial: Trial) -> Run:
        """Runs the model. A subclass overrides this to give the outputs the truth's names."""
        return run_model(model, trial.inputs)

    def facts(self, model: Any, config: Any, candidate: Candidate, trial: Trial) -> dict[str, Any]:
        folder = candidate.folder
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
        if trial.texts:
            tokenizer = behaviour.load_tokenizer(folder, config, trust_remote_code=self.runs_tokenizer_code(candidate))
            facts |= behaviour.tokenizer_facts(tokenizer, trial.texts)
        return facts

    def _run(self, candidate: Candidate, trial: Trial, *, whole: bool) -> Run:
        stock = self.stock_for(candidate)
        config = read_config(candidate.folder, stock)
        model, absent = load(stock, config, as_state(candidate.tensors, whole=whole))
        if absent:
            raise CheckFailed(f"{stock.name} finds no weights for {first_few(absent)}, and would make them up.")
        if trial.with_weights:
            watch_weights(model)
        run = self.outputs(model, candidate, trial)
        return replace(
            run,
            layers=run_layers(model, trial.layer_inputs),
            weights=fingerprints(model.state_dict()) if trial.with_weights else {},
            facts=run.facts | self.facts(model, config, candidate, trial),
        )


@dataclass(frozen=True)
class SentenceTransformersLoader(TransformersLoader):
    @property
    def library(self) -> str:
        return "sentence-transformers"

    @property
    def title(self) -> str:
        return self.library

    def check_names(self, candidate: Candidate) -> None:
        super().check_names(candidate)
        if not (candidate.folder / sentences.MODULES).is_file():
            raise CheckFailed(f"It has no {sentences.MODULES}, so it would lose the source's pooling and prompts.")

    def outputs(self, model: Any, candidate: Candidate, trial: Trial) -> Run:
        tree, trust = LocalTree(candidate.folder), self.stock.trust_remote_code
        small = [name for name in tree.names if "/" not in name]
        files = tree.fetch([*small, *sentences.module_files(tree)])
        run = super().outputs(model, candidate, trial)
        return sentences.with_embeddings(run, model, files, trial.texts, trust_remote_code=trust)


def loader_for(stock: StockClass, files: Mapping[str, bytes]) -> tuple[Loader, LoaderRecord]:
    """Returns the loader, and its manifest record, for a transformers release with these small files."""
    trust = stock.trust_remote_code
    if sentences.MODULES in files:
        name = sentences.class_name(files.get(sentences.SETTINGS_FILE))
        record = LoaderRecord(library="sentence-transformers", name=name, trust_remote_code=trust)
        return SentenceTransformersLoader(stock), record
    return TransformersLoader(stock), LoaderRecord(library="transformers", name=stock.name, trust_remote_code=trust)
