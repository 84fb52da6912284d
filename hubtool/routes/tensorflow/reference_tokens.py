"""In a worker: the token ids that training gave a text, worked out from the source's vocabulary alone.

It shares nothing with the tokenizers that releases get.
"""

import logging
import string
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

from hubtool.common.files import read_text

_LONGEST_WORD = 200
_IDEOGRAPHS = ("CJK UNIFIED IDEOGRAPH", "CJK COMPATIBILITY IDEOGRAPH")


def vocabulary_ids(path: Path, *, as_bert4keras: bool) -> dict[str, int]:
    """Returns each token's id. Google's code counts lines and bert4keras distinct tokens, so repeats shift ids."""
    ids: dict[str, int] = {}
    for number, line in enumerate(read_text(path).rstrip("\n \t").split("\n")):
        ids[line.strip(" \t")] = len(ids) if as_bert4keras else number
    return ids


def wordpiece_ids(
    vocabulary: Mapping[str, int], texts: Sequence[str], *, lowercase: bool, cut_words: bool
) -> list[list[int]]:
    if lowercase:
        texts = [_without_accents(text.lower(), "NFD") for text in texts]
    rows = []
    for phrases in _jieba_words(tuple(texts)) if cut_words else [[text] for text in texts]:
        tokens = ["[CLS]"]
        for phrase in phrases:
            if cut_words and phrase.strip() and phrase in vocabulary:
                tokens.append(phrase)
            else:
                tokens += [piece for word in _words(phrase) for piece in _word_pieces(word, vocabulary)]
        rows.append([vocabulary[token] for token in (*tokens, "[SEP]")])
    return rows


def t5_ids(pieces: Any, texts: Sequence[str]) -> list[list[int]]:
    """Returns T5's ids for each text. `pieces` is a SentencePieceProcessor."""
    return [[*pieces.encode(text), pieces.eos_id()] for text in texts]


def albert_ids(pieces: Any, texts: Sequence[str], *, lowercase: bool) -> list[list[int]]:
    """Returns ids as Google's ALBERT does: it drops accents first, and later splits a comma from a number."""
    rows = []
    for text in texts:
        text, tokens = _without_accents(" ".join(text.split()), "NFKD"), ["[CLS]"]
        for piece in pieces.encode_as_pieces(text.lower() if lowercase else text):
            ends_a_number = piece[-2:-1].isdigit() and piece.endswith(",")
            tokens += [*pieces.encode_as_pieces(piece[:-1].lstrip("\u2581")), ","] if ends_a_number else [piece]
        rows.append([pieces.piece_to_id(token) for token in (*tokens, "[SEP]")])
    return rows


def _without_accents(text: str, form: Literal["NFD", "NFKD"]) -> str:
    return "".join(c for c in unicodedata.normalize(form, text) if unicodedata.category(c) != "Mn")


@lru_cache(maxsize=8)  # loading the dictionary is slow
def _jieba_words(texts: tuple[str, ...]) -> list[list[str]]:
    import jieba

    jieba.setLogLevel(logging.WARNING)
    cutter = jieba.Tokenizer()  # not the module's own, which would keep its dictionary in memory
    return [cutter.lcut(text, HMM=False) for text in texts]


def _words(text: str) -> Iterator[str]:
    word = ""
    for character in text + " ":
        category = unicodedata.category(character)
        is_mark = category.startswith("P") or character in string.punctuation
        stands_alone = is_mark or unicodedata.name(character, "").startswith(_IDEOGRAPHS)
        if stands_alone or category.startswith("Z") or character in "\t\n\r":
            yield from filter(None, (word, character if stands_alone else ""))
            word = ""
        elif category not in ("Cc", "Cf") and character != "\ufffd":
            word += character


def _word_pieces(word: str, vocabulary: Mapping[str, int]) -> list[str]:
    pieces, start = [], 0
    while start < len(word):
        beginnings = (("##" if start else "") + word[start:stop] for stop in range(len(word), start, -1))
        piece = next((piece for piece in beginnings if piece in vocabulary), None)
        if piece is None or len(word) > _LONGEST_WORD:
            return ["[UNK]"]
        pieces.append(piece)
        start += len(piece) - (2 if start else 0)
    return pieces
