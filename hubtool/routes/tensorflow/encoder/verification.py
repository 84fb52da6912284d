"""An encoder's tokenizer and reference model: its forward pass, token ids, and settings that no output shows."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from hubtool.common.errors import InputError
from hubtool.common.progress import log
from hubtool.common.workers import TENSORFLOW, Worker
from hubtool.models.behaviour import LABELS, SETTINGS
from hubtool.models.inputs import token_batch
from hubtool.routes.tensorflow.encoder.model import Encoder
from hubtool.routes.tensorflow.encoder.reference import run_encoder
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.spiece import albert_tokenizer
from hubtool.routes.tensorflow.tokenizer_check import TokenizerKind, expected_ids
from hubtool.routes.tensorflow.wordpiece import read_vocabulary
from hubtool.verification.base import Expected, Reference, Samples

_CHINESE_WORD = re.compile("[\u4e00-\u9fff]{2,}")
# What transformers must make of a config. Version 4 reads the position type, though version 5 no longer does.
AS_TRAINED = {"is_decoder": False, "position_embedding_type": "absolute", "is_multi_label": False}
_LONGEST_INPUT = 512


@dataclass(frozen=True)
class Tokenizer:
    kind: TokenizerKind
    files: dict[str, bytes]
    pad_id: int
    lowercase: bool


def choose_tokenizer(source: TfSource, encoder: Encoder) -> Tokenizer:
    rows = encoder.sizes["vocab_size"]
    config = {
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
        "model_max_length": encoder.sizes["max_position_embeddings"],
    }
    # BertTokenizer and AlbertTokenizer would rebuild tokenizer.json, and not quite as the model was trained.
    stock = config | {"tokenizer_class": "PreTrainedTokenizerFast"}
    if source.vocab_file:
        vocabulary = read_vocabulary(source, rows)
        pad_id = vocabulary.id("[PAD]")
        if _cuts_words(source, encoder, vocabulary.tokens):
            return Tokenizer("jieba", vocabulary.jieba_files(**config), pad_id, vocabulary.lowercase)
        files = {"tokenizer.json": vocabulary.tokenizer_json(), **vocabulary.files(**stock)}
        return Tokenizer("wordpiece", files, pad_id, vocabulary.lowercase)
    if source.sentencepiece_file and encoder.family.may_use_sentencepiece:
        files, lowercase = albert_tokenizer(source, rows, stock)
        return Tokenizer("sentencepiece", files, 0, lowercase)
    raise InputError(f"There is no vocab.txt beside {source.checkpoint.prefix}. Put the model's vocabulary there.")


def _cuts_words(source: TfSource, encoder: Encoder, tokens: list[str]) -> bool:
    """Whether jieba cut the text. BERT's tokenizer splits all Chinese characters, so whole words suggest jieba."""
    if source.recipe.cut_words is not None:
        return source.recipe.cut_words
    if not any(map(_CHINESE_WORD.fullmatch, tokens)):
        return False
    if encoder.family.may_cut_words:
        log.info("The vocabulary has Chinese words, so jieba cuts the text. --set cut_words=false overrides that.")
        return True
    log.warning(
        "The vocabulary has Chinese words, which BERT's tokenizer never gives. If jieba cut the text in training, "
        "pass --set cut_words=true."
    )
    return False


@dataclass(frozen=True, kw_only=True)
class EncoderReference(Reference):
    worker: ClassVar[Worker] = TENSORFLOW

    source: TfSource
    family: str
    trained_with: str | None
    tokenizer: Tokenizer
    labels: list[str] | None
    """The class names, or None if the classes have none."""
    sizes: dict[str, int]
    """The model's sizes, used only to make inputs that fit."""
    has_transformers_config: bool

    @property
    def title(self) -> str:
        return "a TensorFlow forward pass over the original checkpoint"

    def run(self) -> Expected:
        source, sizes = self.source, self.sizes
        texts, facts = expected_ids(source, self.tokenizer.kind, lowercase=self.tokenizer.lowercase, is_encoder=True)
        if self.has_transformers_config:
            facts[SETTINGS] = AS_TRAINED
        if self.labels:
            facts[LABELS] = self.labels

        length = min(sizes["max_position_embeddings"], _LONGEST_INPUT)
        ids, mask = token_batch(1, sizes["vocab_size"], length, self.tokenizer.pad_id)
        segments = np.arange(ids.size, dtype=np.int64).reshape(ids.shape) // 3 % sizes["type_vocab_size"]
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
        config = source.recipe.shapes | source.config
        run = run_encoder(source.checkpoint.prefix, config, self.family, self.trained_with, inputs)
        checks = (f"The inputs covered padding, every segment and {length} positions.",)
        return Expected(Samples(inputs, texts), replace(run, facts=facts), checks=checks)
