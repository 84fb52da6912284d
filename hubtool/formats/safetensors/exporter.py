"""The default format: the model's tensors in safetensors shards, beside its small files."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from huggingface_hub import split_state_dict_into_shards_factory

from hubtool.cards.facts import CardFacts
from hubtool.checkpoints.safetensors_reader import read_safetensors
from hubtool.checkpoints.tree import LocalTree
from hubtool.checkpoints.weights import open_weights, weight_names
from hubtool.common.errors import CheckFailed, InputError, first_few
from hubtool.common.files import json_bytes, read_json
from hubtool.common.progress import Advance
from hubtool.common.text import as_flag, natural_order, parse_size
from hubtool.common.workers import Worker
from hubtool.formats.base import Exporter, ExportPlan
from hubtool.formats.files import DroppedFile, PlannedFile, StoredFiles, WrittenFile, small_file
from hubtool.formats.safetensors.bert4torch_config import DO_NOT_ASK_FOR_IT
from hubtool.formats.safetensors.in_bert4torch import LEAVE_IT_OUT, InBert4torch, plan_bert4torch, verify_in_bert4torch
from hubtool.formats.safetensors.writer import shard_size, write_shard, write_shard_in_worker
from hubtool.models.side_files import BERT4TORCH_CONFIG
from hubtool.release.checks import Check
from hubtool.release.manifest import FileRecord
from hubtool.release.scores import RELEASE
from hubtool.scoring.base import ScoredModel, SideFiles
from hubtool.scoring.in_torch import InTorch, main_runtime
from hubtool.streaming.dropped_files import recomputed_tensors
from hubtool.tensors.lazy import Tensors
from hubtool.verification.base import Artifact
from hubtool.verification.published import run_rounded_weights
from hubtool.verification.verifier import Verifier, verify_artifact

INDEX_NAME = "model.safetensors.index.json"


class SafetensorsExporter(Exporter):
    verifies_model = True

    def plan(self) -> ExportPlan:
        model = self.model
        shards = weight_files(model.stored(self.dtype), self.recipe.shard_size, model.reference.source_reader)
        files = model.files
        if self._bert4torch:  # it reads the shards itself, so they must all stay on the disk
            shards = [replace(shard, can_drop=False) for shard in shards]
            files = files | {BERT4TORCH_CONFIG: self._bert4torch.content}
        return ExportPlan(
            files=[*shards, *(small_file(name, content) for name, content in files.items())],
            loader=model.loader_record,
            source_reads=4,
            advise_smaller_files=self._advise_smaller_shards,
        )

    def card(self, sizes: Mapping[str, int]) -> CardFacts:
        facts = self.with_weight_rows(self.model.card, sizes)
        return replace(facts, values=facts.values | {"in_bert4torch": self._bert4torch})

    @cached_property
    def _bert4torch(self) -> InBert4torch | None:
        return plan_bert4torch(self.model, self.side_files, is_asked_for=self.recipe.bert4torch)

    def _advise_smaller_shards(self, largest: int) -> str:
        # A shard exceeds its limit by its header, and a tensor that is over the limit gets a shard of its own.
        stored, limit = self.model.stored(self.recipe.dtype), largest - largest // 50
        while limit > 0:
            files = weight_files(stored, parse_size(as_flag(limit)))
            index_size = sum(file.size for file in files if not file.can_drop)
            if max(file.size for file in files) + index_size <= largest:
                break
            limit -= largest // 10 + 1
        return f"write smaller shards with --max-shard-size {as_flag(limit)}" if limit > 0 else ""

    def verify(self, verifier: Verifier, stored: StoredFiles) -> list[Check]:
        try:
            artifact = _artifact(stored)
        except InputError as error:
            raise CheckFailed(str(error)) from None
        try:
            checks = verify_artifact(verifier, artifact, self.model.runtimes, allow_gaps=stored.is_foreign)
        except CheckFailed as failure:
            raise CheckFailed(f"{failure}{self._config_differences(stored.folder)}") from None
        checks += run_rounded_weights(verifier, artifact, self.model.runtimes)
        return [*checks, *self._verify_in_bert4torch(verifier, artifact, stored)]

    def _verify_in_bert4torch(self, verifier: Verifier, artifact: Artifact, stored: StoredFiles) -> list[Check]:
        if not self._bert4torch or (stored.is_foreign and not (stored.folder / BERT4TORCH_CONFIG).exists()):
            return []
        if stored.remote:
            raise InputError("bert4torch needs the weights on the disk. Free some space, or raise --max-disk.")
        advice = LEAVE_IT_OUT if self.model.bert4torch_config else DO_NOT_ASK_FOR_IT
        try:
            return verify_in_bert4torch(verifier, artifact, self._bert4torch)
        except CheckFailed as failure:
            raise CheckFailed(f"{failure} {advice}") from None

    def scored_models(self, stored: StoredFiles, files: SideFiles) -> list[ScoredModel]:
        artifact = _artifact(stored)
        library, load = main_runtime(self.model.runtimes, artifact)
        size = sum(tensor.nbytes for tensor in artifact.tensors.values())
        return [ScoredModel(RELEASE, library, InTorch(load, artifact.tensors, files), size)]

    def _config_differences(self, folder: Path) -> str:
        if "config.json" not in self.model.files:
            return ""
        if not (folder / "config.json").is_file():
            return " It has no config.json."
        ours, theirs = json.loads(self.model.files["config.json"]), read_json(folder / "config.json")
        keys = [key for key in ours if theirs.get(key, ours[key]) != ours[key]]
        keys = [key for key in keys if "dtype" not in key and "version" not in key]
        return f" config.json differs from the checkpoint's settings in {first_few(keys)}." if keys else ""


def _artifact(stored: StoredFiles) -> Artifact:
    tree = LocalTree(stored.folder)
    tree.names = sorted({*tree.names, *stored.remote})
    names = weight_names(tree)
    here = [stored.folder / name for name in names if name not in stored.remote]
    remote = {name: stored.remote[name] for name in names if name in stored.remote}
    tensors = open_weights(here, remote).tensors
    return Artifact(stored.folder, tensors, is_sharded=len(names) > 1, is_slow_to_read=bool(remote))


def assign_shards(tensors: Tensors, max_shard_bytes: int) -> dict[str, list[str]]:
    """Returns the names of each file's tensors, in an order that does not depend on the source's."""
    ordered = {name: tensors[name] for name in sorted(tensors, key=natural_order)}
    split = split_state_dict_into_shards_factory(
        ordered,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_bytes,
    )
    return dict(split.filename_to_tensors)


def weight_files(tensors: Tensors, max_shard_bytes: int, worker: Worker | None = None) -> list[PlannedFile]:
    """Returns the shards and, for more than one, their index. If given a worker, shards are written in it."""
    shards = assign_shards(tensors, max_shard_bytes)
    files = [shard_file(file, {name: tensors[name] for name in names}, worker) for file, names in shards.items()]
    if len(shards) == 1:
        return files
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, names in shards.items() for name in names},
    }
    return [*files, small_file(INDEX_NAME, json_bytes(index))]


def shard_file(name: str, tensors: Tensors, worker: Worker | None = None) -> PlannedFile:
    size = shard_size(tensors)

    def write(path: Path, advance: Advance) -> WrittenFile:
        if worker:
            sha256 = worker.submit(write_shard_in_worker, path, tensors).counting(advance)
        else:
            sha256 = write_shard(path, tensors, advance)
        return WrittenFile(FileRecord(size=size, sha256=sha256))

    def keep_for_verifying(path: Path) -> DroppedFile:
        return DroppedFile(recomputed_tensors(read_safetensors(path), tensors, name))

    return PlannedFile(
        name=name,
        size=size,
        can_drop=True,
        write=write,
        tensors=tensors,
        is_independent=True,
        keep_for_verifying=keep_for_verifying,
    )
