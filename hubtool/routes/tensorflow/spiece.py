"""A SentencePiece model, and the tokenizer files made from it."""

import base64
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hubtool.common import extras
from hubtool.common.errors import InputError
from hubtool.common.files import json_bytes, refuse_lfs_pointer
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.wordpiece import added_tokens_entry, bert_post_processor

_SENTINELS = 100
_ALBERT_SPECIALS = {"pad_token": "<pad>", "unk_token": "<unk>", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_NEVER_CHOSEN = 100  # taken from a piece's log-probability


def open_model(path: Path) -> Any:
    extras.require("tf", ("sentencepiece",), f"Reading {path.name}")
    import sentencepiece

    refuse_lfs_pointer(path)
    try:
        model = sentencepiece.SentencePieceProcessor(model_proto=path.read_bytes())
        if model.get_piece_size():
            return model
    except (RuntimeError, OSError, ValueError):
        pass
    raise InputError(f"{path} is not a SentencePiece model, or is corrupt. Fetch it again.")


def _pieces(model: Any, path: Path, rows: int) -> list[str]:
    if (count := model.get_piece_size()) > rows:
        raise InputError(f"{path} has {count} pieces, but the embedding has {rows} rows. Use this checkpoint's own.")
    return [model.id_to_piece(index) for index in range(count)]


def t5_tokenizer(path: Path, rows: int) -> dict[str, bytes]:
    pieces = _pieces(model := open_model(path), path, rows)
    if (model.pad_id(), model.eos_id(), model.unk_id()) != (0, 1, 2):
        raise InputError(f"{path} does not number padding, end and unknown 0, 1 and 2, as T5's tokenizer requires.")
    # Google's T5 puts its sentinels after the pieces; mT5 has them among the pieces.
    has_own = "<extra_id_0>" in pieces or "\u2581<extra_id_0>" in pieces
    config = {
        "tokenizer_class": "T5Tokenizer",
        "extra_ids": _SENTINELS if len(pieces) + _SENTINELS <= rows and not has_own else 0,
        **{f"{role}_token": pieces[index] for index, role in enumerate(("pad", "eos", "unk"))},
    }
    return {"spiece.model": path.read_bytes(), "tokenizer_config.json": json_bytes(config)}


def albert_tokenizer(source: TfSource, rows: int, config: Mapping[str, object]) -> tuple[dict[str, bytes], bool]:
    """Returns the tokenizer's files, and whether it lower-cases."""
    path = source.sentencepiece_file
    assert path
    pieces = _pieces(model := open_model(path), path, rows)
    if pieces[:4] != list(_ALBERT_SPECIALS.values()):
        raise InputError(f"{path} does not start with <pad>, <unk>, [CLS] and [SEP]. Use this checkpoint's own.")
    lowercase = source.lowercases(any(piece.lstrip("\u2581") == "A" for piece in pieces), path)
    source.account_for_one("strip_accents", True)
    specials = _ALBERT_SPECIALS | ({"mask_token": "[MASK]"} if "[MASK]" in pieces else {})
    # ALBERT parts a comma from the number before it, so a piece that joins them was never trained.
    scores = [
        model.get_score(n) - (_NEVER_CHOSEN if re.search(r"\d,$", piece) else 0) for n, piece in enumerate(pieces)
    ]
    spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": "always", "split": True}
    special_ids = {token: pieces.index(token) for token in specials.values()}
    description = {
        "version": "1.0",
        "added_tokens": added_tokens_entry(special_ids),
        "normalizer": {"type": "Sequence", "normalizers": _albert_normalizers(model, lowercase)},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "post_processor": bert_post_processor(special_ids),
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": 1, "vocab": list(zip(pieces, scores, strict=True))},
    }
    files = {
        "spiece.model": path.read_bytes(),
        "tokenizer.json": json.dumps(description, ensure_ascii=False).encode(),
        "tokenizer_config.json": json_bytes({"do_lower_case": lowercase, **specials, **config}),
    }
    return files, lowercase


def _albert_normalizers(model: Any, lowercase: bool) -> list[dict[str, str]]:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    steps = [{"type": "NFKD"}, {"type": "StripAccents"}]
    if lowercase:
        steps.append({"type": "Lowercase"})
    if own := ModelProto.FromString(model.serialized_model_proto()).normalizer_spec.precompiled_charsmap:
        steps.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(own).decode()})
    return steps
