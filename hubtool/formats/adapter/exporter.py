"""The adapter itself, unmerged, as peft saves it. The adapter route plans its tensors and files."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from hubtool.cards.facts import CardFacts
from hubtool.checkpoints.safetensors_reader import read_safetensors
from hubtool.checkpoints.weights import ADAPTER_FILES
from hubtool.common.errors import CheckFailed, InputError
from hubtool.formats.base import Exporter, ExportPlan
from hubtool.formats.files import StoredFiles, small_file
from hubtool.formats.safetensors.exporter import shard_file
from hubtool.recipes.schema import Recipe
from hubtool.release.checks import Check
from hubtool.release.scores import RELEASE
from hubtool.routes.adapter.in_peft.runtime import PeftRuntime
from hubtool.scoring.base import ScoredModel, SideFiles
from hubtool.scoring.in_torch import InTorch
from hubtool.verification.base import Artifact
from hubtool.verification.verifier import Verifier, verify_artifact


class AdapterExporter(Exporter):
    verifies_model = True

    @staticmethod
    def unused_options(recipe: Recipe) -> dict[str, str]:
        keys = [key for key in ("dtype", "include_adapter") if getattr(recipe, key)]
        return {key: f"--format adapter publishes the adapter as it was trained, so leave out {key}." for key in keys}

    def plan(self) -> ExportPlan:
        weights = replace(shard_file(ADAPTER_FILES[0], self.model.stored(None)), can_drop=False)
        files = [weights, *(small_file(name, content) for name, content in self.model.files.items())]
        return ExportPlan(files=files, loader=self.model.loader_record, source_reads=4)

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        return self.with_weight_rows(self.model.card, sizes)

    def verify(self, verifier: Verifier, stored: StoredFiles) -> list[Check]:
        return verify_artifact(verifier, _artifact(stored), self.model.runtimes, allow_gaps=stored.is_foreign)

    def scored_models(self, stored: StoredFiles, files: SideFiles) -> list[ScoredModel]:
        """It has no size to compare with other formats', since it needs its base too."""
        (runtime,) = self.model.runtimes
        assert isinstance(runtime, PeftRuntime)
        predictor = InTorch(partial(runtime.load, _artifact(stored)), runtime.base.model.tensors, files)
        return [ScoredModel(RELEASE, runtime.library, predictor)]


def _artifact(stored: StoredFiles) -> Artifact:
    name = ADAPTER_FILES[0]
    try:
        return Artifact(stored.folder, stored.remote.get(name) or read_safetensors(stored.folder / name))
    except (InputError, FileNotFoundError) as error:
        raise CheckFailed(f"The release's {name} cannot be read: {error}") from None
