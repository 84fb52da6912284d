"""Runs each published file in llama.cpp, and measures how far its predictions are from the exact model's."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hubtool.common.errors import CheckFailed
from hubtool.common.progress import step
from hubtool.formats.gguf.llama_programs import LIBRARY, version_of_server
from hubtool.formats.gguf.llama_server import serving
from hubtool.formats.gguf.runtime import Prompt
from hubtool.models.behaviour import PROSE
from hubtool.release.checks import KL_DIVERGENCE, Check, Drift
from hubtool.tensors.lazy import Array
from hubtool.verification.effect import MOST_NOISE, effect_in
from hubtool.verification.recorded import Replay

_POSITIONS, _TOP_TOKENS = 48, 256
_MIN_POOLED_PROBABILITY = 1e-4  # the server's probabilities add up to one only this closely
# By the bits per weight of a file's coarsest tensor: the largest KL divergence that its type explains.
# docs/reference/tolerances.md has the measurements.
_LIMIT_BY_BITS = {16: 0.02, 8: 0.08, 5: 0.3, 4: 0.5, 3: 1.2, 0: 2.5}

Predictions = dict[Prompt, dict[int, float]]
"""For each prompt, the log-probabilities of the likeliest next tokens."""


def on_prose(model: Path) -> Predictions:
    """Returns a file's predictions on a paragraph. llama.cpp loads it only if its tensors fill its architecture."""
    with step(f"Running {model.name} in llama.cpp"), serving(model) as server:
        ids = server.tokenize(PROSE)[: min(_POSITIONS, server.context_length - 2)]
        return {tuple(ids[:end]): server.likeliest(ids[:end], _TOP_TOKENS) for end in range(1, len(ids) + 1)}


@dataclass(frozen=True)
class ExactPredictions:
    log_probabilities: Mapping[Prompt, Array]
    """For each prompt, those of every token."""
    of_base: Mapping[Prompt, Array] | None

    def check(self, file: str, predictions: Predictions, bits_per_weight: float, *, is_split: bool) -> Check:
        """Returns the file's result. Raises if it is further from the exact model than its type explains."""
        agreeing = [
            max(top, key=top.__getitem__) == self.log_probabilities[p].argmax() for p, top in predictions.items()
        ]
        kl = mean_divergence(self.log_probabilities, predictions)
        drift = Drift(kl, float(np.mean(agreeing)), len(predictions), self._effect_kept(predictions))
        of_type = next(limit for least_bits, limit in _LIMIT_BY_BITS.items() if bits_per_weight >= least_bits)
        # For a model that is unsure of every token, even a uniform guess is within the type's limit.
        uniform = {
            prompt: dict.fromkeys(top, -math.log(len(self.log_probabilities[prompt])))
            for prompt, top in predictions.items()
        }
        limit = min(of_type, mean_divergence(self.log_probabilities, uniform))
        if not kl <= limit:
            raise CheckFailed(
                f"Verification failed. {file} differs from the trained model by more than its quantization type can "
                f"explain: the KL divergence is {kl:.2g}, over the limit of {limit:.2g}. If the source is the right "
                "one, quantize to a type with more bits."
            )
        return Check(
            kind="published",
            text=f"`{file}` was run in {LIBRARY}, and its predictions are within the limit for its quantization type.",
            name="next-token predictions",
            subject=file,
            runtime=LIBRARY,
            runtime_version=version_of_server(),
            against="the float32 weights in transformers",
            metric=KL_DIVERGENCE,
            value=kl,
            limit=limit,
            drift=drift,
            is_optional=is_split,  # a streamed build never has all its parts on the disk
        )

    def _effect_kept(self, predictions: Predictions) -> float | None:
        if self.of_base is None:
            return None
        rows = []
        for prompt, top in predictions.items():
            exact, base = self.log_probabilities[prompt], self.of_base[prompt]
            tokens = [token if token < len(exact) else 0 for token in top]
            rows.append([list(top.values()), exact[tokens], base[tokens]])
        sides = np.array(rows).swapaxes(0, 1)
        rough, exact, base = sides - sides.mean(axis=-1, keepdims=True)
        effect = effect_in(rough, exact, base)
        return effect.kept if effect and effect.noise <= MOST_NOISE else None


def exact_predictions(model: Replay, base: Replay | None, prompts: Collection[Prompt]) -> ExactPredictions:
    """Runs the float32 model, and any base model, on prompts that each continue the last."""
    exact = _log_probabilities(model, prompts, "Running the float32 model on the same text")
    of_base = _log_probabilities(base, prompts, "Running the base model on the same text") if base else None
    return ExactPredictions(exact, of_base)


def _log_probabilities(model: Replay, prompts: Collection[Prompt], description: str) -> dict[Prompt, Array]:
    logits = model.outputs({"input_ids": np.array([max(prompts, key=len)])}, description)["logits"][0]
    rows = {prompt: logits[len(prompt) - 1].astype(np.float64) for prompt in prompts}
    return {prompt: row - np.logaddexp.reduce(row) for prompt, row in rows.items()}


def mean_divergence(exact: Mapping[Prompt, Array], rough: Predictions) -> float:
    return math.fsum(divergence(exact[prompt], top) for prompt, top in rough.items()) / len(rough)


def divergence(exact: Array, rough: Mapping[int, float]) -> float:
    """Returns the KL divergence in nats. The tokens that `rough` lacks count as one, so it errs low."""
    tokens = [token for token in rough if token < len(exact)]
    p, q = (np.exp([side[token] for token in tokens]).clip(1e-30) for side in (exact, rough))
    p, q = (np.append(side, max(1 - side.sum(), _MIN_POOLED_PROBABILITY)) for side in (p, q))
    p, q = p / p.sum(), q / q.sum()
    return float(np.maximum(p @ np.log(p / q), 0))
