"""The default format: the plan's tensors in safetensors shards, beside its small files."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
from huggingface_hub import split_state_dict_into_shards_factory

from hubtool.checkpoints.tree import LocalTree
from hubtool.checkpoints.weights import open_weights, weight_names
from hubtool.formats.base import Format, Written, write_small_file
from hubtool.formats.sent_shards import remember_shard
from hubtool.gate.pieces import Candidate
from hubtool.gate.prove import Gate, prove
from hubtool.recipes.schema import Recipe
from hubtool.release.manifest import FileRecord
from hubtool.release.verification import Verification
from hubtool.routes.base import Plan
from hubtool.runtime.errors import CheckFailed, InputError, first_few
from hubtool.runtime.files import json_bytes, read_json
from hubtool.runtime.progress import Advance, step
from hubtool.runtime.text import natural_order
from hubtool.tensors.dtypes import SAFETENSORS_CODES
from hubtool.tensors.lazy import Tensors, raw_bytes

INDEX_NAME = "model.safetensors.index.json"
_BLOCKS_IN_FLIGHT = 8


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


def assign_shards(tensors: Tensors, max_shard_bytes: int) -> dict[str, list[str]]:
    """The tensors of each file, in an order that does not depend on the source's."""
    ordered = {name: tensors[name] for name in sorted(tensors, key=natural_order)}
    split = split_state_dict_into_shards_factory(
        ordered,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=max_shard_bytes,
    )
    return dict(split.filename_to_tensors)


def write_weights(folder: Path, tensors: Tensors, max_shard_bytes: int, advance: Advance) -> dict[str, str]:
    """Writes the shards and, for more than one, their index. Returns each file's sha256."""
    return dict(write_each(folder, tensors, max_shard_bytes, advance))


def write_each(folder: Path, tensors: Tensors, max_shard_bytes: int, advance: Advance) -> Iterator[tuple[str, str]]:
    """Yields each file's name and sha256, and starts the next file only when it is asked for."""
    shards = assign_shards(tensors, max_shard_bytes)
    for file, names in shards.items():
        yield file, _write_hashed(folder / file, _shard_bytes({name: tensors[name] for name in names}, advance))
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
            "weight_map": {name: file for file, names in shards.items() for name in names},
        }
        yield INDEX_NAME, _write_hashed(folder / INDEX_NAME, iter([memoryview(json_bytes(index))]))


def shard_size(tensors: Tensors) -> int:
    return len(_layout(tensors)[1]) + sum(tensor.nbytes for tensor in tensors.values())


def _layout(tensors: Tensors) -> tuple[list[str], bytes]:
    """The order of the tensors, and all that comes before them."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # widest first keeps each one aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": SAFETENSORS_CODES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return names, len(text).to_bytes(8, "little") + text


def _shard_bytes(tensors: Tensors, advance: Advance) -> Iterator[memoryview]:
    names, header = _layout(tensors)
    yield memoryview(header)
    for name in names:
        tensor = tensors[name]
        for (start, stop), block in zip(tensor.spans(), tensor.blocks(), strict=True):
            assert (block.dtype, block.shape) == (tensor.dtype, (stop - start, tensor.width)), name
            yield raw_bytes(block)
            advance(block.nbytes)


def _write_hashed(path: Path, chunks: Iterator[memoryview]) -> str:
    """Making the next chunks, hashing and writing all overlap: each releases the interpreter's lock."""
    digest = hashlib.sha256()
    # Once glibc has freed this much at once, it reuses freed blocks and stops faulting in fresh pages for each.
    np.empty(16 << 20, np.uint8)
    pending: deque[Future[object]] = deque()
    with path.open("wb") as file, ThreadPoolExecutor(1) as hasher, ThreadPoolExecutor(1) as writer:
        for chunk in chunks:
            pending.extend((hasher.submit(digest.update, chunk), writer.submit(file.write, chunk)))
            while len(pending) > 2 * _BLOCKS_IN_FLIGHT:
                pending.popleft().result()
        for future in pending:
            future.result()
    return digest.hexdigest()
