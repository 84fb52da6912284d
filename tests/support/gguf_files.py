"""GGUF files as other tools make them: with the gguf package and llama-quantize, and no code of hubtool's."""

import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not on PATH")
CONVERTER = Path(os.environ["HUBTOOL_LLAMA_CPP"])
needs_converter = pytest.mark.skipif(not CONVERTER.is_dir(), reason="`make test` fetches llama.cpp's converter")


def servers_of(pid=None):
    return [child for child in psutil.Process(pid).children(recursive=True) if child.name() == "llama-server"]


def settings_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def tensors_of(path):
    return {tensor.name: (tensor.tensor_type.name, np.array(tensor.data)) for tensor in gguf.GGUFReader(path).tensors}


def rewritten(source, target, settings=None, tensors=None, architecture=None):
    """A float32 file with other settings, of which None removes one, and its tensors changed by a function."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, architecture or reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        value = (settings or {}).get(key, field.contents())
        if value is not None and not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, value, field.types[0], field.types[-1])
    for tensor in reader.tensors:
        values = np.array(tensor.data)
        writer.add_tensor(tensor.name, np.ascontiguousarray(tensors(tensor.name, values) if tensors else values))
    finish(writer)
    return target


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantized(source, kind, target=None):
    target = target or f"{kind}.gguf"
    subprocess.run(["llama-quantize", "--allow-requantize", source, target, kind, "1"], check=True, capture_output=True)
    return target


def write_gpt2(target, model, tokenizer_from):
    """An architecture that hubtool does not write. The tokenizer is another file's."""
    config, writer = model.config, gguf.GGUFWriter(target, "gpt2")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config.n_layer)
    writer.add_context_length(config.n_positions)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_head_count(config.n_head)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    _add_model(writer, model, gguf.MODEL_ARCH.GPT2, tokenizer_from)
    return target


def write_granite(target, model, tokenizer_from):
    """Another, and one that llama.cpp computes wholly in float32."""
    config, writer = model.config, gguf.GGUFWriter(target, "granite")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_logit_scale(config.logits_scaling)
    writer.add_attention_scale(config.attention_multiplier)
    _add_model(writer, model, gguf.MODEL_ARCH.GRANITE, tokenizer_from)
    return target


def _add_model(writer, model, architecture, tokenizer_from):
    for key, field in gguf.GGUFReader(tokenizer_from).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for name, weight in model.state_dict().items():
        values = weight.float().numpy()
        if ".c_" in name:
            values = values.T
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            half = model.config.hidden_size // model.config.num_attention_heads // 2
            values = values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), np.ascontiguousarray(values))
    finish(writer)
