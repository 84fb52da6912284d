"""The tokenizer, processor, generation and licence files that a release takes from training and from the base."""

import fnmatch
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from hubtool.checkpoints.tree import Tree
from hubtool.checkpoints.weights import read_tensor_file
from hubtool.models import sentences
from hubtool.models.vocabulary import read_vocabulary, spelling
from hubtool.recipes.sources import FetchedSource, OpenedSource
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import read_bytes, read_json, read_text, refuse_lfs_pointer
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


# Read for the config and the card, and not carried as they are.
_DESCRIBING = ("config.json", "README.md")
_TRAINING_HISTORY = "trainer_state.json"
_VOCABULARY_FILES = ("tokenizer.json", *VOCABULARIES, "*.spm", "*.tiktoken", "tekken.json", "*.codes")


def of_base(tree: Tree, *, with_modules: bool = False) -> list[str]:
    """Returns the small files to take from a published model."""
    names = [name for name in tree.names if _matches(name, (*_SAVED_BY_TRANSFORMERS, *_IN_SOME_BASES, *_DESCRIBING))]
    return [*names, *_code_in(tree), *(sentences.module_files(tree) if with_modules else ())]


def of_trainer(tree: Tree, base: Tree | None) -> list[str]:
    """Returns the small files to take from a folder that training saved."""
    usual = (*_SAVED_BY_TRANSFORMERS, *_DESCRIBING, _TRAINING_HISTORY)
    rare = [name for name in tree.names if _matches(name, _IN_SOME_BASES) and not name.endswith((".csv", ".tsv"))]
    code = [name for name in _code_in(tree) if name != "zero_to_fp32.py"]
    if base is not None:
        rare = [name for name in rare if name in base.names]
        code = [name for name in fnmatch.filter(tree.names, "*.py") if name in base.names or "tokeniz" in name]
    common = [name for name in tree.names if _matches(name, usual)]
    return list(dict.fromkeys([*common, *rare, *code, *sentences.module_files(tree)]))


def _code_in(tree: Tree) -> list[str]:
    """Returns the tree's Python files if a config has an `auto_map`, or else []."""
    code = [name for name in tree.names if _matches(name, ("*.py",))]
    configs = [name for name in tree.names if _matches(name, ("config.json", "*r_config.json"))] if code else []
    return code if any("auto_map" in read_json(path) for path in tree.fetch(configs).values()) else []


def take(
    opened: OpenedSource, needed: list[str], side_files: list[str], weights: Collection[str] = ()
) -> FetchedSource:
    """Fetches the needed files and the side files. `weights` are the needed files that may stay on the Hub."""
    pinned = opened.source.files

    def is_wanted(name: str) -> bool:
        if name in pinned or not pinned or name == sentences.MODULES:
            return True
        # An offline build may have seen only some files, and version 0.1.0 pinned no history or code of a trainer's.
        return not (opened.fetcher.from_manifest or name == _TRAINING_HISTORY or name.endswith(".py"))

    return opened.take({name: name for name in (*needed, *filter(is_wanted, side_files))}, weights)


def has_tokenizer(names: Collection[str]) -> bool:
    return any(_matches(name, _VOCABULARY_FILES) for name in names)


def sets_tokenizer(names: Collection[str]) -> bool:
    """Whether the files have a tokenizer, or only its settings, which then go with the base's vocabulary."""
    return has_tokenizer(names) or "tokenizer_config.json" in names


def is_carried(name: str) -> bool:
    return _matches(name, (*_SAVED_BY_TRANSFORMERS, *_IN_SOME_BASES, "*.py"))


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def carried_paths(base: Mapping[str, Path], trainer: Mapping[str, Path]) -> dict[str, Path]:
    """Returns the fetched files that go into the release. Training's files win over the base's."""
    inherited, own = (
        {name: path for name, path in taken.items() if is_carried(name) or sentences.is_module_file(name, taken)}
        for taken in (base, trainer)
    )
    for name in fnmatch.filter(own.keys() & inherited.keys(), "modeling*.py"):
        if own[name].read_bytes() != inherited[name].read_bytes():
            raise InputError(f"{own[name]} is not the base's {name}. Pass a base that has this code, with --base.")
    for name in sorted(set(_conflicting_base_files(inherited, own)) & inherited.keys() - own.keys()):
        log.info(f"Leaving out the base's {name}, which would overrule the files that training saved")
        del inherited[name]
    return inherited | own


def content_of(name: str, path: Path) -> tuple[str, bytes]:
    """Returns a file's name and bytes in the release. A module's pickled weights become safetensors."""
    refuse_lfs_pointer(path)
    if not name.endswith("/pytorch_model.bin"):
        return name, read_bytes(path)
    from safetensors.numpy import save

    arrays = {key: tensor.whole() for key, tensor in read_tensor_file(path).items()}
    return name.replace("pytorch_model.bin", "model.safetensors"), save(arrays)


def _conflicting_base_files(base: Mapping[str, Path], own: Mapping[str, Path]) -> Iterator[str]:
    """Yields base files that would overrule training's, since a setting's file varies by transformers version."""
    settings = read_json(own["tokenizer_config.json"]) if "tokenizer_config.json" in own else {}
    if "special_tokens_map.json" in base:
        tokens = read_json(base["special_tokens_map.json"]).items()
        if any(role in settings and spelling(settings[role]) != spelling(token) for role, token in tokens):
            yield "special_tokens_map.json"
    # A processor may have a template of its own, which saving the tokenizer again does not replace.
    if "chat_template.json" in own or tokenizer_template(own) not in (None, tokenizer_template(base)):
        yield from fnmatch.filter(base, "*chat_template*")
    if any(name in own and name in base and _content(own[name]) != _content(base[name]) for name in VOCABULARIES):
        yield "tokenizer.json"
    if _has_new_tokens(base, own):  # slow tokenizers and other runtimes read these
        yield from (*VOCABULARIES, "merges.txt")
    if "tokenizer.json" in own and "added_tokens.json" in base:
        ids = read_vocabulary(own).ids
        if any(ids.get(token) != index for token, index in read_json(base["added_tokens.json"]).items()):
            yield "added_tokens.json"


def _has_new_tokens(base: Mapping[str, Path], own: Mapping[str, Path]) -> bool:
    """Whether training added to the vocabulary proper. Added tokens do not count, as they are stored apart."""
    if "tokenizer.json" not in base.keys() & own.keys() or not base.keys() & set(VOCABULARIES) - own.keys():
        return False
    old, new = (read_vocabulary({"tokenizer.json": files["tokenizer.json"]}) for files in (base, own))
    return any(token not in old.ids and token not in new.added for token in new.ids)


def tokenizer_template(files: Mapping[str, Path]) -> object:
    if "chat_template.jinja" in files:
        return read_text(files["chat_template.jinja"])
    settings = read_json(files["tokenizer_config.json"]) if "tokenizer_config.json" in files else {}
    return settings.get("chat_template") or None


def _content(vocabulary: Path) -> object:
    """Returns a vocabulary file's content. JSON is parsed, since saving again changes its bytes but not its tokens."""
    return read_json(vocabulary) if vocabulary.suffix == ".json" else read_bytes(vocabulary)
