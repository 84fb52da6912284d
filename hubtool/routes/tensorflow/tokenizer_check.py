"""The gate's check of a release's tokenizer."""

from dataclasses import dataclass
from pathlib import Path

from hubtool.routes.tensorflow.shipped_code import has_code_to_run
from hubtool.runtime.errors import CheckFailed
from hubtool.runtime.frameworks import transformers
from hubtool.runtime.progress import log
from hubtool.runtime.workers import TORCH


@dataclass(frozen=True)
class ExpectedIds:
    tokens: list[str] | None = None
    """The source's vocabulary, in the order of its ids."""
    sample: tuple[str, list[int]] | None = None


def check_tokenizer(folder: Path, expected: ExpectedIds, *, is_ours: bool, trusted: bool) -> list[str]:
    """Returns what was checked, for the card."""
    if not (expected.tokens or expected.sample):
        return []
    if not is_ours and not (folder / "tokenizer_config.json").exists():
        log.warning(f"{folder} has no tokenizer_config.json, so no tokenizer was checked.")
        return []
    trust = has_code_to_run(folder, "tokenizer_config.json", trusted=trusted)
    TORCH.call(_compare_ids, folder, expected, trust)
    if expected.tokens:
        return ["The tokenizer loads, and numbers its tokens as the source's vocabulary does."]
    return ["The tokenizer loads, and gives SentencePiece's own ids for a sample sentence."]


def _compare_ids(folder: Path, expected: ExpectedIds, trust: bool) -> None:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trust)
    if expected.sample and (ids := tokenizer(expected.sample[0])["input_ids"]) != expected.sample[1]:
        raise CheckFailed(f"The tokenizer gives {ids} for {expected.sample[0]!r}, not {expected.sample[1]}.")
    tokens, vocabulary = expected.tokens or [], tokenizer.get_vocab()
    last_line = {token: line for line, token in enumerate(tokens)}
    for line, token in enumerate(tokens):
        if last_line[token] != line:
            break  # libraries disagree on the ids from a repeated token on
        if vocabulary.get(token) != line:
            raise CheckFailed(f"The tokenizer gives {token!r} the id {vocabulary.get(token)}, not {line}.")
