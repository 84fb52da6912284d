"""A release as sentence-transformers loads it, and the choice between that and plain transformers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hubtool.checkpoints.tree import LocalTree
from hubtool.gate.pieces import Candidate, Loader, Run, Trial
from hubtool.loaders.transformers import TransformersLoader
from hubtool.models import sentences
from hubtool.models.stock import StockClass
from hubtool.release.manifest import LoaderRecord
from hubtool.runtime.errors import CheckFailed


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
    """For the release of a transformers model with these small files."""
    trust = stock.trust_remote_code
    if sentences.MODULES in files:
        name = sentences.class_name(files.get(sentences.SETTINGS_FILE))
        record = LoaderRecord(library="sentence-transformers", name=name, trust_remote_code=trust)
        return SentenceTransformersLoader(stock), record
    return TransformersLoader(stock), LoaderRecord(library="transformers", name=stock.name, trust_remote_code=trust)
