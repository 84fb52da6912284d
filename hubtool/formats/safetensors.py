"""The default format: the plan's tensors in safetensors shards, beside its small files."""

import json
from collections.abc import Iterator
from pathlib import Path

from hubtool.checkpoints.weights import read_weights, weight_paths
from hubtool.formats.base import Format, Written, write_small_file
from hubtool.formats.safetensors_writer import write_weights
from hubtool.gate.pieces import Candidate
from hubtool.gate.prove import Gate, prove
from hubtool.release.manifest import FileRecord
from hubtool.release.verification import Verification
from hubtool.runtime.errors import CheckFailed, InputError, first_few
from hubtool.runtime.files import read_json
from hubtool.runtime.progress import step


class Safetensors(Format):
    @property
    def size(self) -> int:
        tensors = self.plan.stored(self.recipe.dtype).values()
        return sum(tensor.nbytes for tensor in tensors) + sum(map(len, self.plan.files.values()))

    def write(self, folder: Path) -> Iterator[Written]:
        tensors = self.plan.stored(self.recipe.dtype)
        with step("Writing weights", sum(tensor.nbytes for tensor in tensors.values())) as advance:
            for name, sha256 in write_weights(folder, tensors, self.recipe.max_shard_size, advance).items():
                yield name, FileRecord(size=(folder / name).stat().st_size, sha256=sha256)
        for name, content in self.plan.files.items():
            yield write_small_file(folder, name, content)

    def prove(self, gate: Gate, folder: Path, *, allow_gaps: bool = False) -> Verification:
        if gate.level == "none":
            return Verification("none")
        try:
            paths = weight_paths(folder)
            candidate = Candidate(folder, read_weights(paths), is_sharded=len(paths) > 1)
        except InputError as error:
            raise CheckFailed(str(error)) from None
        try:
            return prove(gate, candidate, self.plan.loaders, allow_gaps=allow_gaps)
        except CheckFailed as failure:
            raise CheckFailed(f"{failure}{self._config_differences(folder)}") from None

    def _config_differences(self, folder: Path) -> str:
        if "config.json" not in self.plan.files:
            return ""
        if not (folder / "config.json").is_file():
            return " It has no config.json."
        ours, theirs = json.loads(self.plan.files["config.json"]), read_json(folder / "config.json")
        keys = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
        keys = [key for key in keys if "dtype" not in key and "version" not in key]
        return f" config.json differs from what the source calls for in: {first_few(keys)}." if keys else ""
