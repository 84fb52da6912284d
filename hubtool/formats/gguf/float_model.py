"""The model as float32 GGUF tensors with their header, from which every quantization type is made."""

import json
import math
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import gguf

from hubtool.common.errors import InputError
from hubtool.common.files import json_bytes, write_files
from hubtool.common.progress import step
from hubtool.common.resources import require_memory
from hubtool.formats.derived import class_name_of, is_text_decoder, settings_in
from hubtool.formats.gguf import embeddings
from hubtool.formats.gguf.converter import SCRIPT, ConversionFailed, Converter, require_converter
from hubtool.formats.gguf.converter_inputs import config_in_llama_cpp, name_for_converter
from hubtool.formats.gguf.file import ARCHITECTURE, Contents, read_gguf
from hubtool.formats.gguf.mapping import EMBEDDING
from hubtool.formats.gguf.model import decoder_in, float32_contents, model_differences, window_sentence
from hubtool.formats.gguf.pre_tokenizers import pre_tokenizer_name
from hubtool.formats.gguf.refusal import UnknownToHubtool, Unsupported
from hubtool.formats.gguf.sentence_pieces import is_sentencepiece
from hubtool.formats.gguf.small_copy import small_copy_bytes
from hubtool.formats.gguf.vocabulary import (
    STOP_KEYS,
    Prompting,
    Vocabulary,
    add_prompting,
    add_sampling,
    add_tokenizer,
    name_for_tokenizer,
    prompting_in,
    tokenizer_differences,
    vocabulary_in,
)
from hubtool.formats.safetensors.exporter import weight_files
from hubtool.models.settings import text_part
from hubtool.routes.base import ConvertedModel
from hubtool.tensors.lazy import Shape, Tensors
from hubtool.tensors.ops import rounding_without_bias

_SHARD_BYTES = 2_000_000_000
_CONVERTERS_OWN_BYTES = 1_000_000_000
# A tensor is read, widened and reshaped, and a layer's experts are stacked into one.
_COPIES_OF_A_TENSOR = 3


@dataclass(frozen=True)
class FloatModel(ABC):
    model: ConvertedModel
    name: str
    scratch: Path

    @property
    @abstractmethod
    def shapes(self) -> Mapping[str, Shape]:
        """The tensors' shapes, as far as they are known before any work. Raises if llama.cpp cannot run the model."""

    @property
    @abstractmethod
    def contents(self) -> Contents: ...

    @property
    def header_bytes(self) -> int:
        """An upper bound: each value's text, with its length or as a number, and the tensors' names and shapes."""
        entries = self.contents.metadata.values()
        values = [entry.value if isinstance(entry.value, list) else [entry.value] for entry in entries]
        in_values = sum(8 + len(item.encode()) if isinstance(item, str) else 4 for items in values for item in items)
        return in_values + 100 * (len(values) + len(self.shapes))

    @abstractmethod
    def scratch_size(self, *, is_verified: bool) -> int:
        """Returns the most that it holds in the scratch folder at once, beside `held_bytes`."""

    @cached_property
    def config(self) -> dict[str, Any]:
        return settings_in(self.model.files, "config.json")

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_in(self.model.files)

    @cached_property
    def prompting(self) -> Prompting | None:
        """None for an embedding model."""
        if embeddings.is_embedding_model(self.model):
            return None
        return prompting_in(self.model.files, self.vocabulary, text_part(self.config).get("vocab_size", math.inf))

    def differences(self) -> list[str]:
        """Returns the card's sentences on what llama.cpp does differently, whatever the file says."""
        return tokenizer_differences(self.vocabulary) if self.prompting else embeddings.differences(self.model.files)

    @property
    def tools(self) -> dict[str, str]:
        return {}

    @property
    def held_bytes(self) -> int:
        """What stays in the scratch folder from the first use of `contents` until the end."""
        return 0

    @property
    def float32_bytes(self) -> int:
        return 4 * sum(math.prod(shape) for shape in self.shapes.values())


