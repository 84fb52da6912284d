"""Chooses an encoder's tokenizer by the vocabulary beside its checkpoint."""

import re
from dataclasses import dataclass

from hubtool.routes.tensorflow.encoder.model import Encoder
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.spiece import albert_tokenizer
from hubtool.routes.tensorflow.tokenizer_check import TokenizerKind
from hubtool.routes.tensorflow.wordpiece import read_vocabulary
from hubtool.runtime.errors import InputError
from hubtool.runtime.progress import log

_CHINESE_WORD = re.compile("[\u4e00-\u9fff]{2,}")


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
    """BERT's tokenizer parts every Chinese character from the next, so it can never give a whole word."""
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
