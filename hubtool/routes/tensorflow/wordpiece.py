"""`vocab.txt`: reading it as people save it, and the tokenizer files made from it."""

import json
from dataclasses import dataclass

from hubtool.common.errors import InputError, first_few
from hubtool.common.files import json_bytes, read_text
from hubtool.common.progress import log
from hubtool.routes.tensorflow.shipped_code import packaged
from hubtool.routes.tensorflow.source import TfSource

_REQUIRED = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
_LONGEST_WORD = 200  # in Google's tokenizer and in bert4keras; transformers' default is 100
_MOST_PADDING_ROWS = 127
_JIEBA_TOKENIZER = "tokenization_t5_pegasus.T5PegasusTokenizer"


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[str]
    lowercase: bool

    def id(self, token: str) -> int:
        return self.tokens.index(token)

    @property
    def special_tokens(self) -> dict[str, str]:
        return _REQUIRED | ({"mask_token": "[MASK]"} if "[MASK]" in self.tokens else {})

    def files(self, **tokenizer_config: object) -> dict[str, bytes]:
        config = {"do_lower_case": self.lowercase, "clean_up_tokenization_spaces": False, **self.special_tokens}
        return {
            "vocab.txt": "".join(f"{token}\n" for token in self.tokens).encode(),
            "tokenizer_config.json": json_bytes(config | tokenizer_config),
        }

    def jieba_files(self, **tokenizer_config: object) -> dict[str, bytes]:
        return packaged(_JIEBA_TOKENIZER) | self.files(
            # With its own class named, loading without trust fails instead of giving other ids.
            tokenizer_class=_JIEBA_TOKENIZER.partition(".")[2],
            auto_map={"AutoTokenizer": [_JIEBA_TOKENIZER, None]},
            **tokenizer_config,
        )

    def tokenizer_json(self) -> bytes:
        """Returns BERT's tokenizer in the `tokenizers` library's format."""
        ids = {token: index for index, token in enumerate(self.tokens)}
        special_ids = {token: ids[token] for token in self.special_tokens.values()}
        description = {
            "version": "1.0",
            "added_tokens": added_tokens_entry(special_ids),
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
                "strip_accents": None,
                "lowercase": self.lowercase,
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": bert_post_processor(special_ids),
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "model": {
                "type": "WordPiece",
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": _LONGEST_WORD,
                "vocab": ids,
            },
        }
        return json.dumps(description, ensure_ascii=False).encode()


def added_tokens_entry(special_ids: dict[str, int]) -> list[dict[str, object]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    in_order = sorted((index, token) for token, index in special_ids.items())
    return [{"id": index, "content": token, **flags, "special": True} for index, token in in_order]


def bert_post_processor(special_ids: dict[str, int]) -> dict[str, object]:
    return {"type": "BertProcessing", "sep": ["[SEP]", special_ids["[SEP]"]], "cls": ["[CLS]", special_ids["[CLS]"]]}


def read_vocabulary(source: TfSource, rows: int) -> Vocabulary:
    """Reads vocab.txt, where a token's id is its line number. `rows` is the number of rows in the embedding."""
    path = source.vocab_file
    assert path
    # Not splitlines(): U+2028 and U+0085 are tokens in real vocabularies.
    tokens = [line.strip(" \t") for line in read_text(path).split("\n")]
    while tokens and not tokens[-1]:
        tokens.pop()
    if absent := [token for token in _REQUIRED.values() if token not in tokens]:
        raise InputError(f"{path} lacks {first_few(absent)}. It must hold one token on each line, and nothing else.")
    spare = rows - len(tokens)
    if spare < 0 or spare > _MOST_PADDING_ROWS or (spare and rows % 8):
        blank = f" Line {tokens.index('') + 1} is blank, which shifts every later id." if "" in tokens else ""
        raise InputError(
            f"{path} has {len(tokens)} tokens, but the checkpoint's embedding has {rows} rows.{blank} "
            "Use the vocabulary that came with this checkpoint."
        )
    if spare:
        log.warning(f"{path.name} has {len(tokens)} tokens for {rows} rows. The last {spare} are taken to be padding.")
    if len(set(tokens)) < len(tokens):
        log.warning(
            f"{path.name} repeats {len(tokens) - len(set(tokens))} of its tokens. Check that it is the right one."
        )
    lowercase = source.lowercases(bool({"A", "##A"} & set(tokens)), path)
    source.account_for_one("strip_accents", lowercase)  # BERT's tokenizer does both or neither
    return Vocabulary(tokens, lowercase)
