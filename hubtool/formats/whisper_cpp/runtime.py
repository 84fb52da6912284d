"""Whisper as whisper.cpp runs it, and as transformers does on the same sound and tokens."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from hubtool.common.cores import core_count
from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.frameworks import transformers
from hubtool.common.workers import Worker
from hubtool.models import behaviour
from hubtool.models.running import as_state, lazily_or_whole, load, run_model
from hubtool.models.stock import StockClass, read_config
from hubtool.scoring.base import Predictor
from hubtool.tensors.lazy import Array, Tensors
from hubtool.verification.base import Artifact, Expected, Run, Runtime, Samples

LIBRARY, CLI, QUANTIZER = "whisper.cpp", "whisper-cli", "whisper-quantize"
STOCK = StockClass("WhisperForConditionalGeneration")
# By whisper.cpp's names. It works their ids out from the size of the vocabulary.
_SPECIAL = {
    **{"eot": "<|endoftext|>", "sot": "<|startoftranscript|>", "not": "<|notimestamps|>"},
    **{"translate": "<|translate|>", "transcribe": "<|transcribe|>", "prev": "<|startofprev|>"},
}
_SECONDS, _FORCED_TOKENS = 3, 24
_POSITIONS = 50 * _SECONDS  # the encoder takes most of the time, and its whole window would show no more


def require_program(name: str, advice: str = "") -> Path:
    path = shutil.which(name)
    if path is None:
        raise InputError(
            f"whisper.cpp's {name} is not on PATH. Install it with `conda install -c conda-forge whisper.cpp` or "
            f"`brew install whisper-cpp`. {advice}".strip()
        )
    return Path(path).resolve()


def library_file(advice: str = "") -> Path:
    """Returns the shared library that goes with whisper-cli, where a package or a build puts it."""
    programs = require_program(CLI, advice).parent
    patterns = ("../lib/libwhisper.*", "../libinternal/libwhisper.*", "../src/libwhisper.*", "whisper.dll")
    found = [path for pattern in patterns for path in sorted(programs.glob(pattern)) if path.suffix != ".a"]
    if not found:
        raise InputError(
            f"{CLI} has no libwhisper beside it. Build whisper.cpp with shared libraries. {advice}".strip()
        )
    return found[0].resolve()


def version() -> str:
    found = re.search(r"\d+(\.\d+)+", library_file().name)
    return found[0] if found else "unknown version"


def sound_and_text(side_files: Path) -> tuple[Array, list[bytes]]:
    """In a worker: returns the mel filters, and the bytes of each ordinary token."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary, byte_of = _vocabulary(side_files), {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)[: vocabulary[_SPECIAL["eot"]]]
    filters = transformers.AutoFeatureExtractor.from_pretrained(side_files).mel_filters.T
    return np.ascontiguousarray(filters), [bytes(byte_of[letter] for letter in token) for token in tokens]


def _vocabulary(side_files: Path) -> dict[str, int]:
    tokenizer = behaviour.load_tokenizer(side_files, read_config(side_files, STOCK), trust_remote_code=False)
    return dict(tokenizer.get_vocab())


def in_transformers(side_files: Path, tensors: Tensors) -> Expected:
    """In a worker: runs a model on seeded sound and tokens, with the tanh form of GELU, as whisper.cpp has it."""
    config, vocabulary = read_config(side_files, STOCK), _vocabulary(side_files)
    config.activation_function = "gelu_pytorch_tanh"
    extractor, generator = transformers.AutoFeatureExtractor.from_pretrained(side_files), np.random.default_rng(0)
    sound = generator.standard_normal(_SECONDS * extractor.sampling_rate, np.float32) / 8
    special: dict[str, Any] = {name: vocabulary.get(token) for name, token in _SPECIAL.items()}
    ids = [special["sot"], special["not"], *generator.integers(0, special["eot"], _FORCED_TOKENS).tolist()]
    features = extractor(sound, sampling_rate=extractor.sampling_rate, return_tensors="np")["input_features"]
    features = features[..., : 2 * _POSITIONS]

    def run(whole: bool) -> Array:
        model, _ = load(STOCK, config, as_state(tensors, whole=whole))
        return run_model(model, {"input_features": features, "decoder_input_ids": np.array([ids])}).outputs["logits"]

    # The library gives a token as a C string, which ends at a zero byte.
    tokens = [token.partition(b"\0")[0].hex() for token in sound_and_text(side_files)[1]]
    facts = {behaviour.SPECIAL_TOKENS: special, behaviour.VOCABULARY: dict(enumerate(tokens))}
    return Expected(
        Samples({"sound": sound, "ids": ids}), Run(outputs={"logits": lazily_or_whole(tensors, run)}, facts=facts)
    )


@dataclass(frozen=True)
class WhisperCpp(Runtime):
    worker: ClassVar[Worker | None] = None

    model_file: Path
    _runs: dict[int, tuple[Samples, Run]] = field(default_factory=dict)
    """A file is judged in two ways on one run, which is slow in a build without AVX. Each run is kept by the id of its
    samples, and with them, so that no other samples can get that id."""

    @property
    def library(self) -> str:
        return LIBRARY

    def version(self) -> str:
        return version()

    def check_names(self, artifact: Artifact) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self._call(Path(folder), [])

    def run(self, artifact: Artifact, samples: Samples) -> Run:
        if id(samples) not in self._runs:
            self._runs[id(samples)] = samples, self._run(samples)
        _, run = self._runs[id(samples)]
        return run

    def _run(self, samples: Samples) -> Run:
        with tempfile.TemporaryDirectory() as folder:
            exchange = Path(folder)
            np.save(exchange / "sound.npy", samples.inputs["sound"])
            self._call(exchange, samples.inputs["ids"])
            special, tokens = json.loads((exchange / "facts.json").read_text())
            facts = {behaviour.SPECIAL_TOKENS: special, behaviour.VOCABULARY: dict(enumerate(tokens))}
            return Run(outputs={"logits": np.load(exchange / "logits.npy")[None]}, facts=facts)

    def _call(self, exchange: Path, ids: list[int]) -> None:
        paths = {"library": library_file(), "programs": require_program(CLI).parent, "model": self.model_file}
        request = {key: str(path) for key, path in paths.items()} | {"ids": ids, "special": list(_SPECIAL)}
        (exchange / "request.json").write_text(json.dumps(request | {"threads": core_count(), "positions": _POSITIONS}))
        _run([sys.executable, "-P", Path(__file__).with_name("library_child.py"), exchange], self.model_file)


@dataclass(frozen=True)
class InWhisperCli(Predictor):
    worker: ClassVar[Worker | None] = None

    model_file: Path
    flags: list[str]

    def transcripts(self, wav_files: Sequence[Path]) -> Iterator[str]:
        greedy = ("--beam-size", "1", "--best-of", "1", "--no-fallback", "--no-timestamps")
        for path in wav_files:
            files = ("--model", self.model_file, "--file", path, "--threads", str(core_count()))
            yield _run([require_program(CLI), *files, *greedy, *self.flags], self.model_file).strip()


def _run(command: Sequence[str | Path], model_file: Path) -> str:
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}  # threads that spin hold each other up
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", env=environment)
    if done.returncode:
        causes = re.findall(r"(?im)^.*(?:error|failed|wrong|unknown t|invalid|assert).*$", done.stderr)
        cause = causes[0] if causes else f"it stopped with status {done.returncode}"
        raise CheckFailed(f"whisper.cpp could not run {model_file.name}: {cause}.")
    return done.stdout
