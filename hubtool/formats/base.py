"""The interface of an exporter, which turns a converted model into the files of one format."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from hubtool.cards.facts import CardFacts, weight_rows
from hubtool.cards.transformers import LOADS_IN
from hubtool.common.files import write_files
from hubtool.formats.files import PlannedFile, StoredFiles, small_file
from hubtool.recipes.schema import Recipe
from hubtool.release.checks import Check, Level
from hubtool.release.file_kinds import LICENSE_FILE, holds_weights
from hubtool.release.formats import DEFAULT_FORMAT, FORMATS, FormatSpec
from hubtool.release.manifest import LoaderRecord, Manifest
from hubtool.release.scores import RELEASE
from hubtool.routes.base import ConvertedModel
from hubtool.routes.table import ADAPTER_FAMILIES
from hubtool.scoring.base import Predictor, ScoredModel, SideFiles
from hubtool.verification.base import Artifact, Runtime
from hubtool.verification.verifier import Verifier, verify_outputs


@dataclass(frozen=True, kw_only=True)
class ExportPlan:
    """What an exporter knows before it writes anything."""

    files: Sequence[PlannedFile] = ()
    """The files that it can write one at a time, in this order. Only these can be streamed."""
    estimated: Mapping[str, int] = field(default_factory=dict)
    """The rough size of what `export` writes, by name or pattern."""
    loader: LoaderRecord
    scratch_size: int = 0
    """The most bytes that writing and verifying hold in the scratch folder at once."""
    source_reads: int = 7
    """How often a build may read each byte of the source's weights."""
    advise_smaller_files: Callable[[int], str] = lambda largest: ""
    """Returns what the user can do to keep each file under a size, if anything."""


@dataclass(frozen=True)
class Exporter:
    """A simple format overrides only `export` and `runtimes`."""

    model: ConvertedModel
    recipe: Recipe
    level: Level
    scratch: Path
    """A folder of its own, which is deleted once its release has been verified."""
    offline: bool = False
    given: Mapping[str, Path] = field(default_factory=dict)
    """Files to take as they are: an earlier build's `spec.machine_dependent`, or the one of `recipe.supplied`."""

    quant_types: ClassVar[Collection[str]] = ()
    """What `--quantize` may name, in lower case."""
    verifies_model: ClassVar[bool] = False
    """Whether `verify` runs the model's own tensors in its own runtimes. If not, the pipeline does that first."""

    @staticmethod
    def unused_options(recipe: Recipe) -> dict[str, str]:
        """Returns the stated keys that the format ignores, each with the error to raise if no other format uses it."""
        return {}

    @staticmethod
    def require_programs(recipe: Recipe, level: Level) -> None:
        """Raises if a program is missing. It is called before anything is downloaded."""

    @staticmethod
    def version_of(program: str) -> str:
        """Returns the version of one of the format's programs, for `doctor`. Raises if it is missing or too old."""
        raise NotImplementedError

    @staticmethod
    def commands(manifest: Manifest, repo: str | None, folder: Path, *, is_private: bool) -> list[str]:
        """Returns shell commands that run a release, from its repo or else from its folder."""
        return []

    def plan(self) -> ExportPlan:
        """Raises if the format cannot hold the model."""
        size = sum(tensor.nbytes for tensor in self.model.tensors.values())
        loader = LoaderRecord(library=self.spec.runtime, name="model")
        return ExportPlan(files=self.license_files(), estimated={self.spec.weights: size}, loader=loader)

    def tools_to_pin(self) -> dict[str, str]:
        """Returns the sha256 of each other project's converter that the build would run, for the lock file."""
        return {}

    def export(self, folder: Path) -> dict[str, str]:
        """Writes the files that are not planned one by one. Returns the version of each program that wrote them."""
        return {}

    def runtimes(self) -> Sequence[Runtime]:
        raise NotImplementedError

    def verify(self, verifier: Verifier, stored: StoredFiles) -> list[Check]:
        """Runs the files, whoever wrote them, on the reference model's samples. Raises CheckFailed if they differ."""
        artifact = Artifact(stored.folder, {})
        return [check for runtime in self.runtimes() for check in verify_outputs(verifier, artifact, runtime)]

    def scored_models(self, stored: StoredFiles, files: SideFiles) -> list[ScoredModel]:
        """Returns each published model as its runtime runs it on the user's samples."""
        return []

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        """Returns the card's facts, given the size of each file that this exporter wrote."""
        metadata = self.model.card.metadata | {"library_name": self.recipe.format}
        is_on_the_hub = self.model.family not in ADAPTER_FAMILIES
        same_model = self.recipe.related.get(DEFAULT_FORMAT) or (self.recipe.source.hub if is_on_the_hub else None)
        if same_model:
            metadata |= {"base_model": same_model, "base_model_relation": "quantized"}
        values = {
            "base": metadata.get("base_model"),
            "relation": metadata.get("base_model_relation"),
            "spec": self.spec,
        }
        table = {name: value for name, value in self.model.card.table.items() if name != LOADS_IN}
        facts = replace(self.model.card, template=self.spec.template, metadata=metadata, values=values, table=table)
        return self.with_weight_rows(facts, sizes)

    @property
    def spec(self) -> FormatSpec:
        return FORMATS[self.recipe.format]

    @property
    def dtype(self) -> str | None:
        """The type of the weights before any quantizing, or None for the source's."""
        return self.recipe.dtype

    def with_weight_rows(self, facts: CardFacts, sizes: Mapping[str, int]) -> CardFacts:
        size = sum(size for name, size in sizes.items() if holds_weights(name))
        return replace(facts, table=weight_rows(self.model.stored(self.dtype), size) | facts.table)

    def as_scored(self, predictor: Predictor, weights: Iterable[Path], name: str = RELEASE) -> ScoredModel:
        return ScoredModel(name, self.spec.runtime, predictor, sum(path.stat().st_size for path in weights))

    def license_files(self) -> list[PlannedFile]:
        """Returns the licence files, which go with the weights in any format."""
        return [small_file(name, content) for name, content in self.model.files.items() if LICENSE_FILE.fullmatch(name)]

    def side_files(self) -> Path:
        """Returns a folder with the model's config, tokenizer and other small files."""
        write_files(self.scratch / "side-files", self.model.files)
        return self.scratch / "side-files"


@dataclass(frozen=True)
class MultiTypeExporter(Exporter, ABC):
    """A format with several quantizations in one repo, to which a later build can add."""

    kept_types: Collection[str] = ()
    """The types that the destination already has, verified. They are on the card, but are not written or run."""

    @staticmethod
    @abstractmethod
    def files_by_type(names: Iterable[str]) -> dict[str, list[str]]:
        """Returns the weights files among a release's files, by quantization type."""

    @abstractmethod
    def types(self) -> list[str]:
        """Returns the release's types, in the order of `files_by_type`."""


def exporter_for(format: str) -> type[Exporter]:
    exporter: type[Exporter] = pkgutil.resolve_name(FORMATS[format].exporter)
    return exporter


def commands_for(manifest: Manifest | None, repo: str | None, folder: Path, *, is_private: bool = False) -> list[str]:
    if manifest is None or manifest.release_format not in FORMATS:
        return []
    return exporter_for(manifest.release_format).commands(manifest, repo, folder, is_private=is_private)
