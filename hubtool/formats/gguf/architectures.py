"""The architectures that hubtool writes, and what llama.cpp calls their tensors and sizes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import gguf
import numpy as np

from hubtool.formats.gguf.refusal import Unsupported
from hubtool.runtime.errors import first_few
from hubtool.runtime.text import natural_order
from hubtool.tensors.lazy import Array, LazyTensor, Rows, Tensors
from hubtool.tensors.ops import same_values

Config = Mapping[str, Any]
EMBEDDING, HEAD = "token_embd.weight", "output.weight"

_OUTSIDE_BLOCKS = {"embed_tokens.weight": EMBEDDING, "norm.weight": "output_norm.weight", "lm_head.weight": HEAD}
_IN_EVERY_BLOCK = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_QKV = frozenset({"attn_q", "attn_k", "attn_v"})
_RECOMPUTED_ON_LOADING = "rotary_emb.inv_freq"


@dataclass(frozen=True, kw_only=True)
class Architecture:
    name: str
    """llama.cpp's name for the architecture."""
    stock_class: str
    defaults: Config
    """The values that transformers uses for keys that config.json lacks."""
    modules: Mapping[str, str] = field(default_factory=lambda: _IN_EVERY_BLOCK)
    biased: frozenset[str] = frozenset()
    """The modules whose bias llama.cpp applies."""
    rotates_neighbours: bool = False
    """Whether llama.cpp's RoPE rotates adjacent pairs, where transformers' rotates the two halves of a head."""


_DEFAULTS = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10_000.0, "tie_word_embeddings": False}
_QWEN_DEFAULTS = _DEFAULTS | {"max_position_embeddings": 32_768, "use_sliding_window": False, "sliding_window": 4096}

# By `model_type`.
ARCHITECTURES = {
    "llama": Architecture(
        name="llama",
        stock_class="LlamaForCausalLM",
        defaults=_DEFAULTS | {"max_position_embeddings": 2048},
        biased=_QKV | {"attn_output", "ffn_gate", "ffn_up", "ffn_down"},
        rotates_neighbours=True,
    ),
    "mistral": Architecture(
        name="llama",
        stock_class="MistralForCausalLM",
        defaults=_DEFAULTS | {"max_position_embeddings": 131_072, "sliding_window": 4096},
        rotates_neighbours=True,
    ),
    "qwen2": Architecture(name="qwen2", stock_class="Qwen2ForCausalLM", defaults=_QWEN_DEFAULTS, biased=_QKV),
    "qwen3": Architecture(
        name="qwen3",
        stock_class="Qwen3ForCausalLM",
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        modules=_IN_EVERY_BLOCK | {"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"},
    ),
}


def architecture_of(stated: Config) -> tuple[Architecture, Config]:
    """Returns the config's architecture, and the config with its defaults filled in. Raises if it is unsupported."""
    if (architecture := ARCHITECTURES.get(str(stated.get("model_type")))) is None:
        raise Unsupported(f"its model_type is {stated.get('model_type')!r}, and not one of {', '.join(ARCHITECTURES)}")
    config = {**architecture.defaults, **stated}
    if (classes := config.get("architectures")) and classes != [architecture.stock_class]:
        raise Unsupported(f"it is a {first_few(classes)}, and not a {architecture.stock_class}")
    if config.get("auto_map"):
        raise Unsupported("it comes with code of its own")
    if config["hidden_act"] not in ("silu", "swish"):
        raise Unsupported(f"its activation is {config['hidden_act']!r}, where llama.cpp would use SiLU")
    # The gate's inputs are shorter than any real window, so it would not notice that llama.cpp has none here.
    if "sliding_window" in architecture.defaults and config.get("use_sliding_window", True):
        window = config["sliding_window"]
        if window and window < config["max_position_embeddings"]:
            raise Unsupported(f"it attends to a sliding window of {window} tokens, which llama.cpp would ignore")
    return architecture, config


def renamed(tensors: Tensors, architecture: Architecture, config: Config) -> dict[str, LazyTensor]:
    """Returns any subset of a model's tensors under llama.cpp's names, with their rows in its order."""
    result, unknown = {}, []
    for name, tensor in tensors.items():
        if new_name := _name_in_gguf(name.removeprefix("model."), architecture):
            if architecture.rotates_neighbours and re.search(r"\.attn_[qk]\.", new_name):
                tensor = replace(tensor, origin=_HalvesInterleaved(tensor, head_size(config)))
            result[new_name] = tensor
        elif not name.endswith(_RECOMPUTED_ON_LOADING):
            unknown.append(name)
    if unknown:
        raise Unsupported(f"llama.cpp's {architecture.name} has no place for {first_few(unknown)}")
    if config["tie_word_embeddings"] and HEAD in result:  # llama.cpp takes the embedding for a missing head
        result.setdefault(EMBEDDING, result[HEAD])
        if same_values(result[HEAD], result[EMBEDDING]):
            del result[HEAD]
    return {name: result[name] for name in sorted(result, key=natural_order)}


def _name_in_gguf(name: str, architecture: Architecture) -> str | None:
    if not (match := re.fullmatch(r"layers\.(\d+)\.(.+)\.(weight|bias)", name)):
        return _OUTSIDE_BLOCKS.get(name)
    block, module, part = match[1], architecture.modules.get(match[2]), match[3]
    if module is None or (part == "bias" and module not in architecture.biased):
        return None
    return f"blk.{block}.{module}.{part}"


def head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def add_sizes(header: gguf.GGUFWriter, config: Config, tensors: Tensors) -> None:
    size = head_size(config)
    header.add_block_count(config["num_hidden_layers"])
    header.add_context_length(config["max_position_embeddings"])
    header.add_vocab_size(tensors[EMBEDDING].rows)
    header.add_embedding_length(tensors[EMBEDDING].width)
    header.add_feed_forward_length(tensors["blk.0.ffn_up.weight"].rows)
    header.add_head_count(tensors["blk.0.attn_q.weight"].rows // size)
    header.add_head_count_kv(tensors["blk.0.attn_k.weight"].rows // size)
    header.add_key_length(size)
    header.add_value_length(size)
    header.add_layer_norm_rms_eps(config["rms_norm_eps"])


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
