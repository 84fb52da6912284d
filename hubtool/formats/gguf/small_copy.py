"""A small float32 copy of a GGUF model, with one layer of each kind and a sample of the tokens.

Only float32 logits tell a right header and layout from a wrong one, and a whole copy would take 4 bytes a weight.
"""

import math
from collections.abc import Mapping

import gguf
import numpy as np

from hubtool.common.frameworks import transformers
from hubtool.formats.gguf.architectures import Decoder
from hubtool.formats.gguf.file import ARCHITECTURE, FILE_TYPE, Contents, Metadata
from hubtool.formats.gguf.llama_server import CONTEXT_TOKENS
from hubtool.formats.gguf.mapping import EMBEDDING, HEAD
from hubtool.formats.gguf.runtime import Prompt
from hubtool.formats.gguf.tensor_types import StoredTensor, TensorType
from hubtool.models.running import as_state, lazily_or_whole, load, run_model
from hubtool.models.stock import StockClass
from hubtool.tensors import ops
from hubtool.tensors.dtypes import FLOAT32
from hubtool.tensors.lazy import Array, LazyTensor, Shape, Tensors, from_array

_TOKENS, _LENGTH, _EVERY = 512, 48, 4
_WINDOW = 8  # short enough for the prompt to pass it
_BYTE_PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
_STAND_IN_WIDTH = 32


def small_copy(header: Contents, exact: Mapping[str, StoredTensor], decoder: Decoder) -> Contents:
    """Returns the file's own settings, but for the counts of layers and tokens, with the planned values."""
    layers, prefix = _layers_kept(decoder), f"{header.setting(ARCHITECTURE)}."
    tensors = {}
    for name, tensor in exact.items():
        if name in (EMBEDDING, HEAD):
            tensors[name] = StoredTensor((_TOKENS, tensor.shape[1]), TensorType.F32, _sampled_rows(tensor.content))
        elif not name.startswith("blk.") or int(name.split(".")[1]) < layers:
            tensors[name] = tensor
    own = {key: entry for key, entry in header.metadata.items() if not key.startswith(("tokenizer.", "general.name"))}
    changes: dict[str, object] = {
        key: entry.value[:layers] for key, entry in own.items() if key.startswith(prefix) and entry.sub_type is not None
    }
    changes |= {FILE_TYPE: gguf.LlamaFileType.ALL_F32, f"{prefix}block_count": layers, f"{prefix}vocab_size": _TOKENS}
    if decoder.architecture.has_window:
        changes[f"{prefix}attention.sliding_window"] = _WINDOW
    return Contents({**own, **_made_up_tokenizer()}, tensors).with_settings(changes)


def logits_of_small_copy(tensors: Tensors, decoder: Decoder) -> dict[Prompt, Array]:
    """In a worker: runs the same layers and tokens in transformers, from the tensors as they were before conversion."""
    layers, values = _layers_kept(decoder), dict(decoder.config)
    values |= {key: values[key][:layers] for key in ("layer_types", "no_rope_layers") if values.get(key)}
    values |= {"num_hidden_layers": layers, "vocab_size": _TOKENS, "pad_token_id": None}
    if decoder.architecture.has_window:
        values["sliding_window"] = _WINDOW
        # Gemma 27B is known to llama.cpp by its number of layers, which the copy does not have.
        values["query_pre_attn_scalar"] *= decoder.attention_divisor(layers) / decoder.attention_divisor(decoder.layers)
    kept = {
        name: _sampled_rows(tensor) if name.endswith(("embed_tokens.weight", "lm_head.weight")) else tensor
        for name, tensor in tensors.items()
        if not name.startswith("model.layers.") or int(name.split(".")[2]) < layers
    }
    ids = np.random.default_rng(0).integers(0, _TOKENS, (1, min(_LENGTH, decoder.context_length - 2)))
    scalar = values.pop("query_pre_attn_scalar", None)
    config = transformers.AutoConfig.for_model(**values)
    vars(config)["query_pre_attn_scalar"] = scalar  # it need not be a whole number here

    def run(whole: bool) -> Array:
        stock = StockClass(decoder.architecture.classes[0])
        # Only this implementation caps Gemma 2's attention scores.
        model, _ = load(stock, config, as_state(kept, whole=whole), attn_implementation="eager")
        return run_model(model, {"input_ids": ids}).outputs["logits"]

    logits = lazily_or_whole(kept, run)[0]
    return {tuple(ids[0, :end].tolist()): logits[end - 1] for end in range(ids.shape[1], 0, -_EVERY)}


def with_tokenizer_of(header: Contents) -> Contents:
    """Returns a tiny model with the header's tokenizer, for a file that is no longer on the disk."""
    writer, width = gguf.GGUFWriter(None, "llama"), _STAND_IN_WIDTH
    for add in (writer.add_block_count, writer.add_head_count):
        add(1)
    for add in (writer.add_embedding_length, writer.add_feed_forward_length):
        add(width)
    writer.add_context_length(CONTEXT_TOKENS)
    writer.add_layer_norm_rms_eps(1e-5)
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes: dict[str, Shape] = {f"blk.0.{name}.weight": (width, width) for name in matrices}
    shapes |= {f"{name}_norm.weight": (width,) for name in ("blk.0.attn", "blk.0.ffn", "output")}
    shapes[EMBEDDING] = (header.tensors[EMBEDDING].shape[0], width)
    own = {key: entry for key, entry in header.metadata.items() if key.startswith(("tokenizer.", "general.name"))}
    tensors = {
        name: StoredTensor(shape, TensorType.F32, from_array(np.ones(shape, FLOAT32))) for name, shape in shapes.items()
    }
    return Contents(writer.kv_data[0] | own, tensors)


def small_copy_bytes(shapes: Mapping[str, Shape], decoder: Decoder) -> int:
    in_layers = sum(math.prod(shape) for name, shape in shapes.items() if name.startswith("blk."))
    return 4 * (in_layers * _layers_kept(decoder) // decoder.layers + 2 * _TOKENS * shapes[EMBEDDING][1])


def _layers_kept(decoder: Decoder) -> int:
    return min(decoder.period, decoder.layers)


def _sampled_rows(tensor: LazyTensor) -> LazyTensor:
    """Returns rows from the start, the middle and the end. Few runs keep it cheap for a source that is on the Hub."""
    starts = np.linspace(0, tensor.rows - (run := min(_TOKENS // 4, tensor.rows)), -(-_TOKENS // run)).astype(int)
    return ops.slice_rows(
        ops.joined_rows([ops.slice_rows(tensor, int(at), int(at) + run) for at in starts]), 0, _TOKENS
    )


def _made_up_tokenizer() -> Metadata:
    writer, spare = gguf.GGUFWriter(None, "llama"), _TOKENS - len(_BYTE_PIECES)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*_BYTE_PIECES, *(f"t{number}" for number in range(spare))])
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.BYTE] * 256 + [gguf.TokenType.NORMAL] * spare)
    return {key: entry for key, entry in writer.kv_data[0].items() if key.startswith("tokenizer.")}
