"""A transformers model's tensors and side files, as the contents of a GGUF file."""

import re
from collections.abc import Mapping
from typing import Any

import gguf

from hubtool.cards.metadata import words
from hubtool.formats.derived import Files, settings_in
from hubtool.formats.gguf.architectures import Decoder, decoder_of
from hubtool.formats.gguf.file import ARCHITECTURE, FILE_TYPE, Contents, Metadata
from hubtool.formats.gguf.mapping import EMBEDDING, in_gguf, text_tensors
from hubtool.formats.gguf.quant_types import stays_float32
from hubtool.formats.gguf.rope import add_rope, rope_of, rope_tensors
from hubtool.formats.gguf.tensor_types import FLOATS, TensorType, encoded, fitting
from hubtool.formats.gguf.vocabulary import Vocabulary, add_sampling, add_tokenizer, name_for_tokenizer
from hubtool.hub.names import is_repo_id
from hubtool.tensors.lazy import Shape, Tensors

_FILE_TYPES = {
    TensorType.F32: gguf.LlamaFileType.ALL_F32,
    TensorType.F16: gguf.LlamaFileType.MOSTLY_F16,
    TensorType.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    TensorType.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}


def decoder_in(files: Files) -> Decoder:
    return decoder_of(settings_in(files, "config.json"))


def float32_contents(tensors: Tensors, files: Files, vocabulary: Vocabulary, name: str) -> Contents:
    decoder = decoder_in(files)
    weights = rope_tensors(decoder) | in_gguf(text_tensors(tensors), decoder)
    header = gguf.GGUFWriter(None, decoder.architecture.name)
    header.add_type(gguf.GGUFType.MODEL)
    header.add_name(name_for_tokenizer(name, vocabulary))
    header.add_file_type(_FILE_TYPES[TensorType.F32])
    header.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_sizes(header, decoder, {name: tensor.shape for name, tensor in weights.items()})
    add_rope(header, decoder)
    add_sampling(header, files)
    add_tokenizer(header, files, vocabulary, weights[EMBEDDING].shape[0])
    return Contents(header.kv_data[0], weights)


def in_type(floats: Contents, tensor_type: TensorType) -> Contents:
    """Returns the contents with each matrix in `tensor_type`, if it fits."""
    tensors = {}
    for name, tensor in floats.tensors.items():
        is_fixed = stays_float32(name, tensor.shape) if floats.fixed is None else name in floats.fixed
        own_type = TensorType.F32 if is_fixed else fitting(tensor.shape, tensor_type)
        tensors[name] = encoded(tensor, own_type, name) if tensor.tensor_type in FLOATS else tensor
    return Contents(floats.metadata, tensors).with_settings({FILE_TYPE: _FILE_TYPES[tensor_type]})


def description_of(card: Mapping[str, Any]) -> Metadata:
    """Returns the licence and the base models of a card's metadata, as keys of a header."""
    header = gguf.GGUFWriter(None, "")
    for key, add in (("license", header.add_license), ("license_name", header.add_license_name)):
        add(card.get(key) or "")  # the library leaves an empty text out
    if str(card.get("license_link")).startswith("http"):
        header.add_license_link(card["license_link"])
    bases = [base for base in words(card.get("base_model")) if is_repo_id(base)]
    if bases:
        header.add_base_model_count(len(bases))
    for place, base in enumerate(bases):
        organization, _, name = base.partition("/")
        header.add_base_model_name(place, name)
        header.add_base_model_organization(place, organization)
        header.add_base_model_repo_url(place, f"https://huggingface.co/{base}")
    return {key: entry for key, entry in header.kv_data[0].items() if key != ARCHITECTURE}


def window_sentence(window: int) -> str:
    return (
        f"The original attends to a sliding window of {window} tokens, which llama.cpp ignores. The context is limited "
        "to that length, within which the two agree."
    )


def model_differences(decoder: Decoder) -> list[str]:
    """Returns a sentence for each way in which the model in llama.cpp is not the whole source."""
    sentences = []
    if decoder.context_length == decoder.window:
        sentences.append(window_sentence(decoder.context_length))
    if rope_of(decoder)["rope_type"] == "longrope":
        sentences.append(
            "llama.cpp uses the RoPE factors for long texts whenever its context is set above the original length, "
            "and transformers only for a text that is so long."
        )
    return sentences


def _add_sizes(header: gguf.GGUFWriter, decoder: Decoder, shapes: Mapping[str, Shape]) -> None:
    config, size = decoder.config, decoder.head_size
    first = {name.split(".")[2]: shape for name, shape in shapes.items() if re.fullmatch(r"blk\.0\..*\.weight", name)}
    heads, experts = first["attn_output"][1] // size, first.get("ffn_down_exps")
    header.add_block_count(decoder.layers)
    header.add_context_length(decoder.context_length)
    header.add_vocab_size(shapes[EMBEDDING][0])
    header.add_embedding_length(shapes[EMBEDDING][1])
    header.add_feed_forward_length((experts or first["ffn_down"])[-1])
    header.add_head_count(heads)
    header.add_head_count_kv(
        first["attn_k"][0] // size if "attn_k" in first else (first["attn_qkv"][0] // size - heads) // 2
    )
    header.add_key_length(size)
    header.add_value_length(size)
    header.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if experts:
        header.add_expert_count(experts[0])
        header.add_expert_used_count(config["num_experts_per_tok"])
        header.add_expert_feed_forward_length(experts[-1])
    if shared := first.get("ffn_down_shexp"):
        header.add_expert_shared_feed_forward_length(shared[-1])
    if decoder.architecture.has_window:
        header.add_sliding_window(config["sliding_window"])
        if decoder.period != decoder.architecture.period:
            header.add_sliding_window_pattern(decoder.period)
        for key, add in (("attn", header.add_attn_logit_softcapping), ("final", header.add_final_logit_softcapping)):
            if cap := config.get(f"{key}_logit_softcapping"):
                add(cap)
