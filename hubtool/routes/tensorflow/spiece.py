"""A SentencePiece model, and the tokenizer files made from it."""

from dataclasses import dataclass
from pathlib import Path

from hubtool.runtime import extras
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import json_bytes, refuse_lfs_pointer

_SENTINELS = 100
_SAMPLE = "The quick brown fox, 1949 times."


@dataclass(frozen=True)
class SentencePiece:
    files: dict[str, bytes]
    pad_id: int
    eos_id: int
    sample: tuple[str, list[int]]
    """A sentence, and the ids that SentencePiece itself gives it."""


def read_sentencepiece(path: Path, rows: int) -> SentencePiece:
    extras.require("tf", ("sentencepiece",), f"Reading {path.name}")
    import sentencepiece

    refuse_lfs_pointer(path)
    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=(content := path.read_bytes()))
        pieces = model.get_piece_size()
    except (RuntimeError, OSError, ValueError):
        pieces = 0
    if not pieces:
        raise InputError(f"{path} is not a SentencePiece model, or is corrupt. Fetch it again.")
    if pieces > rows:
        raise InputError(f"{path} has {pieces} pieces, but the embedding has {rows} rows. Use this checkpoint's own.")
    if (model.pad_id(), model.eos_id(), model.unk_id()) != (0, 1, 2):
        raise InputError(f"{path} does not number padding, end and unknown 0, 1 and 2, as T5's tokenizer requires.")
    # Google's T5 puts its sentinels after the pieces; mT5 has them among the pieces.
    has_own = any(model.piece_to_id(name) != model.unk_id() for name in ("<extra_id_0>", "\u2581<extra_id_0>"))
    config = {
        "tokenizer_class": "T5Tokenizer",
        "extra_ids": _SENTINELS if pieces + _SENTINELS <= rows and not has_own else 0,
        **{f"{role}_token": model.id_to_piece(index) for index, role in enumerate(("pad", "eos", "unk"))},
    }
    known_words = " ".join(word for word in _SAMPLE.split() if model.unk_id() not in model.encode(word))
    files = {"spiece.model": content, "tokenizer_config.json": json_bytes(config)}
    return SentencePiece(files, 0, 1, (known_words, [*model.encode(known_words), 1]))
