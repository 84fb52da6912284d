"""Embedding models: their pooling, and the comparison of their vectors in llama.cpp with sentence-transformers'."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from hubtool.common.errors import CheckFailed, first_few
from hubtool.common.progress import step
from hubtool.common.workers import TORCH
from hubtool.formats.derived import Files, settings_in
from hubtool.formats.gguf.llama_programs import LIBRARY, version_of_server
from hubtool.formats.gguf.llama_server import serving
from hubtool.formats.gguf.refusal import Unsupported
from hubtool.models import sentences
from hubtool.models.behaviour import AWKWARD_TEXTS, PROSE, TOKEN_IDS
from hubtool.release.checks import COSINE_DISTANCE, Check
from hubtool.routes.base import ConvertedModel
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Artifact, Samples
from hubtool.verification.coverage import identical_settings

_POOLING = {"mean": gguf.PoolingType.MEAN, "cls": gguf.PoolingType.CLS, "lasttoken": gguf.PoolingType.LAST}
# llama.cpp's WordPiece has no rule for Hangul and kana with marks, so the texts leave those out. The card says so.
_TEXTS = (*(text for text in AWKWARD_TEXTS if "안" not in text), "今天天气很好。 Привет", *PROSE.split(". "))
# By the bits per weight of a file's coarsest tensor: the largest cosine distance.
# See docs/reference/tolerances.md.
_LIMIT_BY_BITS = {32: 1e-5, 16: 1e-3, 8: 5e-3, 4: 0.05, 0: 0.2}


def is_embedding_model(model: ConvertedModel) -> bool:
    return sentences.MODULES in model.files


def _modules(files: Files) -> dict[str, str]:
    """Returns each module's folder, by its class's name."""
    return {module["type"].rpartition(".")[2]: module["path"] for module in json.loads(files[sentences.MODULES])}


def pooling_of(files: Files) -> gguf.PoolingType:
    modules = _modules(files)
    if sentences.class_name(files.get(sentences.SETTINGS_FILE)) != "SentenceTransformer" or "Pooling" not in modules:
        raise Unsupported("it gives no sentence embeddings")
    others = sorted(modules.keys() - {"Transformer", "Pooling", "Normalize"})
    if others:
        raise Unsupported(f"llama.cpp would leave out its {first_few(others)} module")
    modes = sentences.pooling_modes(files)
    if len(modes) != 1 or modes[0] not in _POOLING:
        raise Unsupported(f"its pooling is {' and '.join(modes)}, and llama.cpp has only {', '.join(_POOLING)}")
    return _POOLING[modes[0]]


def default_prompt(files: Files) -> str:
    return sentences.default_prompt(settings_in(files, sentences.SETTINGS_FILE))


def differences(files: Files) -> list[str]:
    prompts = [
        name for name, prompt in (settings_in(files, sentences.SETTINGS_FILE).get("prompts") or {}).items() if prompt
    ]
    applies = {
        "llama.cpp does not cut a long text, as sentence-transformers does. Shorten or split it first.": True,
        "llama.cpp scales each vector to length 1, and the original does not. Cosines are the same.": (
            "Normalize" not in _modules(files)
        ),
        "llama.cpp does not add the model's prompts. Put the right one before each text yourself.": bool(prompts),
        "llama.cpp's WordPiece can give other tokens for Korean and Japanese text.": (
            "vocab.txt" in files or b'"WordPiece"' in files.get("tokenizer.json", b"")
        ),
    }
    return [sentence for sentence, is_so in applies.items() if is_so]


class ExpectedVectors:
    """The converted model's vectors in sentence-transformers, where it has been verified."""

    def __init__(self, model: ConvertedModel, side_files: Path, samples: Samples) -> None:
        samples = replace(samples, texts=_TEXTS, layer_inputs={}, with_weights=False)
        pending = TORCH.submit(model.runtimes[0].run, Artifact(side_files, model.tensors), samples)
        run = pending.watch("Computing the embeddings to expect")
        self._vectors, self._ids = run.outputs["embeddings"][: len(_TEXTS)], run.facts[TOKEN_IDS]
        self._prompt = default_prompt(model.files)

    def check(self, path: Path, subject: str, bits_per_weight: float) -> list[Check]:
        """Runs a file. Raises if its token ids differ, or its vectors by more than its type explains."""
        with step(f"Running {subject} in llama.cpp"), serving(path, "--embedding") as server:
            ids = {text: server.tokenize(text) for text in _TEXTS}
            vectors = server.embeddings([self._prompt + text for text in _TEXTS])
        _require_same_ids(ids, self._ids)
        distance = float(_cosine_distances(vectors, self._vectors).max())
        limit = next(limit for least_bits, limit in _LIMIT_BY_BITS.items() if bits_per_weight >= least_bits)
        if not distance <= limit:
            raise CheckFailed(
                f"Verification failed. In llama.cpp, {subject} gives other embeddings than the model: the cosine "
                f"distance is {distance:.2g}, over the limit of {limit:g}."
            )
        result = Check(
            kind="published",
            text=f"`{subject}` was run in {LIBRARY}, and its embeddings are within the limit for its type.",
            name="embeddings",
            subject=subject,
            runtime=LIBRARY,
            runtime_version=version_of_server(),
            against="the converted model in sentence-transformers",
            metric=COSINE_DISTANCE,
            value=distance,
            limit=limit,
        )
        return [result, identical_settings([TOKEN_IDS])]


def _require_same_ids(found: Mapping[str, Sequence[int]], wanted: Mapping[str, Sequence[int]]) -> None:
    for text, ids in found.items():
        if ids != wanted[text]:
            raise CheckFailed(
                f"Verification failed. llama.cpp gives other token ids than the model's tokenizer for {text!r}. "
                "Its WordPiece always lowers the case and strips accents, so it cannot run a cased model."
            )


def _cosine_distances(first: Array, second: Array) -> Array:
    if first.shape != second.shape:
        return np.array([np.inf])
    first, second = (side / np.linalg.norm(side.astype(np.float64), axis=1, keepdims=True) for side in (first, second))
    return np.asarray(np.maximum(0, 1 - (first * second).sum(axis=1)))
