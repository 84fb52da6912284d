"""The vocabulary files that each tokenizer class reads, and the code that a config's `auto_map` needs.

The classes' answers are kept in a table, so that a release's files do not depend on the installed transformers. A test
asks every class again.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.common.files import read_json, read_text
from hubtool.release.file_kinds import PROCESSOR_CONFIGS

# By the files, besides tokenizer.json. Gemma, SigLIP 2 and XGLM read theirs only in transformers 4.
_CLASSES_BY_FILES = {
    "": ("ByT5 Canine Dia Ergo Esmc Perceiver"),
    "bpe.codes vocab.txt": ("Bertweet Phobert"),
    "byte_maps.json": ("MyT5"),
    "dict.txt sentencepiece.bpe.model": ("Bartpho"),
    "emoji.json vocab.txt": ("GPTNeoXJapanese"),
    "entity_vocab.json merges.txt vocab.json": ("Luke"),
    "entity_vocab.json sentencepiece.bpe.model": ("MLuke"),
    "merges.txt normalizer.json vocab.json": ("Whisper"),
    "merges.txt vocab-src.json vocab-tgt.json": ("FSMT"),
    "merges.txt vocab.json": (
        "Bart BioGpt Blenderbot BlenderbotSmall CLIP CTRL Clvp CodeGen Cohere Deberta Flaubert GPT2 GPTNeoX Herbert "
        "LayoutLMv3 MarkupLM Nougat OpenAIGPT Qwen2 Roberta XLM"
    ),
    "prophetnet.tokenizer": ("ProphetNet"),
    "sentencepiece.bpe.model": ("Barthez Camembert LayoutXLM MBart MBart50 Nllb PLBart SeamlessM4T XLMRoberta XGLM"),
    "sentencepiece.bpe.model vocab.json": ("M2M100 Speech2Text"),
    "sentencepiece.model": ("RemBert"),
    "source.spm target.spm target_vocab.json vocab.json": ("Marian"),
    "spiece.model": (
        "Albert BertGeneration BigBird Cpm FNet GPTSw3 Lasr Pegasus Reformer Siglip T5 Udop VideoPrism XLNet"
    ),
    "spiece.model vocab.txt": ("BertJapanese"),
    "spm.model": ("DebertaV2"),
    "spm_char.model": ("SpeechT5"),
    "tokenizer.model": (
        "CodeLlama Gemma Llama Parakeet PreTrained Qwen3_5 SentencePieceBackend Siglip2 Tipsv2 TokenizersBackend"
    ),
    "vocab.json": ("FastSpeech2Conformer Mgpstr Vits Wav2Vec2CTC Wav2Vec2PhonemeCTC"),
    "vocab.txt": (
        "Bert ConvBert CpmAnt DPRContextEncoder DPRQuestionEncoder DPRReader DistilBert Esm Funnel LayoutLMv2 MPNet "
        "MobileBert RoFormer Splinter SqueezeBert Tapas"
    ),
    "vocab.txt word_pronunciation.json word_shape.json": ("RoCBert"),
}
FILES_BY_CLASS = {name: files.split() for files, names in _CLASSES_BY_FILES.items() for name in names.split()}
_OF_ANY_CLASS = sorted({name for files in FILES_BY_CLASS.values() for name in files})
_NAMING_CODE = ("config.json", "tokenizer_config.json", *PROCESSOR_CONFIGS)
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.([\w.]*)\s+import\s+(\([^)]*\)|.*)", re.M)
_FILE_ARGUMENT = re.compile(r"""["']\w+_file["']\s*:\s*["']([\w.-]+)["']""")


def vocabulary_files(tree: Tree) -> list[str]:
    """Returns the tree's files that its tokenizer's class reads, besides tokenizer.json and its settings."""
    settings = read_json(fetch_one(tree, "tokenizer_config.json")) if "tokenizer_config.json" in tree.names else {}
    stated = str(settings.get("tokenizer_class")).removesuffix("Fast").removesuffix("Tokenizer")
    names = [name for name in FILES_BY_CLASS.get(stated, _OF_ANY_CLASS) if name in tree.names]
    if not names and "tokenizer.json" not in tree.names:  # then the model's type decides the class
        names = [name for name in _OF_ANY_CLASS if name in tree.names]
    for path in tree.fetch(_with_imports(tree, _modules_in(settings))).values():  # as in its own `vocab_files_names`
        names += [name for name in _FILE_ARGUMENT.findall(read_text(path)) if name in tree.names]
    return sorted(set(names))


def code_files(tree: Tree, configs: Mapping[str, Mapping[str, Any]] | None = None) -> list[str]:
    """Returns the modules that the tree's configs name, and those that they import. `configs` replace its own."""
    if not any(name.endswith(".py") for name in tree.names):
        return []
    saved = {name: read_json(path) for name, path in tree.fetch(set(_NAMING_CODE).intersection(tree.names)).items()}
    return _with_imports(
        tree, [module for config in (saved | dict(configs or {})).values() for module in _modules_in(config)]
    )


def _modules_in(config: Mapping[str, Any]) -> Iterator[str]:
    stated = config.get("auto_map") or ()
    for classes in stated.values() if isinstance(stated, dict) else [stated]:
        for name in filter(None, classes if isinstance(classes, list | tuple) else [classes]):
            yield str(name).rpartition("--")[2].rpartition(".")[0]
    for part in config.values():
        if isinstance(part, dict):
            yield from _modules_in(part)


def _with_imports(tree: Tree, modules: Iterable[str]) -> list[str]:
    """Returns the modules' files. Only relative imports are followed, since loaders take no others from a repo."""
    found, waiting = set(), list(modules)
    while waiting:
        module = waiting.pop()
        name = module.replace(".", "/") + ".py"
        if name in tree.names and name not in found:
            found.add(name)
            package = module[: module.rfind(".") + 1]
            for inner, names in _RELATIVE_IMPORT.findall(read_text(fetch_one(tree, name))):
                waiting += [package + each for each in ([inner] if inner else re.findall(r"\w+", names))]
    return sorted(found)
