"""Finds and opens the weights of a folder in the Hub's layout: one file, or shards with an index."""

import re
from collections.abc import Iterable
from pathlib import Path

from hubtool.checkpoints import torch_pickle
from hubtool.checkpoints.safetensors_reader import read_safetensors
from hubtool.checkpoints.tree import LocalTree, Tree, fetch_one
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.files import read_json
from hubtool.tensors.lazy import LazyTensor

# In transformers' order of preference.
MODEL_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
TENSOR_SUFFIXES = (".safetensors", *torch_pickle.SUFFIXES)


def is_loaded_as_weights(name: str) -> bool:
    """Whether some stock loader would read this file of a release folder as weights, perhaps in place of ours."""
    weights = r"([^/]*\.safetensors|pytorch_model[^/]*\.bin)(\.index\.json)?"  # bert4torch reads every .safetensors
    return name == "adapter_config.json" or bool(re.fullmatch(weights, name))


def weight_names(tree: Tree, choices: tuple[str, ...] = MODEL_FILES) -> list[str]:
    """The files that hold the weights, the index first if there is one."""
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


def read_tensor_file(path: Path) -> dict[str, LazyTensor]:
    return read_safetensors(path) if path.suffix == ".safetensors" else torch_pickle.read_torch_pickle(path)


def read_weights(paths: Iterable[Path]) -> dict[str, LazyTensor]:
    """The tensors of the files that `weight_names` listed."""
    tensors: dict[str, LazyTensor] = {}
    indexed: dict[str, Path] = {}
    for path in paths:
        if path.suffix == ".json":
            indexed = dict.fromkeys(read_json(path)["weight_map"], path)
            continue
        found = read_tensor_file(path)
        if repeated := sorted(found.keys() & tensors.keys()):
            raise InputError(f"{path} repeats {first_few(repeated)} from another shard. Fetch the whole model again.")
        tensors |= found
    if absent := sorted(indexed.keys() - tensors.keys()):
        raise InputError(f"{indexed[absent[0]]} lists {first_few(absent)}, but no shard has it. Fetch the model again.")
    return tensors


def weight_paths(folder: Path) -> list[Path]:
    tree = LocalTree(folder)
    return list(tree.fetch(weight_names(tree)).values())


def read_folder(folder: Path) -> dict[str, LazyTensor]:
    return read_weights(weight_paths(folder))