class ByHubtool(FloatModel):
    """Its tensors are lazy, so it streams, and needs no copy of the model."""

    @property
    def shapes(self) -> Mapping[str, Shape]:
        return {name: tensor.shape for name, tensor in self.contents.tensors.items()}

    @cached_property
    def contents(self) -> Contents:
        decoder_in(self.model.files)  # an unknown architecture is the first thing to say
        return float32_contents(self.model.tensors, self.model.files, self.vocabulary, self.name)

    def scratch_size(self, *, is_verified: bool) -> int:
        return small_copy_bytes(self.shapes, decoder_in(self.model.files)) + self.header_bytes if is_verified else 0

    def differences(self) -> list[str]:
        return [*model_differences(decoder_in(self.model.files)), *super().differences()]


@dataclass(frozen=True)
class ByConverter(FloatModel):
    """llama.cpp's converter writes it whole, in the scratch folder, when `contents` is first read."""

    converter: Converter

    @cached_property
    def shapes(self) -> Mapping[str, Shape]:
        if not self.converter.knows(class_name_of(self.model.files)):
            raise Unsupported(
                f"the installed llama.cpp does not know {class_name_of(self.model.files)}", is_too_old=True
            )
        tensors = self.model.tensors
        in_one: dict[str, int] = {}
        for name, tensor in tensors.items():
            stack = re.sub(r"(?<=experts)\.\d+", "", name)
            in_one[stack] = in_one.get(stack, 0) + 4 * tensor.size
        need = _CONVERTERS_OWN_BYTES + _COPIES_OF_A_TENSOR * max(in_one.values())
        require_memory(need, "llama.cpp's converter", "Or remove gguf from --format.")
        return {name: tensor.shape for name, tensor in tensors.items() if tensor.shape}

    @property
    def header_bytes(self) -> int:
        """A token takes fewer bytes in the header than in the tokenizer's own files, but for padding."""
        of_tokenizer = sum(len(content) for name, content in self.model.files.items() if name.startswith("tokenizer"))
        return of_tokenizer + 30 * int(text_part(self.config).get("vocab_size", 0)) + 100 * len(self.shapes) + 100_000

    @property
    def held_bytes(self) -> int:
        return self.float32_bytes + self.header_bytes

    @property
    def path(self) -> Path:
        """The converter's own file. Only its tokenizer's settings and its description differ from `contents`."""
        return self.scratch / "converted.gguf"

    @cached_property
    def contents(self) -> Contents:
        pre_tokenizer = None
        with suppress(Unsupported):  # then the converter may know it
            pre_tokenizer = pre_tokenizer_name(self.vocabulary.tokenizer) if self.prompting else None
        try:
            written = convert(self.converter, self.model, self.model.tensors, self.path, pre_tokenizer=pre_tokenizer)
        except ConversionFailed as error:
            raise Unsupported(f"llama.cpp's converter failed ({error})", is_too_old=True) from None
        return self._with_own_settings(written)

    def scratch_size(self, *, is_verified: bool) -> int:
        is_copied = is_verified and not self.prompting  # an embedding model is run with the pooling in its header
        return self.held_bytes if is_copied else sum(tensor.nbytes for tensor in self.model.tensors.values())

    def differences(self) -> list[str]:
        # Only the converter's file shows this, so the draft of the card, which comes before any work, lacks it.
        window = _ignored_window(self.config, self.contents) if "contents" in vars(self) else None
        sentences = [window_sentence(window)] if window else []
        if config_in_llama_cpp(self.config) != self.config:
            sentences.append(
                "llama.cpp rounds the bounds of YaRN's ramp, and the original does not. The effect is small."
            )
        return [*sentences, *super().differences()]

    @property
    def tools(self) -> dict[str, str]:
        return {SCRIPT: self.converter.version}

    def _with_own_settings(self, written: Contents) -> Contents:
        """The converter prefers an outdated chat template, and ignores the stop tokens in generation_config.json."""
        prefix = str(written.setting(ARCHITECTURE))
        own = gguf.GGUFWriter(None, prefix)
        if self.prompting:
            own.add_name(name_for_tokenizer(self.name, self.vocabulary))
            add_sampling(own, self.model.files)
            if written.setting(gguf.Keys.Tokenizer.MODEL) == "llama" and is_sentencepiece(self.vocabulary.tokenizer):
                # The converter takes SentencePiece's scores from tokenizer.model, which transformers 5 does not save.
                add_tokenizer(own, self.model.files, self.vocabulary, written.tensors[EMBEDDING].shape[0])
            else:
                add_prompting(own, self.prompting)
        else:
            own.add_name(self.name)
            own.add_pooling_type(embeddings.pooling_of(self.model.files))
        replaced = (*STOP_KEYS, gguf.Keys.Tokenizer.CHAT_TEMPLATE, "general.sampling.") if self.prompting else ()
        kept = {key: entry for key, entry in written.metadata.items() if not key.startswith(replaced)}
        contents = replace(written, metadata=kept | own.kv_data[0])
        if self.prompting:
            contents = _with_added_tokens_marked(contents, self.vocabulary)
        window = _ignored_window(self.config, written)
        return contents.with_settings({f"{prefix}.context_length": window}) if window else contents


