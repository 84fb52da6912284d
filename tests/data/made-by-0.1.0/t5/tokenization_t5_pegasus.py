"""T5-PEGASUS's tokenizer: jieba's words where the vocabulary has them, and BERT's WordPiece for the rest."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import jieba
from transformers import PreTrainedTokenizer

LONGEST_WORD = 200
IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002ceaf\U0002f800-\U0002fa1f]"
)
# Decoding leaves no space after these: ASCII openers and operators, then Chinese and full-width punctuation.
NO_SPACE_AFTER = re.compile(
    r"([-+/={(<\[\u00b7\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027\u3000-\u3003\u3008-\u3011\u3014-\u301f\u3030"
    r"\u303e\u303f\ufe4f\ufe51\ufe54\uff01-\uff0d\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64]) "
)
SPECIAL_TOKENS = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}


def is_punctuation(character: str) -> bool:
    if character.isascii():
        return "!" <= character <= "~" and not character.isalnum()
    return unicodedata.category(character).startswith("P")


def basic_words(text: str) -> list[str]:
    """Splits at white space and around each ideograph or punctuation mark, and drops control characters."""

    def spaced(character: str) -> str:
        if is_punctuation(character) or IDEOGRAPH.match(character):
            return f" {character} "
        is_control = unicodedata.category(character) in ("Cc", "Cf") and character not in "\t\n\r"
        return "" if is_control or character == "\ufffd" else character

    return "".join(map(spaced, text)).split()


class T5PegasusTokenizer(PreTrainedTokenizer):  # type: ignore[misc]
    vocab_files_names: ClassVar[dict[str, str]] = {"vocab_file": "vocab.txt"}
    model_input_names: ClassVar[list[str]] = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file: str, do_lower_case: bool = True, **kwargs: Any) -> None:
        # Only a newline ends a line: U+2028 and its kin are tokens.
        self.lines = Path(vocab_file).read_text(encoding="utf-8").removesuffix("\n").split("\n")
        self.vocab: dict[str, int] = {}
        for token in self.lines:
            self.vocab[token] = len(self.vocab)  # as bert4keras counts, which a repeated token throws off
        self.tokens = {index: token for token, index in self.vocab.items()}
        self.do_lower_case = do_lower_case
        super().__init__(do_lower_case=do_lower_case, **{**SPECIAL_TOKENS, **kwargs})

    @property
    def vocab_size(self) -> int:
        return len(self.vocab)

    def get_vocab(self) -> dict[str, int]:
        return {**self.vocab, **self.added_tokens_encoder}

    def tokenize(self, text: str, **kwargs: Any) -> list[str]:
        """As in training, "[SEP]" in the text is plain text. Tokens from `add_tokens` stay whole."""
        added = sorted((token for token in self.added_tokens_encoder if token not in self.vocab), key=len, reverse=True)
        flags = re.IGNORECASE if self.do_lower_case else 0  # `add_tokens` lower-cases them too
        parts = re.split(f"({'|'.join(map(re.escape, added))})", text, flags=flags) if added else [text]
        tokens: list[str] = []
        for index, part in enumerate(parts):
            tokens += [part if part in added else part.lower()] if index % 2 else self._tokenize(part)
        return tokens

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        if self.do_lower_case:
            text = "".join(c for c in unicodedata.normalize("NFD", text.lower()) if unicodedata.category(c) != "Mn")
        return list(self._cut(text))

    def _cut(self, text: str) -> Iterator[str]:
        for phrase in jieba.cut(text, HMM=False):
            if phrase in self.vocab and not phrase.isspace():
                yield phrase
            else:
                for word in basic_words(phrase):
                    yield from self._word_pieces(word)

    def _word_pieces(self, word: str) -> list[str]:
        """Longest match first. A word that cannot be spelt stays whole, and becomes the unknown token."""
        pieces: list[str] = []
        rest = word if len(word) <= LONGEST_WORD else ""
        while rest:
            mark = "##" if pieces else ""
            length = next((n for n in range(len(rest), 0, -1) if mark + rest[:n] in self.vocab), 0)
            if not length:
                return [word]
            pieces.append(mark + rest[:length])
            rest = rest[length:]
        return pieces or [word]

    def _convert_token_to_id(self, token: str) -> int:
        return self.vocab.get(token, self.vocab["[UNK]"])

    def _convert_id_to_token(self, index: int) -> str:
        return self.tokens.get(index, "[UNK]")

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        """As in bert4keras, tokens in square brackets never show."""
        text = ""
        for token in tokens:
            if token.startswith("[") and token.endswith("]"):
                continue
            if token.startswith("##"):
                text += token[2:]
            elif len(token) == 1 and is_punctuation(token):
                text += f"{token} "
            elif IDEOGRAPH.fullmatch(token) or IDEOGRAPH.match(text[-1:]):
                text += token
            else:
                text += f" {token}"
        text = re.sub(r"' (?=(?:re|m|s|t|ve|d|ll) )", "'", re.sub(" {2,}", " ", text))
        return re.sub(r"(\d\.) (\d)", r"\1\2", NO_SPACE_AFTER.sub(r"\1", text)).strip()

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **kwargs: Any) -> str:
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        return self.convert_tokens_to_string(self.convert_ids_to_tokens(ids, skip_special_tokens=skip_special_tokens))

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        second = [] if token_ids_1 is None else [*token_ids_1, self.sep_token_id]
        return [self.cls_token_id, *token_ids_0, self.sep_token_id, *second]

    def get_special_tokens_mask(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None, already_has_special_tokens: bool = False
    ) -> list[int]:
        if already_has_special_tokens:
            return [int(index in self.all_special_ids) for index in token_ids_0]
        return [1, *[0] * len(token_ids_0), 1, *([] if token_ids_1 is None else [*[0] * len(token_ids_1), 1])]

    def create_token_type_ids_from_sequences(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        return [0] * (len(token_ids_0) + 2) + ([] if token_ids_1 is None else [1] * (len(token_ids_1) + 1))

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory) / (f"{filename_prefix}-vocab.txt" if filename_prefix else "vocab.txt")
        path.write_bytes("".join(f"{token}\n" for token in self.lines).encode())
        return (str(path),)
