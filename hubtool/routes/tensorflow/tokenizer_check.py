"""In a worker: what verification expects of a release's tokenizer, and what it finds there."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from hubtool.models import behaviour
from hubtool.models.behaviour import AWKWARD_TEXTS, SPECIAL_TOKENS, TOKEN_IDS, VOCABULARY
from hubtool.routes.tensorflow import reference_tokens
from hubtool.routes.tensorflow.shipped_code import has_code_to_run
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.spiece import open_model
from hubtool.runtimes.transformers import TransformersRuntime
from hubtool.verification.base import Artifact

TokenizerKind = Literal["wordpiece", "jieba", "sentencepiece"]
SEGMENTS = "segment ids"
_OWN_WORD = re.compile("[a-zA-Z0-9]{2,20}|[\u4e00-\u9fa5]{1,8}")
_OWN_WORDS = 40


class ExpectedIds(NamedTuple):
    texts: tuple[str, ...]
    facts: dict[str, Any]


def expected_ids(source: TfSource, kind: TokenizerKind | None, *, lowercase: bool, is_encoder: bool) -> ExpectedIds:
    if kind is None:
        return ExpectedIds((), {})
    if kind == "sentencepiece":
        assert source.sentencepiece_file
        pieces = open_model(source.sentencepiece_file)
        vocabulary = {pieces.id_to_piece(index): index for index in range(pieces.get_piece_size())}
        texts, specials = _texts(vocabulary), {"pad": pieces.id_to_piece(0)}
        if is_encoder:
            ids = reference_tokens.albert_ids(pieces, texts, lowercase=lowercase)
        else:
            ids = reference_tokens.t5_ids(pieces, texts)
    else:
        assert source.vocab_file
        vocabulary = reference_tokens.vocabulary_ids(source.vocab_file, as_bert4keras=kind == "jieba")
        texts, specials = _texts(vocabulary), {"pad": "[PAD]"}
        ids = reference_tokens.wordpiece_ids(vocabulary, texts, lowercase=lowercase, cut_words=kind == "jieba")
    facts = {VOCABULARY: vocabulary, SPECIAL_TOKENS: specials, TOKEN_IDS: dict(zip(texts, ids, strict=True))}
    if is_encoder:
        facts[SEGMENTS] = {"a pair of texts": [0] * len(ids[0]) + [1] * (len(ids[1]) - 1)}
    return ExpectedIds(texts, facts)


def _texts(vocabulary: Iterable[str]) -> tuple[str, ...]:
    """Returns awkward texts, and vocabulary words in both cases, since a small vocabulary may spell nothing else."""
    words = [word for token in vocabulary if _OWN_WORD.fullmatch(word := token.lstrip("\u2581"))]
    own = " ".join(words[:: len(words) // _OWN_WORDS + 1])
    return (*AWKWARD_TEXTS, own, own.upper())


def preload_jieba() -> None:
    """Loads jieba's dictionary ahead of time, while the parent is still writing."""
    import jieba

    jieba.initialize()


def found_ids(artifact: Artifact, config: Any, texts: Sequence[str], *, trusted: bool) -> Mapping[str, Any]:
    has_code = has_code_to_run(artifact.folder, "tokenizer_config.json", trusted=trusted)
    tokenizer = behaviour.load_tokenizer(artifact.folder, config, trust_remote_code=has_code)
    facts = behaviour.tokenizer_facts(tokenizer, texts)
    if tokenizer is not None:
        facts[SEGMENTS] = {"a pair of texts": tokenizer(*texts[:2], return_token_type_ids=True)["token_type_ids"]}
    return facts


@dataclass(frozen=True)
class WithShippedTokenizer(TransformersRuntime):
    trusted: bool = False
    """Whether the user vouches for code that is not hubtool's own."""

    def runs_tokenizer_code(self, artifact: Artifact) -> bool:
        return has_code_to_run(artifact.folder, "tokenizer_config.json", trusted=self.trusted)
