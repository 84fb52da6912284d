"""Finds and opens safetensors and torch weights: one file, or shards with an index as on the Hub."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from hubtool.checkpoints import pickle_reader
from hubtool.checkpoints.checkpoint import Checkpoint, SecondReading
from hubtool.checkpoints.safetensors_reader import read_safetensors
from hubtool.checkpoints.stand_ins import fields_of
from hubtool.checkpoints.state_dicts import Keys, StateDicts, dotted, entry_at, find_state_dicts, tensors_at
from hubtool.checkpoints.torch_pickle import through_safetensors, through_torch
from hubtool.checkpoints.tree import LocalTree, Tree, fetch_one
from hubtool.checkpoints.unpickler import Share
from hubtool.common.errors import InputError, first_few
from hubtool.common.files import read_json
from hubtool.common.progress import log
from hubtool.tensors.lazy import LazyTensor, Tensors

# In transformers' order of preference.
MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
TENSOR_SUFFIXES = (".safetensors", *pickle_reader.SUFFIXES)
_TRAINING_STATE = re.compile(
    r"(.*/)?((optimizer|scheduler|scaler|rng_state|training_args)(_\d+)?\.(pt|pth|bin)|trained_outputs\..*)"
)
_SHARD = re.compile(r".*-\d{5}-of-\d{5}\.\w+")
_CLAIM = "Every tensor of the source, as hubtool reads it, equals what {} reads."


def is_loaded_as_weights(name: str) -> bool:
    """Whether a stock loader would read this file as weights, perhaps instead of the release's own."""
    weights = r"([^/]*\.safetensors|pytorch_model[^/]*\.bin)(\.index\.json)?"  # bert4torch reads every .safetensors
    return name == "adapter_config.json" or bool(re.fullmatch(weights, name))


def weight_names(tree: Tree, choices: tuple[str, ...] = MODEL_FILES) -> list[str]:
    """Returns the files that hold the weights, the index first if there is one."""
    first = next((name for name in choices if name in tree.names), None)
    if first is None:
        raise InputError(f"{tree.label} has no weights: none of {', '.join(choices)} is there. Check the path or id.")
    if not first.endswith(".json"):
        return [first]
    weight_map = read_json(fetch_one(tree, first)).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InputError(f"{first} in {tree.label} has no weight_map. Fetch it again.")
    shards = sorted(set(map(str, weight_map.values())))
    if absent := [shard for shard in shards if shard not in tree.names or "/" in shard]:
        raise InputError(f"{tree.label} lacks {first_few(absent)}, which {first} names. Fetch the whole model again.")
    return [first, *shards]


def locate_model(tree: Tree) -> list[str]:
    if tree.chosen:
        return weight_names(tree, (tree.chosen,)) if tree.chosen.endswith(".index.json") else []
    return weight_names(tree) if any(name in tree.names for name in MODEL_FILES) else []


def locate_lone_file(tree: Tree) -> list[str]:
    if tree.chosen:
        return [tree.chosen] if tree.chosen.endswith(TENSOR_SUFFIXES) else []
    found = [name for name in tree.names if name.endswith(TENSOR_SUFFIXES) and not _TRAINING_STATE.fullmatch(name)]
    if len(found) > 1:
        found = [name for name in found if "/" not in name]
    if any(_SHARD.fullmatch(name) for name in found):
        raise InputError(f"{tree.label} holds shards, but not their index.json. Copy or fetch the whole model again.")
    if len(found) > 1:
        raise InputError(f"{tree.label} holds {first_few(found)}. Pass the path of one file of weights.")
    return found


def open_tensor_file(path: Path) -> Checkpoint:
    checkpoint = open_with_shares(path)
    if any(isinstance(t.origin, Share) and t.origin.whole != t.shape for t in checkpoint.tensors.values()):
        raise InputError(
            f"{path} holds one rank's share of the weights. Pass the folder that holds every rank's file, "
            "each named as in model_rank_0.pt."
        )
    return checkpoint


