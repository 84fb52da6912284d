"""Whisper as faster-whisper runs it, and as transformers does on input that both accept."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.gate.base import Candidate, Expected, Loader, Run, Trial, Truth
from hubtool.gate.compare import norm
from hubtool.models import behaviour
from hubtool.models.running import as_state, lazily_or_whole, load, run_model
from hubtool.models.stock import StockClass, read_config
from hubtool.runtime.errors import InputError
from hubtool.runtime.frameworks import transformers
from hubtool.tensors.lazy import Array, Tensors

LIBRARY = "faster-whisper"
_START, _NO_TIMESTAMPS, _END = "<|startoftranscript|>", "<|notimestamps|>", "<|endoftext|>"
_FORCED_TOKENS = 24
_EDGE_FRAMES = 4  # the two libraries pad the end of a clip differently


@dataclass(frozen=True)
class StockWhisper(Truth):
    """The planned weights, run in transformers after the gate has compared them with the source.

    CTranslate2 gives plain logits only after Whisper's own prompt, which the source's trial does not start with.
    """

    side_files: Path
    tensors: Tensors

    @property
    def title(self) -> str:
        return "those weights in transformers"

    def run(self) -> Expected:
        return lazily_or_whole(self.tensors, self._run)

    def _run(self, whole: bool) -> Expected:
        stock = StockClass("WhisperForConditionalGeneration")
        config = read_config(self.side_files, stock)
        model, _ = load(stock, config, as_state(self.tensors, whole=whole))
        tokenizer = behaviour.load_tokenizer(self.side_files, config, trust_remote_code=False)
        vocabulary = tokenizer.get_vocab()
        if lacking := [token for token in (_START, _NO_TIMESTAMPS, _END) if token not in vocabulary]:
            raise InputError(
                f"faster-whisper needs the token {lacking[0]}, which the source lacks. Leave out --format."
            )
        extractor = transformers.AutoFeatureExtractor.from_pretrained(self.side_files)
        generator = np.random.default_rng(0)
        sound = generator.standard_normal(extractor.n_samples, np.float32) / 8
        features = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="np")["input_features"]
        text = generator.integers(0, vocabulary[_END], min(_FORCED_TOKENS, config.max_target_positions // 2 - 2))
        ids = [vocabulary[_START], vocabulary[_NO_TIMESTAMPS], *text.tolist()]
        logits = run_model(model, {"input_features": features, "decoder_input_ids": np.array([ids])}).outputs["logits"]
        stops = behaviour.generation_config_in(self.side_files / "generation_config.json", model).eos_token_id
        facts = {
            behaviour.TOKEN_IDS: {t: tokenizer.encode(t, add_special_tokens=False) for t in behaviour.AWKWARD_TEXTS},
            behaviour.VOCABULARY: {token: index for token, index in vocabulary.items() if index <= ids[1]},
            behaviour.STOP_TOKENS: sorted(set(behaviour.token_list(stops))),
        }
        return Expected(
            Trial({"sound": sound, "features": features, "ids": ids}, behaviour.AWKWARD_TEXTS),
            Run(outputs={"features": features[0, :, :-_EDGE_FRAMES], "logits": logits[0, 1:]}, facts=facts),
            output_scales={"features": norm(features)},  # the logarithm of a quiet band magnifies float32's noise
        )


@dataclass(frozen=True)
class FasterWhisper(Loader):
    folder_to_run: Path
    """The release, or a float32 copy of it. Either is computed in float32."""

    @property
    def library(self) -> str:
        return LIBRARY

    def check_names(self, candidate: Candidate) -> None:
        _open(candidate.folder)

    def run(self, candidate: Candidate, trial: Trial) -> Run:
        whisper, features = _open(self.folder_to_run), trial.inputs["features"]
        tokenizer = whisper.hf_tokenizer
        heard = whisper.feature_extractor(trial.inputs["sound"])[:, : features.shape[-1] - _EDGE_FRAMES]
        facts = {
            behaviour.TOKEN_IDS: {text: tokenizer.encode(text, add_special_tokens=False).ids for text in trial.texts},
            behaviour.VOCABULARY: tokenizer.get_vocab(),
            behaviour.STOP_TOKENS: [tokenizer.token_to_id(_END)],
        }
        return Run(outputs={"features": heard, "logits": _logits(whisper, features, trial.inputs["ids"])}, facts=facts)


def _open(folder: Path) -> Any:
    from faster_whisper import WhisperModel

    return WhisperModel(str(folder), device="cpu", compute_type="float32")


def _logits(whisper: Any, features: Array, ids: list[int]) -> Array:
    """Returns logits for each token but the first. Tokens are forced, and half of `max_length` may be generated."""
    as_they_are = {"suppress_blank": False, "suppress_tokens": [], "return_logits_vocab": True}
    (result,) = whisper.model.generate(
        whisper.encode(features), [ids], beam_size=1, max_length=2 * len(ids), **as_they_are
    )
    return np.stack([np.array(step).reshape(-1) for step in result.logits[0][: len(ids) - 1]])
