"""What a tokenizer's files say of its tokens, read with no framework."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hubtool.common.files import json_among, read_text


@dataclass(frozen=True)
class Vocabulary:
    ids: dict[str, int]
    """Each token's id. A SentencePiece model's own pieces are not included."""
    roles: dict[str, str]
    """The token for each role, such as `eos`."""
    added: frozenset[str]
    """The tokens that the tokenizer lists apart from its vocabulary, and never splits."""

    def id_of(self, role: str) -> int | None:
        return self.ids.get(self.roles.get(role, ""))

    @property
    def size(self) -> int:
        return max(self.ids.values(), default=-1) + 1


def spelling(token: object) -> object:
    """Returns the text of a special token, which is saved as text or as a table, or of each one in a list."""
    if isinstance(token, list):
        return [spelling(each) for each in token]
    return token.get("content") if isinstance(token, dict) else token


def read_vocabulary(files: Mapping[str, Path]) -> Vocabulary:
    whole, config = json_among(files, "tokenizer.json"), json_among(files, "tokenizer_config.json")
    ids = _table(whole.get("model")).get("vocab") or json_among(files, "vocab.json")
    if not ids and "vocab.txt" in files:
        ids = [[token] for token in read_text(files["vocab.txt"]).removesuffix("\n").split("\n")]
    if isinstance(ids, list):  # in order, each with its score
        ids = {entry[0]: index for index, entry in enumerate(ids)}
    ids = _table(ids.get(str(config.get("target_lang")))) or ids  # a CTC alphabet for each language
    ids |= json_among(files, "added_tokens.json")
    ids |= {spelling(token): int(index) for index, token in _table(config.get("added_tokens_decoder")).items()}
    ids |= {token["content"]: token["id"] for token in whole.get("added_tokens") or ()}
    stated = config if "added_tokens_decoder" in config else config | json_among(files, "special_tokens_map.json")
    roles = {role: spelling(stated.get(f"{role}_token")) for role in ("eos", "pad")}
    added = [*(whole.get("added_tokens") or ()), *_table(config.get("added_tokens_decoder")).values()]
    return Vocabulary(
        {token: index for token, index in ids.items() if isinstance(index, int)},
        {role: token for role, token in roles.items() if isinstance(token, str)},
        frozenset(str(spelling(token)) for token in added),
    )


def _table(value: object) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}
