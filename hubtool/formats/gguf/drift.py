"""Measures how far a rounded or quantized file's predictions are from the exact ones. It never fails the gate."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from hubtool.gate.recorded import Replay
from hubtool.loaders.llama_cpp import Prompt
from hubtool.loaders.llama_server import serving
from hubtool.models.behaviour import PROSE
from hubtool.release.verification import Drift
from hubtool.runtime.progress import step
from hubtool.tensors.lazy import Array

_POSITIONS, _TOP_TOKENS = 48, 256
_MIN_POOLED_PROBABILITY = 1e-4  # the server's probabilities add up to one only this closely

Predictions = dict[Prompt, dict[int, float]]


def on_prose(model: Path) -> Predictions:
    """Returns a file's predictions on a paragraph. llama.cpp loads it only if its tensors fill its architecture."""
    with step(f"Reading a paragraph with {model.name}"), serving(model) as server:
        ids = server.tokenize(PROSE)[: min(_POSITIONS, server.context_length - 2)]
        return {tuple(ids[:end]): server.likeliest(ids[:end], _TOP_TOKENS) for end in range(1, len(ids) + 1)}


def of_source(model: Replay, prompts: Collection[Prompt]) -> Predictions:
    """Returns the exact predictions for prompts that each continue the last."""
    ids = np.array([max(prompts, key=len)])
    logits = model.outputs({"input_ids": ids}, "Reading the paragraph with the original model")["logits"][0]
    return from_logits({prompt: logits[len(prompt) - 1] for prompt in prompts})


def from_logits(rows: Mapping[Prompt, Array]) -> Predictions:
    predictions = {}
    for prompt, logits in list(rows.items())[:_POSITIONS]:
        values = logits - np.logaddexp.reduce(logits.astype(np.float64))
        predictions[prompt] = {int(token): float(values[token]) for token in np.argsort(-values)[:_TOP_TOKENS]}
    return predictions


def drift_of(model: Path, exact: Predictions) -> Drift:
    with step("Measuring what the file's type loses"), serving(model) as server:
        known = [prompt for prompt in exact if max(prompt) < server.vocab_size]
        return drift_between(exact, {prompt: server.likeliest(prompt, _TOP_TOKENS) for prompt in known})


def drift_between(exact: Predictions, rough: Predictions) -> Drift:
    pairs = [(exact[prompt], rough[prompt]) for prompt in rough]
    agreeing = sum(max(p, key=p.__getitem__) == max(q, key=q.__getitem__) for p, q in pairs)
    return Drift(math.fsum(divergence(p, q) for p, q in pairs) / len(pairs), agreeing / len(pairs), len(pairs))


def divergence(exact: Mapping[int, float], rough: Mapping[int, float]) -> float:
    """Returns the KL divergence in nats of two sets of log-probabilities. It pools unshared tokens, so errs low."""
    shared = sorted(exact.keys() & rough.keys())
    p, q = (np.exp([side[token] for token in shared]).clip(1e-30) for side in (exact, rough))
    p, q = (np.append(side, max(1 - side.sum(), _MIN_POOLED_PROBABILITY)) for side in (p, q))
    p, q = p / p.sum(), q / q.sum()
    return float(p @ np.log(p / q))
