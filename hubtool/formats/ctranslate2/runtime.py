"""Whisper as faster-whisper runs it, and as transformers does on input that both accept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.common.errors import InputError
from hubtool.common.frameworks import transformers
from hubtool.models import behaviour
from hubtool.models.running import as_state, lazily_or_whole, load, run_model
from hubtool.models.stock import StockClass, read_config
from hubtool.scoring.base import Predictor
from hubtool.scoring.speech import read_wav
from hubtool.tensors.lazy import Array, Tensors
from hubtool.verification.base import Artifact, Expected, Run, Runtime, Samples
from hubtool.verification.compare import norm

LIBRARY = "faster-whisper"
_START, _NO_TIMESTAMPS, _END = "<|startoftranscript|>", "<|notimestamps|>", "<|endoftext|>"
_FORCED_TOKENS = 24
_FRAMES = 300  # three seconds: the encoder takes most of the time, and its whole window would show no more
_EDGE_FRAMES = 4  # the two libraries pad the end of a clip differently


def in_transformers(side_files: Path, tensors: Tensors) -> Expected:
    """In a worker: runs the converted model on a clip and on tokens that follow Whisper's own prompt.

    CTranslate2 gives plain logits only after that prompt, which the reference model's samples do not start with.
    """
    return lazily_or_whole(tensors, lambda whole: _run(side_files, tensors, whole))


def _run(side_files: Path, tensors: Tensors, whole: bool) -> Expected:
    stock = StockClass("WhisperForConditionalGeneration")
    config = read_config(side_files, stock)
    model, _ = load(stock, config, as_state(tensors, whole=whole))
    tokenizer = behaviour.load_tokenizer(side_files, config, trust_remote_code=False)
    vocabulary = tokenizer.get_vocab()
    if lacking := [token for token in (_START, _NO_TIMESTAMPS, _END) if token not in vocabulary]:
        raise InputError(
            f"faster-whisper needs the token {lacking[0]}, which the source lacks. Remove ctranslate2 from --format."
        )
    extractor = transformers.AutoFeatureExtractor.from_pretrained(side_files)
    generator = np.random.default_rng(0)
    sound = generator.standard_normal(extractor.n_samples, np.float32) / 8
    features = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="np")["input_features"]
    features = np.ascontiguousarray(features[..., :_FRAMES])
    text = generator.integers(0, vocabulary[_END], min(_FORCED_TOKENS, config.max_target_positions // 2 - 2))
    ids = [vocabulary[_START], vocabulary[_NO_TIMESTAMPS], *text.tolist()]
    logits = run_model(model, {"input_features": features, "decoder_input_ids": np.array([ids])}).outputs["logits"]
    stops = behaviour.generation_config_in(side_files / "generation_config.json", model).eos_token_id
    facts = {
        behaviour.TOKEN_IDS: {t: tokenizer.encode(t, add_special_tokens=False) for t in behaviour.AWKWARD_TEXTS},
        behaviour.VOCABULARY: {token: index for token, index in vocabulary.items() if index <= ids[1]},
        behaviour.STOP_TOKENS: sorted(set(behaviour.token_list(stops))),
    }
    return Expected(
        Samples({"sound": sound, "features": features, "ids": ids}, behaviour.AWKWARD_TEXTS),
        Run(outputs={"features": features[0, :, :-_EDGE_FRAMES], "logits": logits[0, 1:]}, facts=facts),
        output_scales={"features": norm(features)},  # the logarithm of a quiet band magnifies float32's noise
    )


@dataclass(frozen=True)
class FasterWhisper(Runtime):
    folder_to_run: Path
    """The release, or a float32 copy of it. Either is computed in float32."""

    @property
    def library(self) -> str:
        return LIBRARY

    def check_names(self, artifact: Artifact) -> None:
        _open(artifact.folder)

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        whisper, features = _open(self.folder_to_run), samples.inputs["features"]
        tokenizer = whisper.hf_tokenizer
        heard = whisper.feature_extractor(samples.inputs["sound"])[:, : features.shape[-1] - _EDGE_FRAMES]
        facts = {
            behaviour.TOKEN_IDS: {text: tokenizer.encode(text, add_special_tokens=False).ids for text in samples.texts},
            behaviour.VOCABULARY: tokenizer.get_vocab(),
            behaviour.STOP_TOKENS: [tokenizer.token_to_id(_END)],
        }
        return Run(
            outputs={"features": heard, "logits": _logits(whisper, features, samples.inputs["ids"])}, facts=facts
        )


@dataclass(frozen=True)
class InFasterWhisper(Predictor):
    folder: Path
    speech_settings: dict[str, str]

    def transcripts(self, wav_files: Sequence[Path]) -> Iterator[str]:
        whisper = _open(self.folder)
        greedy = {"beam_size": 1, "temperature": 0, "without_timestamps": True}
        for path in wav_files:
            segments, _ = whisper.transcribe(read_wav(path), **greedy, **self.speech_settings)
            yield "".join(segment.text for segment in segments)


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
