"""The adapter itself, unmerged, as peft saves it. The adapter route plans its tensors and files."""

from dataclasses import replace

from hubtool.checkpoints.safetensors_reader import read_safetensors
from hubtool.checkpoints.weights import ADAPTER_FILES
from hubtool.formats.base import Format, PlannedFile, StoredFiles, small_file
from hubtool.formats.safetensors import shard_file
from hubtool.gate.base import Candidate
from hubtool.gate.prove import Gate, prove
from hubtool.recipes.schema import Recipe
from hubtool.release.verification import Check
from hubtool.runtime.errors import CheckFailed, InputError


class Adapter(Format):
    name_suffix = "-lora"

    @staticmethod
    def check_recipe(recipe: Recipe) -> None:
        if stated := [key for key in ("quantize", "dtype", "include_adapter") if getattr(recipe, key)]:
            raise InputError(f"--format adapter publishes the adapter as it was trained, so leave out {stated[0]}.")

    @staticmethod
    def disk_ratio(recipe: Recipe) -> int:
        return 0

    def files(self) -> list[PlannedFile]:
        if self.plan.loader_record.library != "peft":
            raise InputError("--format adapter needs a PEFT adapter as its source. Leave it out.")
        weights = replace(shard_file(ADAPTER_FILES[0], self.plan.stored(None)), can_drop=False)
        return [weights, *(small_file(name, content) for name, content in self.plan.files.items())]

    def prove(self, gate: Gate, stored: StoredFiles) -> list[Check]:
        name = ADAPTER_FILES[0]
        try:
            tensors = stored.remote.get(name) or read_safetensors(stored.folder / name)
        except (InputError, FileNotFoundError) as error:
            raise CheckFailed(f"The release's {name} cannot be read: {error}") from None
        return prove(gate, Candidate(stored.folder, tensors), self.plan.loaders, allow_gaps=stored.is_foreign)
