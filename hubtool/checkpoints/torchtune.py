"""Recognises the folder that torchtune saves after each epoch of a LoRA, which holds the model up to three times."""

import re

from hubtool.checkpoints.tree import Tree, config_in, fetch_one
from hubtool.checkpoints.weights import ADAPTER_FILES, MODEL_FILES, read_tensor_file
from hubtool.common.errors import InputError
from hubtool.tensors.dtypes import FLOAT32
from hubtool.tensors.lazy import Tensors

OWN_ADAPTER, MERGED_INDEX = "adapter_model.pt", MODEL_FILES[1]
ADAPTERS = (OWN_ADAPTER, *ADAPTER_FILES, "adapter_config.json")
MERGED = re.compile(r"(pytorch_)?model(-\d+-of-\d+\.(safetensors|bin)|\.(safetensors|bin)\.index\.json)")
# The models whose layers hubtool can match with torchtune's, and whether torchtune reorders their queries and keys.
REORDERS_HEADS = {"llama": True, "mistral": True, "gemma": True, "qwen2": False}


def own_adapter(tree: Tree) -> Tensors:
    """Returns the tensors of torchtune's own adapter file, or {} if the tree has none."""
    try:
        tensors = read_tensor_file(fetch_one(tree, OWN_ADAPTER)) if OWN_ADAPTER in tree.names else {}
    except InputError:  # the route reports a broken file, unless the recipe ignores it
        return {}
    return tensors if any(name.endswith(".lora_a.weight") for name in tensors) else {}


def is_read_as_merged(tree: Tree) -> bool:
    """Whether to take the merged weights. In 16 bits they are rounded to nearest, so the adapter is the better."""
    if not any(map(MERGED.fullmatch, tree.names)) or not (adapter := own_adapter(tree)):
        return False
    if tree.chosen:
        return bool(MERGED.fullmatch(tree.chosen))
    is_exact = all(tensor.dtype == FLOAT32 for tensor in adapter.values())
    return is_exact or config_in(tree).get("model_type") not in REORDERS_HEADS