def open_with_shares(path: Path) -> Checkpoint:
    """Opens a file whose tensors may be one rank's shares."""
    if path.suffix == ".safetensors":
        tensors = read_safetensors(path)
        reading = SecondReading(_CLAIM.format("the safetensors library"), through_safetensors(path, tensors))
        return Checkpoint(format="safetensors", tensors=tensors, second_readings=[reading])
    saved = pickle_reader.unpickle(path)

    def checkpoint_at(keys: Keys) -> Checkpoint:
        tensors = tensors_at(saved.content, keys)
        reading = SecondReading(_CLAIM.format("`torch.load`"), through_torch(path, tensors, keys))
        modules = frozenset(map(str, fields_of(getattr(entry_at(saved.content, keys), "_metadata", None))))
        return Checkpoint(
            format="torch", tensors=tensors, second_readings=[reading], saved=saved.content, modules=modules
        )

    return with_alternative(find_state_dicts(saved, path), checkpoint_at)


def with_alternative(found: StateDicts, checkpoint_at: Callable[[Keys], Checkpoint]) -> Checkpoint:
    """Returns the usual set of weights. If there are trained and averaged sets, the other is its `alternative`."""
    usual = replace(checkpoint_at(found.usual), key=dotted(found.usual), others=found.others)
    if found.averaged is None:
        return usual
    is_averaged = found.usual == found.averaged
    keys = found.trained if is_averaged else found.averaged
    alternative = replace(checkpoint_at(keys), key=dotted(keys))
    return replace(
        usual,
        is_averaged=is_averaged,
        alternative=replace(alternative, is_averaged=not is_averaged, others=found.others),
    )


def open_weights(paths: Iterable[Path], remote: Mapping[str, Tensors] | None = None) -> Checkpoint:
    """Opens one file, or those that `weight_names` listed. `remote` has the tensors of shards left on the Hub."""
    tensors: dict[str, LazyTensor] = {}
    for name, found in (remote or {}).items():
        _add_shard(tensors, found, name)
    indexed: dict[str, Path] = {}
    shards = []
    for path in paths:
        if path.suffix == ".json":
            indexed = dict.fromkeys(read_json(path)["weight_map"], path)
            continue
        shards.append(shard := open_tensor_file(path))
        _add_shard(tensors, shard.tensors, str(path))
    if absent := sorted(indexed.keys() - tensors.keys()):
        raise InputError(f"{indexed[absent[0]]} lists {first_few(absent)}, but no shard has it. Fetch the model again.")
    if remote:
        return Checkpoint(format="safetensors", tensors=tensors)
    if len(shards) == 1:
        return shards[0]
    second = {name: tensor for shard in shards for name, tensor in shard.second_readings[0].tensors.items()}
    reading = replace(shards[0].second_readings[0], tensors=second)
    return Checkpoint(format=shards[0].format, tensors=tensors, second_readings=[reading])


def _add_shard(tensors: dict[str, LazyTensor], found: Tensors, file: str) -> None:
    if repeated := sorted(found.keys() & tensors.keys()):
        raise InputError(f"{file} repeats {first_few(repeated)} from another shard. Fetch the whole model again.")
    tensors.update(found)


def read_tensor_file(path: Path) -> dict[str, LazyTensor]:
    return read_weights([path])


def read_weights(paths: Iterable[Path]) -> dict[str, LazyTensor]:
    """Returns only the usual set of tensors, and warns if the file has other sets."""
    listed = list(paths)
    checkpoint = open_weights(listed)
    warn_of_other_weights(checkpoint, listed[0].name)
    return checkpoint.tensors


def warn_of_other_weights(checkpoint: Checkpoint, file: str) -> None:
    passed_over = list(checkpoint.others)
    if checkpoint.alternative:
        passed_over.append(checkpoint.alternative.key)
    if passed_over:
        log.warning(f"{file} also holds weights under {first_few(passed_over)}. To use those, save them alone.")


def weight_paths(folder: Path) -> list[Path]:
    tree = LocalTree(folder)
    return list(tree.fetch(weight_names(tree)).values())


def read_folder(folder: Path) -> dict[str, LazyTensor]:
    return read_weights(weight_paths(folder))