def float_model(model: ConvertedModel, name: str, scratch: Path, *, offline: bool) -> FloatModel:
    """Chooses who writes the model. Raises, before any work, if neither can."""
    if embeddings.is_embedding_model(model):
        embeddings.pooling_of(model.files)
    else:
        with suppress(UnknownToHubtool):
            own = ByHubtool(model, name, scratch)
            if own.shapes:
                return own
        if settings_in(model.files, "config.json").get("model_type") == "whisper":
            raise InputError("llama.cpp does not run Whisper. Use --format whisper.cpp, or ctranslate2.")
        if not is_text_decoder(model.files):
            raise Unsupported(f"it is a {class_name_of(model.files)}, and not a decoder for text or an embedding model")
    return ByConverter(model, name, scratch, require_converter(offline=offline))


def _with_added_tokens_marked(contents: Contents, vocabulary: Vocabulary) -> Contents:
    """The converter takes some special tokens for ordinary ones, which llama.cpp would then cut into pieces."""
    types = list(cast(list[int], contents.setting(gguf.Keys.Tokenizer.TOKEN_TYPE) or ()))
    for index, token in vocabulary.added.items():
        if index < len(types) and types[index] == gguf.TokenType.NORMAL and token.get("special"):
            types[index] = int(gguf.TokenType.CONTROL)
    return contents.with_settings({gguf.Keys.Tokenizer.TOKEN_TYPE: types})


def _ignored_window(config: dict[str, Any], written: Contents) -> int | None:
    """Returns the model's sliding window if the file lacks it. Short samples would not show that."""
    text = text_part(config)
    window, layer_types = text.get("sliding_window") or 0, text.get("layer_types") or ["sliding_attention"]
    is_used = window and text.get("use_sliding_window", True) and "sliding_attention" in layer_types
    if not is_used or window >= text.get("max_position_embeddings", math.inf):
        return None
    return None if written.setting(f"{written.setting(ARCHITECTURE)}.attention.sliding_window") else int(window)


def convert(converter: Converter, model: ConvertedModel, tensors: Tensors, output: Path, **request: object) -> Contents:
    """Runs llama.cpp's converter on a plain transformers folder, which holds none of the checkpoint's code."""
    folder = output.with_suffix("") / "model"  # the folder's name goes into the file
    model_type = settings_in(model.files, "config.json").get("model_type", "")
    renamed = {name_for_converter(name, model_type): tensor for name, tensor in tensors.items()}
    shards = weight_files(renamed, _SHARD_BYTES)
    write_files(folder, _files_for_converter(model.files))
    with step("Writing the model for llama.cpp's converter", sum(shard.size for shard in shards)) as advance:
        for shard in shards:
            shard.write(folder / shard.name, advance)
    with step("Running llama.cpp's converter"):
        types_in_f16 = converter.run(folder, output, request)
    shutil.rmtree(folder.parent)

    written = read_gguf(output)
    is_merge = any(tensor.rounding_key for tensor in tensors.values())
    stored = {
        name: replace(tensor, content=rounding_without_bias(tensor.content, name)) if is_merge else tensor
        for name, tensor in written.tensors.items()
    }
    fixed = frozenset(name for name, tensor_type in types_in_f16.items() if tensor_type != "F16")
    return Contents(written.metadata, stored, fixed)


def _files_for_converter(files: Mapping[str, bytes]) -> dict[str, bytes]:
    # It cannot read today's modules.json, so the pooling is added afterwards.
    result = {name: content for name, content in files.items() if not name.endswith((".py", "modules.json"))}
    for name in result:
        if name.endswith("config.json") and b'"auto_map"' in result[name]:
            result[name] = json_bytes(
                {key: value for key, value in json.loads(result[name]).items() if key != "auto_map"}
            )
    return result
