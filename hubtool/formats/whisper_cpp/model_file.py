"""whisper.cpp's file: the sizes, the mel filters, the vocabulary and the tensors. Its makers package no converter."""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from hubtool.checkpoints.safetensors_reader import InFile
from hubtool.common.errors import CheckFailed
from hubtool.common.progress import Advance
from hubtool.formats.files import FileContents
from hubtool.tensors import ops
from hubtool.tensors.dtypes import FLOAT32, named
from hubtool.tensors.lazy import Array, LazyTensor, Tensors, raw_bytes

_MAGIC, _MOSTLY_FLOAT16 = 0x67676D6C, 1
_DTYPES = (FLOAT32, named("float16"))
_SIZES = (
    *("vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers", "num_mel_bins"),
)
# In this order, they turn transformers' names into OpenAI's.
_RENAMES = {
    r"^model\.": "",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    r"^encoder\.layer_norm": "encoder.ln_post",
    r"^decoder\.layer_norm": "decoder.ln",
    "layers": "blocks",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    **{"q_proj": "query", "k_proj": "key", "v_proj": "value", "out_proj": "out", "fc1": "mlp.0", "fc2": "mlp.2"},
}


def renamed(tensors: Tensors) -> dict[str, LazyTensor]:
    """The head is left out, as whisper.cpp uses the embedding for it."""
    result = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if re.fullmatch(r"encoder\.conv\d\.bias", name):
            tensor = ops.rearranged(tensor, tensor.shape, (0,), (*tensor.shape, 1))
        result[name] = tensor
    return {name: result[name] for name in sorted(result) if name != "proj_out.weight"}


def stored(tensors: Tensors) -> dict[str, LazyTensor]:
    """Returns the tensors in the types that whisper.cpp expects. A file that is all float32 aborts it."""
    return {
        name: ops.cast(tensor, _DTYPES[len(tensor.shape) > 1 and name.endswith(".weight")], name)
        for name, tensor in renamed(tensors).items()
    }


def header(config: Mapping[str, Any], mel_filters: Array, tokens: Sequence[bytes]) -> bytes:
    sizes = _integers(_MAGIC, *(config[key] for key in _SIZES), _MOSTLY_FLOAT16)
    filters = _integers(*mel_filters.shape) + mel_filters.astype("<f4").tobytes()
    return sizes + filters + _integers(len(tokens)) + b"".join(_integers(len(token)) + token for token in tokens)


def write_model(path: Path, start: bytes, tensors: Tensors, advance: Advance) -> None:
    with path.open("wb") as file:
        file.write(start)
        for name, tensor in tensors.items():
            file.write(_integers(len(tensor.shape), len(name), _DTYPES.index(tensor.dtype), *reversed(tensor.shape)))
            file.write(name.encode())
            for block in tensor.blocks():
                advance(file.write(raw_bytes(block)))


def read_contents(path: Path) -> FileContents:
    """Its tensors have the same types as GGUF's."""
    from hubtool.formats.gguf.tensor_types import StoredTensor, TensorType, content_layout, values_of

    tensors = {}
    try:
        with path.open("rb") as file:
            _, *sizes, _, mel_bins, frequencies = _read(file, len(_SIZES) + 4)
            file.seek(4 * mel_bins * frequencies, 1)
            for _ in range(*_read(file, 1)):
                file.seek(_read(file, 1)[0], 1)
            while file.tell() != path.stat().st_size:
                dimensions, name_length, type_number = _read(file, 3)
                shape, tensor_type = _read(file, dimensions)[::-1], TensorType(type_number)
                name, (layout, dtype) = file.read(name_length).decode(), content_layout(shape, tensor_type)
                content = LazyTensor(layout, dtype, InFile(path, file.tell(), dtype, math.prod(layout[1:])))
                tensors[name] = values_of(StoredTensor(shape, tensor_type, content))
                file.seek(content.nbytes, 1)
    except (OSError, ValueError, ArithmeticError, IndexError, struct.error):
        raise CheckFailed(f"{path.name} is missing, or is not a whole file of whisper.cpp's.") from None
    return FileContents(tensors, dict(zip(_SIZES, sizes, strict=True)))


def _integers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def _read(file: BinaryIO, count: int) -> tuple[int, ...]:
    return struct.unpack(f"<{count}i", file.read(4 * count))
