"""sentence-transformers: the files of its modules and, in a worker, its embeddings.

This is the one module that uses that library's private API.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.common import extras
from hubtool.common.errors import InputError
from hubtool.common.files import read_json, read_text
from hubtool.common.nesting import parse_json
from hubtool.verification.base import Run

MODULES = "modules.json"
EMBEDDING_SETTINGS = "prompts, longest input and similarity"
SETTINGS_FILE = "config_sentence_transformers.json"
_TOP_FILES = (MODULES, SETTINGS_FILE, "sentence_bert_config.json")

_MODULE_FILES = ("config.json", "cnn_config.json", "lstm_config.json", "model.safetensors", "pytorch_model.bin")
_LONG_TEXT_WORDS = 600

_CLASSES = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")


def module_files(tree: Tree) -> list[str]:
    """Returns the files of a sentence-transformers model's modules, or [] if the tree is not such a model."""
    if MODULES not in tree.names:
        return []
    path = fetch_one(tree, MODULES)
    try:
        modules = [(str(module["path"]), str(module["type"])) for module in parse_json(read_text(path))]
        first_folder = modules[0][0]
    except (ValueError, TypeError, KeyError, IndexError):
        raise InputError(f"{path} is not sentence-transformers' list of modules. Save the model again.") from None
    if foreign := [kind for _, kind in modules if not kind.startswith("sentence_transformers.")]:
        raise InputError(f"{path} names the module {foreign[0]}, which is code that hubtool does not run.")
    if first_folder or not modules[0][1].endswith("Transformer"):
        raise InputError(
            f"{path} does not start with a transformers model at the top of its folder. If it has one, load it with "
            "today's sentence-transformers and save it again."
        )
    if SETTINGS_FILE in tree.names:
        _refuse_other_types(fetch_one(tree, SETTINGS_FILE))
    in_folders = [f"{folder}/{name}" for folder, _ in modules[1:] for name in _MODULE_FILES]
    names = [name for name in tree.names if name in (*_TOP_FILES, *in_folders)]
    is_saved_twice = {name.replace("model.safetensors", "pytorch_model.bin") for name in names if "safetensors" in name}
    return [name for name in names if name not in is_saved_twice]


def _refuse_other_types(path: Path) -> None:
    settings = read_json(path)
    kind = settings.get("model_type") or ("ColBERT" if "query_length" in settings else _CLASSES[0])
    if kind not in _CLASSES:
        raise InputError(
            f"{path} describes a {kind} model, and hubtool runs only {', '.join(_CLASSES)}. Loaded as one of those, "
            "it would compute something else. Publish it with its own library's push_to_hub."
        )


def is_module_file(name: str, names: Collection[str]) -> bool:
    """Whether `name` belongs to sentence-transformers. `names` are all the files taken from its source."""
    return MODULES in names and (name in _TOP_FILES or ("/" in name and "chat_templates/" not in name))


def require_library() -> None:
    extras.require("sentence-transformers", ("sentence_transformers",), "Verifying a sentence-transformers model")


def around(model: Any, files: Mapping[str, Path], *, trust_remote_code: bool) -> Any:
    """Returns the library's model around a loaded transformers model. It reads only the small files."""
    import sentence_transformers
    from sentence_transformers.base.modules.transformer import Transformer

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Transformer, "_load_model", return_value=model):
        for name, path in files.items():
            is_weights = name.endswith((".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".ot", ".distcp"))
            if is_module_file(name, files) or not (is_weights or name.startswith(("adapter_", "README"))):
                Path(folder, name).parent.mkdir(exist_ok=True, parents=True)
                shutil.copyfile(path, Path(folder, name))
        model.config.save_pretrained(folder)
        kind = class_name(files[SETTINGS_FILE].read_bytes() if SETTINGS_FILE in files else None)
        with staying_in_place(model):
            return getattr(sentence_transformers, kind)(folder, device="cpu", trust_remote_code=trust_remote_code)


def staying_in_place(model: Any) -> AbstractContextManager[object]:
    """The library moves a model to its device on each use, which would read every lazy weight."""
    return mock.patch.object(model, "_apply", return_value=model)


def with_embeddings(
    run: Run, model: Any, files: Mapping[str, Path], texts: Sequence[str], *, trust_remote_code: bool
) -> Run:
    """Returns `run` with the embeddings added."""
    whole = around(model, files, trust_remote_code=trust_remote_code)
    long_text = " ".join([*(word for text in texts for word in text.split())] * _LONG_TEXT_WORDS)
    batch = [*texts, " ".join(long_text.split()[:_LONG_TEXT_WORDS])]
    with staying_in_place(model):
        if type(whole).__name__ == "CrossEncoder":
            outputs = {"scores": whole.predict([(text, batch[0]) for text in batch])}
        else:
            outputs = {"embeddings": whole.encode(batch, convert_to_tensor=True).to_dense().numpy()}
    names = ("prompts", "default_prompt_name", "max_seq_length", "similarity_fn_name", "truncate_dim")
    facts = {EMBEDDING_SETTINGS: {name: getattr(whole, name, None) for name in names}}
    return replace(run, outputs=run.outputs | outputs, facts=run.facts | facts)


def default_prompt(settings: Mapping[str, Any]) -> str:
    """Returns what the library puts before each text, given the content of its settings file."""
    return str((settings.get("prompts") or {}).get(settings.get("default_prompt_name"), ""))


def class_name(settings: bytes | None) -> str:
    """Returns the name of the class that loads a model, given the content of its settings file."""
    stated = json.loads(settings or b"{}").get("model_type")
    return stated if stated in _CLASSES else _CLASSES[0]


def pooling_modes(files: Mapping[str, bytes]) -> list[str]:
    """Returns the modes of the model's Pooling module, or none if it has no such module."""
    folders = [module["path"] for module in json.loads(files[MODULES]) if module["type"].endswith("Pooling")]
    config = json.loads(files.get(f"{folders[0]}/config.json", b"{}")) if folders else {}
    # Before sentence-transformers 6, each mode had a switch of its own.
    switches = [key for key, is_on in config.items() if key.startswith("pooling_mode_") and is_on]
    stated = config.get("pooling_mode") or [re.sub(r"^pooling_mode_|_tokens?$", "", key) for key in switches]
    return [stated] if isinstance(stated, str) else list(stated)
