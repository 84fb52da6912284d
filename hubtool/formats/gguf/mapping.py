"""A model's tensors under llama.cpp's names, in its layout."""

import re
from dataclasses import dataclass, replace

import gguf
import numpy as np

from hubtool.common.errors import first_few
from hubtool.common.text import natural_order
from hubtool.formats.gguf.architectures import Decoder
from hubtool.formats.gguf.refusal import Unsupported
from hubtool.formats.gguf.tensor_types import StoredTensor, TensorType, encoded
from hubtool.tensors import ops
from hubtool.tensors.dtypes import FLOAT32
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Shape, Tensors, from_array
from hubtool.tensors.ops import same_values

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
_RECOMPUTED_ON_LOADING = "rotary_emb.inv_freq"
_OF_VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*")
_IN_A_LAYER = re.compile(r"model\.layers\.(?P<layer>\d+)\.(?P<rest>.+)")
_OF_ONE_EXPERT = re.compile(r"(?P<layer>.+\.experts)\.\d+\.(?P<part>\w+)\.weight")
_MIXTRAL_PARTS = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


def text_tensors(tensors: Tensors) -> dict[str, LazyTensor]:
    """Returns the language model's tensors, named as its own class saves them."""
    result = {}
    for name, tensor in tensors.items():
        if not _OF_VISION.fullmatch(name) and not name.endswith(_RECOMPUTED_ON_LOADING):
            bare = re.sub(r"^(model\.|language_model\.)*", "", name)
            result[bare if bare.startswith("lm_head.") else f"model.{bare}"] = tensor
    return result


def in_gguf(tensors: Tensors, decoder: Decoder) -> dict[str, StoredTensor]:
    """Returns any subset of a language model's tensors as llama.cpp needs them, before any rounding."""
    architecture = decoder.architecture
    names = gguf.get_tensor_name_map(architecture.kind, decoder.layers)
    result, unknown = {}, []
    for name, (shape, matrix) in _with_experts_stacked(tensors).items():
        new_name = names.get_name(name, (".weight", ".bias"))
        if new_name is None or (name.endswith(".bias") and new_name.split(".")[-2] not in architecture.biased):
            unknown.append(name)
        else:
            result[new_name] = encoded(
                StoredTensor(shape, TensorType.F32, _transformed(new_name, matrix, decoder)), TensorType.F32, name
            )
    if decoder.config["tie_word_embeddings"] and "lm_head.weight" in tensors:  # llama.cpp takes the embedding for it
        head = tensors["lm_head.weight"]
        result.setdefault(EMBEDDING, encoded(StoredTensor(head.shape, TensorType.F32, head), TensorType.F32, EMBEDDING))
        if same_values(head, tensors.get("model.embed_tokens.weight", head)):
            result.pop(HEAD, None)
            unknown = [name for name in unknown if name != "lm_head.weight"]
    if unknown:
        raise Unsupported(f"llama.cpp's {architecture.name} has no place for {first_few(unknown)}")
    return {name: result[name] for name in sorted(result, key=natural_order)}


def in_gguf_by_first_layers(tensors: Tensors, decoder: Decoder) -> dict[str, StoredTensor]:
    """Returns the same as `in_gguf`, with each layer converted as if it were the first of its kind.

    llama.cpp runs only those first layers. So a fault that depends on a layer's number shows as a difference here.
    """
    by_layer: dict[int | None, dict[str, LazyTensor]] = {}
    period = decoder.period
    for name, tensor in tensors.items():
        match = _IN_A_LAYER.fullmatch(name)
        layer = int(match["layer"]) if match else None
        as_first = f"model.layers.{int(match['layer']) % period}.{match['rest']}" if match else name
        by_layer.setdefault(layer, {})[as_first] = tensor
    return {
        re.sub(r"^blk\.\d+", f"blk.{layer}", name): stored
        for layer, group in by_layer.items()
        for name, stored in in_gguf(group, decoder).items()
    }


def _transformed(name: str, tensor: LazyTensor, decoder: Decoder) -> LazyTensor:
    architecture, module = decoder.architecture, name.split(".")[-2]
    if architecture.rotates_neighbours and module in ("attn_q", "attn_k"):
        tensor = replace(tensor, origin=_HalvesInterleaved(tensor, decoder.head_size))
    if architecture.adds_one_to_norms and module.endswith("norm"):
        tensor = ops.add_scaled(tensor, from_array(np.ones(tensor.shape, FLOAT32)), 1)
    if module == architecture.query_weight and decoder.query_scale != 1:
        tensor = ops.scaled(tensor, decoder.query_scale)
    return tensor


def _with_experts_stacked(tensors: Tensors) -> dict[str, tuple[Shape, LazyTensor]]:
    """Returns each tensor's shape and rows. A layer's experts become one tensor for each projection."""
    result: dict[str, tuple[Shape, LazyTensor]] = {}
    stacks: dict[str, list[LazyTensor]] = {}
    for stored_name in sorted(tensors, key=natural_order):
        name, tensor = stored_name.replace(".block_sparse_moe.", ".mlp."), tensors[stored_name]
        if one := _OF_ONE_EXPERT.fullmatch(name):
            stacks.setdefault(f"{one['layer']}.{_MIXTRAL_PARTS.get(one['part'], one['part'])}", []).append(tensor)
        elif len(tensor.shape) == 3:  # as transformers 5 holds them in memory
            experts = [ops.item_of(tensor, index) for index in range(tensor.rows)]
            if name.endswith(".gate_up_proj"):
                half = tensor.shape[1] // 2
                for part, start in (("gate_proj", 0), ("up_proj", half)):
                    stacks[name.replace("gate_up_proj", part)] = [
                        ops.slice_rows(each, start, start + half) for each in experts
                    ]
            else:
                stacks[name] = experts
        elif tensor.shape[:-1] == (1,):  # a gate of one row, which llama.cpp holds as a vector
            result[name] = tensor.shape[1:], ops.item_of(tensor, 0)
        else:
            result[name] = tensor.shape, tensor
    return result | {
        f"{name}.weight": ((len(parts), *parts[0].shape), ops.joined_rows(parts)) for name, parts in stacks.items()
    }


@dataclass(frozen=True)
class _HalvesInterleaved(Rows):
    """Reorders the rows of each head from a1 a2 ... b1 b2 ... to a1 b1 a2 b2 ..."""

    tensor: LazyTensor
    head_size: int

    def read(self, start: int, stop: int) -> Array:
        head, place = np.divmod(np.arange(start, stop), self.head_size)
        rows = head * self.head_size + place % 2 * (self.head_size // 2) + place // 2
        first = int(rows.min())
        return np.asarray(self.tensor.read_rows(first, int(rows.max()) + 1)[rows - first])
