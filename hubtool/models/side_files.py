"""The tokenizer, processor, generation and licence files that a release takes from the base and from the adapter."""

import fnmatch
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from hubtool.runtime.files import read_bytes, read_json
from hubtool.runtime.progress import log

VOCABULARIES = ("vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
_SAVED_BY_TRANSFORMERS = (
    *VOCABULARIES,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "normalizer.json",
    "*processor_config.json",
    "generation_config.json",
    "chat_template.j*",
    "additional_chat_templates/*",
    "LICENSE*",
    "NOTICE*",
    "USE_POLICY*",
)
# A training folder holds much else, so these count there only where the base has the same file.
_IN_SOME_BASES = (
    "*tokenizer*.json",
    "*vocab*",
    "*merges*.txt",
    "*.model",
    "*.model.v?",
    "*.spm",
    "*.tiktoken",
    "*.codes",
    "dict*.txt",
    "tekken.json",
)


def of_base(names: Collection[str]) -> list[str]:
    return [name for name in names if _matches(name, (*_SAVED_BY_TRANSFORMERS, *_IN_SOME_BASES))]


def of_adapter(names: Collection[str], base_names: Collection[str]) -> list[str]:
    in_base = of_base(base_names)
    return [name for name in names if name in in_base or _matches(name, _SAVED_BY_TRANSFORMERS)]


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def carried_files(base: Mapping[str, Path], adapter: Mapping[str, Path]) -> dict[str, bytes]:
    own = {name: adapter[name] for name in of_adapter(adapter, base)}
    inherited = {name: base[name] for name in (*of_base(base), *fnmatch.filter(base, "*.py"))}
    for name in sorted(set(_overruling(inherited, own)) & inherited.keys() - own.keys()):
        log.info(f"Leaving out the base's {name}, which would overrule the files saved with the adapter")
        del inherited[name]
    return {name: read_bytes(path) for name, path in (inherited | own).items()}


def _overruling(base: Mapping[str, Path], own: Mapping[str, Path]) -> Iterator[str]:
    """Versions of transformers keep one setting in different files, and a loader that finds both prefers these."""
    settings = read_json(own["tokenizer_config.json"]) if "tokenizer_config.json" in own else {}
    if "special_tokens_map.json" in base:
        tokens = read_json(base["special_tokens_map.json"]).items()
        if any(role in settings and _spelling(settings[role]) != _spelling(token) for role, token in tokens):
            yield "special_tokens_map.json"
    if settings.get("chat_template") or fnmatch.filter(own, "chat_template.*"):
        yield from fnmatch.filter(base, "*chat_template*")
    if any(name in own and name in base and _content(own[name]) != _content(base[name]) for name in VOCABULARIES):
        yield "tokenizer.json"
    if "preprocessor_config.json" in own and "processor_config.json" in base:
        nested = read_json(base["processor_config.json"]).keys()
        if nested & {"image_processor", "feature_extractor"}:
            yield "processor_config.json"


def _content(vocabulary: Path) -> object:
    """Saving again changes a JSON vocabulary's bytes, and not its tokens."""
    return read_json(vocabulary) if vocabulary.suffix == ".json" else read_bytes(vocabulary)


def _spelling(token: object) -> object:
    if isinstance(token, list):
        return [_spelling(each) for each in token]
    return token.get("content") if isinstance(token, dict) else token
