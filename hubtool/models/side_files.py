"""The tokenizer, processor, generation and licence files that a release takes from training and from the base.

A file is taken because a loader reads it under that very name, and never because its name looks right.
"""

import fnmatch
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from hubtool.checkpoints.tree import FetchedTree, Tree
from hubtool.checkpoints.weights import read_tensor_file
from hubtool.common.errors import InputError
from hubtool.common.files import json_among, json_bytes, read_bytes, read_json, read_text, refuse_lfs_pointer
from hubtool.common.privacy import is_config, without_private_values
from hubtool.common.progress import log
from hubtool.models import sentences
from hubtool.models.tokenizer_files import code_files, vocabulary_files
from hubtool.models.vocabulary import read_vocabulary, spelling
from hubtool.recipes.sources import FetchedSource, OpenedSource
from hubtool.release.file_kinds import LICENSE_FILE, PROCESSOR_CONFIGS, STATE_NAME, holds_weights

VOCABULARIES = ("vocab.json", "vocab.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
# What every tokenizer, processor or model reads.
_ALWAYS_READ = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "generation_config.json", *PROCESSOR_CONFIGS),
)
_NAMED_RULES = {
    "further chat templates": re.compile(r"additional_chat_templates/[^/]+\.jinja"),
    "Whisper's spellings, which whisper.cpp and normalize() need": re.compile(r"normalizer\.json"),
    "Mistral's tokenizer for mistral-common and vLLM": re.compile(r"tekken\.json|tokenizer\.model\.v\d\w?"),
    "licences": LICENSE_FILE,
}
# Read for the config and the card, and not carried as they are.
_DESCRIBING = ("config.json", "README.md")
BERT4TORCH_CONFIG = "bert4torch_config.json"
_VOCABULARY_FILES = ("tokenizer.json", *VOCABULARIES, "*.spm", "*.tiktoken", "tekken.json", "*.codes")


def of_base(tree: Tree, *, with_modules: bool = False) -> list[str]:
    """Returns the small files to take from a published model."""
    describing = [name for name in _DESCRIBING if name in tree.names]
    return [
        *loaded_files(tree),
        *describing,
        *code_files(tree),
        *(sentences.module_files(tree) if with_modules else ()),
    ]


def of_trainer(tree: Tree, base: Tree | None) -> list[str]:
    """Returns the small files to take from a folder that training saved."""
    of_both = [name for name in code_files(base) if name in tree.names] if base else []
    only_its_own = [name for name in (STATE_NAME, BERT4TORCH_CONFIG) if name in tree.names]
    return list(dict.fromkeys([*of_base(tree, with_modules=True), *of_both, *only_its_own]))


def loaded_files(tree: Tree) -> list[str]:
    """Returns the tokenizer, processor, generation and licence files."""
    by_rule = [name for name in tree.names if any(rule.fullmatch(name) for rule in _NAMED_RULES.values())]
    return sorted({*by_rule, *vocabulary_files(tree), *(name for name in _ALWAYS_READ if name in tree.names)})


def take(
    opened: OpenedSource, needed: list[str], side_files: list[str], weights: Collection[str] = ()
) -> FetchedSource:
    """Fetches the needed files and the side files. `weights` are the needed files that may stay on the Hub."""
    pinned = opened.source.files

    def is_wanted(name: str) -> bool:
        if name in pinned or not pinned or name == sentences.MODULES:
            return True
        # An offline build may have seen only some files, and version 0.1.0 pinned no history or code of a trainer's.
        return not (opened.fetcher.from_manifest or name == STATE_NAME or name.endswith(".py"))

    # Versions before 0.3.0 took more files. Their pins are still checked, but those files are not carried.
    also_pinned = [name for name in pinned if name in opened.tree.names and not holds_weights(name)]
    wanted = [name for name in filter(is_wanted, side_files) if not _is_dispensable_link(opened, name)]
    return opened.take({name: name for name in (*needed, *wanted, *also_pinned)}, weights)


def _is_dispensable_link(opened: OpenedSource, name: str) -> bool:
    """Whether a file that the model can do without is a link that is not followed. Warns if so."""
    is_dispensable = name in ("README.md", STATE_NAME) or LICENSE_FILE.fullmatch(name)
    if is_dispensable and opened.links_outside(name):
        log.warning(
            f"{name} in {opened.tree.label} is a link out of the folder, so it is left out. To use it, copy it in."
        )
        return True
    return False


def has_tokenizer(names: Collection[str]) -> bool:
    return any(_matches(name, _VOCABULARY_FILES) for name in names)


def sets_tokenizer(names: Collection[str]) -> bool:
    """Whether the files have a tokenizer, or only its settings, which then go with the base's vocabulary."""
    return has_tokenizer(names) or "tokenizer_config.json" in names


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def carried_paths(base: Mapping[str, Path], trainer: Mapping[str, Path]) -> dict[str, Path]:
    """Returns the fetched files that go into the release. Training's files win over the base's."""
    inherited, own = _carried(base), _carried(trainer)
    for name in fnmatch.filter(own.keys() & inherited.keys(), "modeling*.py"):
        if own[name].read_bytes() != inherited[name].read_bytes():
            raise InputError(f"{own[name]} is not the base's {name}. Pass a base that has this code, with --base.")
    for name in sorted(set(_conflicting_base_files(inherited, own)) & inherited.keys() - own.keys()):
        log.info(f"Leaving out the base's {name}, which would override the files that training saved")
        del inherited[name]
    return inherited | own


def _carried(taken: Mapping[str, Path]) -> dict[str, Path]:
    """Returns the files that loaders read, with all code, since the final config decides which of that is needed."""
    tree = FetchedTree(taken)
    return tree.fetch([*loaded_files(tree), *sentences.module_files(tree), *fnmatch.filter(taken, "*.py")])


def content_of(name: str, path: Path) -> tuple[str, bytes]:
    """Returns a file's name and bytes in the release. A module's pickled weights become safetensors."""
    refuse_lfs_pointer(path)
    if is_config(name) and (cleaned := without_private_values(values := read_json(path))) != values:
        return name, json_bytes(cleaned, sort_keys=False)
    if not name.endswith("/pytorch_model.bin"):
        return name, read_bytes(path)
    from safetensors.numpy import save

    arrays = {key: tensor.whole() for key, tensor in read_tensor_file(path).items()}
    return name.replace("pytorch_model.bin", "model.safetensors"), save(arrays)


def _conflicting_base_files(base: Mapping[str, Path], own: Mapping[str, Path]) -> Iterator[str]:
    """Yields base files that would overrule training's, since a setting's file varies by transformers version."""
    settings = json_among(own, "tokenizer_config.json")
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
    settings = json_among(files, "tokenizer_config.json")
    return settings.get("chat_template") or None


def _content(vocabulary: Path) -> object:
    """Returns a vocabulary file's content. JSON is parsed, since saving again changes its bytes but not its tokens."""
    return read_json(vocabulary) if vocabulary.suffix == ".json" else read_bytes(vocabulary)
