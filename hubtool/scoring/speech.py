"""The word and character error rates of a speech recognizer, after Whisper's normalizer."""

import wave
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.common.errors import InputError, summary_of
from hubtool.release.scores import CER, WER
from hubtool.scoring.base import Predictor, Sample, Task
from hubtool.scoring.rows import ChosenRows, Row
from hubtool.tensors.lazy import Array

RATE = 16_000
_LONGEST_SECONDS = 30
_FORMS = [(sound, text) for sound in ("audio", "file_name") for text in ("sentence", "text", "transcription")]
_ENGLISH_ONLY_VOCABULARY = 51_864


class SpeechRecognition(Task):
    def samples(self, chosen: ChosenRows, scratch: Path) -> list[Sample]:
        sound_column, text_column = chosen.first_present(_FORMS, "A folder of sounds lists them in a metadata.csv.")
        samples = []
        for row in chosen.rows:
            text, path = row.text(text_column, may_be_empty=True), scratch / f"{row.number}.wav"
            sound = _sound_of(row, sound_column)
            _write_wav(path, sound[: _LONGEST_SECONDS * RATE])
            samples.append(Sample(row.number, path, text, is_cut=len(sound) > _LONGEST_SECONDS * RATE))
        normalize = self._normalizer()
        if not any(normalize(sample.target) for sample in samples):
            raise InputError(f"No row of {chosen.origin} has any words under '{text_column}'. Fill them in.")
        return samples

    def predict(self, predictor: Predictor, inputs: Sequence[Any]) -> Iterator[Any]:
        return predictor.transcripts(inputs)

    def metrics(self, samples: Sequence[Sample], results: Sequence[Any], trained: Sequence[Any]) -> dict[str, float]:
        import jiwer

        normalize = self._normalizer()
        said, heard = [normalize(sample.target) for sample in samples], list(map(normalize, results))
        return {WER: float(jiwer.wer(said, heard)), CER: float(jiwer.cer(said, heard))}

    def distances(self, samples: Sequence[Sample], results: Sequence[Any], trained: Sequence[Any]) -> list[float]:
        import jiwer

        normalize = self._normalizer()
        return [jiwer.cer(normalize(wanted), normalize(found)) for found, wanted in zip(results, trained, strict=True)]

    def _normalizer(self) -> Callable[[str], str]:
        """As in Whisper's paper: the full normalizer for English, and the basic one for any other text."""
        from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

        settings, config = self.files.json("generation_config.json"), self.files.json("config.json")
        is_english = settings.get("language") == "en" or settings.get("task") == "translate"
        if is_english or config.get("vocab_size") == _ENGLISH_ONLY_VOCABULARY:
            normalizer = EnglishTextNormalizer(self.files.json("normalizer.json"))
        else:
            normalizer = BasicTextNormalizer()
        return lambda text: str(normalizer(text)).strip()


def _sound_of(row: Row, column: str) -> Array:
    """Returns the sound in one channel at 16 kHz, as 16-bit values. It stops reading soon after the longest length."""
    import av

    path, media = row.file(column)
    start = round((media.start_seconds or 0) * RATE)
    stop = min(start + _LONGEST_SECONDS * RATE + 1, round(media.end_seconds * RATE) if media.end_seconds else np.inf)
    resampler, blocks, length = av.AudioResampler("s16", "mono", RATE), [np.zeros(0, np.int16)], 0
    try:
        with path.open("rb") as file, av.open(file, "r") as container:
            for frame in container.decode(audio=0):
                for block in resampler.resample(frame):
                    blocks.append(block.to_ndarray()[0])
                    length += block.samples
                if length >= stop:
                    break
            blocks += [block.to_ndarray()[0] for block in resampler.resample(None)]
    except (av.FFmpegError, LookupError, ValueError) as error:
        raise row.error(f"names {media.name}, which is not a sound: {summary_of(error, 100)}. Fix the row.") from None
    sound = np.concatenate(blocks)[start : int(stop)]
    if not len(sound):
        raise row.error(f"names {media.name}, which is empty there. Fix the row.")
    return sound


def _write_wav(path: Path, sound: Array) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(sound.astype("<i2").tobytes())


def read_wav(path: Path) -> Array:
    with wave.open(str(path)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2").astype(np.float32) / 2**15
