"""The default format: the plan's tensors in safetensors shards, beside its small files."""

import json
from collections.abc import Iterator
from pathlib import Path

from hubtool.checkpoints.tree import LocalTree
from hubtool.checkpoints.weights import open_weights, weight_names
from hubtool.formats.base import Format, Written, write_small_file
from hubtool.formats.safetensors_writer import INDEX_NAME, assign_shards, shard_size, write_each
from hubtool.formats.sent_shards import remember_shard
from hubtool.gate.pieces import Candidate
from hubtool.gate.prove import Gate, prove
from hubtool.recipes.schema import Recipe
from hubtool.release.manifest import FileRecord
from hubtool.release.verification import Verification
from hubtool.routes.base import Plan
from hubtool.runtime.errors import CheckFailed, InputError, first_few
from hubtool.runtime.files import read_json
from hubtool.runtime.progress import step
from hubtool.tensors.lazy import Tensors


class Safetensors(Format):
    def __init__(self, plan: Plan, recipe: Recipe, scratch: Path) -> None:
        super().__init__(plan, recipe, scratch)
        self.streamed: dict[str, Tensors] = {}
        """The tensors of each shard that is on the Hub, and not in the folder."""
        self._stored, self._remembers_shards = plan.stored(recipe.dtype), False
        self._room: int | None = None

    @property
    def size(self) -> int:
        return sum(tensor.nbytes for tensor in self._stored.values()) + sum(map(len, self.plan.files.values()))

    @property
    def room(self) -> int:
        return self._room or self.size

    def shard_sizes(self, max_shard_size: int | None = None) -> dict[str, int]:
        shards = assign_shards(self._stored, max_shard_size or self.recipe.max_shard_size)
        return {file: shard_size({name: self._stored[name] for name in names}) for file, names in shards.items()}

    def stream(self, *, room: int, for_the_gate: bool) -> None:
        """From now on, a shard may be deleted once it has been yielded."""
        self._room, self._remembers_shards = room, for_the_gate

    def write(self, folder: Path) -> Iterator[Written]:
        with step("Writing weights", sum(tensor.nbytes for tensor in self._stored.values())) as advance:
            for name, sha256 in write_each(folder, self._stored, self.recipe.max_shard_size, advance):
                if self._remembers_shards and name != INDEX_NAME:
                    self.streamed[name] = remember_shard(folder / name, self._stored)
                yield name, FileRecord(size=(folder / name).stat().st_size, sha256=sha256)
        for name, content in self.plan.files.items():
            yield write_small_file(folder, name, content)

    def prove(self, gate: Gate, folder: Path, *, allow_gaps: bool = False) -> Verification:
        if gate.level == "none":
            return Verification("none")
        try:
            candidate = self._candidate(folder)
        except InputError as error:
            raise CheckFailed(str(error)) from None
        try:
            return prove(gate, candidate, self.plan.loaders, allow_gaps=allow_gaps)
        except CheckFailed as failure:
            raise CheckFailed(f"{failure}{self._config_differences(folder)}") from None

    def _candidate(self, folder: Path) -> Candidate:
        tree = LocalTree(folder)
        tree.names = sorted({*tree.names, *self.streamed})
        names = weight_names(tree)
        here = [folder / name for name in names if name not in self.streamed]
        tensors = open_weights(here, {name: self.streamed[name] for name in names if name in self.streamed}).tensors
        return Candidate(folder, tensors, is_sharded=len(names) > 1, is_streamed=bool(self.streamed))

    def _config_differences(self, folder: Path) -> str:
        if "config.json" not in self.plan.files:
            return ""
        if not (folder / "config.json").is_file():
            return " It has no config.json."
        ours, theirs = json.loads(self.plan.files["config.json"]), read_json(folder / "config.json")
        keys = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
        keys = [key for key in keys if "dtype" not in key and "version" not in key]
        return f" config.json differs from what the source calls for in: {first_few(keys)}." if keys else ""
