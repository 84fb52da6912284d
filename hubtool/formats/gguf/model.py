"""A transformers model's tensors and side files, as the contents of a GGUF file."""

import gguf

from hubtool.formats.derived import Files, settings_in
from hubtool.formats.gguf.architectures import EMBEDDING, add_sizes, architecture_of, renamed
from hubtool.formats.gguf.encodings import Encoding, encoded, fitting
from hubtool.formats.gguf.file import Contents, Metadata
from hubtool.formats.gguf.rope import add_rope, rope_tensors
from hubtool.formats.gguf.vocabulary import add_sampling, add_tokenizer
from hubtool.tensors.lazy import LazyTensor, Tensors

_FILE_TYPES = {
    Encoding.F32: gguf.LlamaFileType.ALL_F32,
    Encoding.F16: gguf.LlamaFileType.MOSTLY_F16,
    Encoding.BF16: gguf.LlamaFileType.MOSTLY_BF16,
    Encoding.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0,
}


def tensors_in_gguf(tensors: Tensors, files: Files) -> dict[str, LazyTensor]:
    architecture, config = architecture_of(settings_in(files, "config.json"))
    return rope_tensors(config) | renamed(tensors, architecture, config)


def contents_of(tensors: Tensors, files: Files, name: str, encoding: Encoding) -> Contents:
    """Returns the metadata and tensors of a GGUF file whose matrices have `encoding`."""
    architecture, config = architecture_of(settings_in(files, "config.json"))
    weights = tensors_in_gguf(tensors, files)
    header = gguf.GGUFWriter(None, architecture.name)
    header.add_type(gguf.GGUFType.MODEL)
    header.add_name(name)
    header.add_file_type(_FILE_TYPES[encoding])
    header.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_sizes(header, config, weights)
    add_rope(header, config)
    add_sampling(header, files)
    add_tokenizer(header, files, weights[EMBEDDING].rows)
    stored = {name: encoded(tensor, fitting(tensor.shape, encoding), name) for name, tensor in weights.items()}
    return Contents(header.kv_data[0], stored)


def as_file_type(metadata: Metadata, encoding: Encoding) -> Metadata:
    return {**metadata, gguf.Keys.General.FILE_TYPE: gguf.GGUFValue(_FILE_TYPES[encoding], gguf.GGUFValueType.UINT32)}
