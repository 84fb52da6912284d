import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jiwer
import pytest
from faster_whisper import WhisperModel, decode_audio
from transformers import AutoTokenizer, pipeline

from tests.support.hubs import public_model
from tests.support.plain import ROOT
from tests.support.samples import scores_in


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="the example speaks with espeak-ng")
def test_whisper_example_changes_the_transcript(cli, tmp_path, monkeypatch, capfd, with_whisper_cpp):
    def script(path, *arguments):
        """Runs it in this process, which has imported the frameworks already."""
        monkeypatch.syspath_prepend(path.parent)
        monkeypatch.setattr(sys, "argv", [str(word) for word in (path, *arguments)])
        capfd.readouterr()
        runpy.run_path(str(path), run_name="__main__")
        return capfd.readouterr().out

    base, example = public_model("openai/whisper-tiny"), ROOT / "examples" / "whisper"
    shutil.copytree(example / "recipes", tmp_path / "recipes")
    script(example / "train.py", base)
    script(example / "held_out.py")
    formats = ("--format", "safetensors,ctranslate2,whisper.cpp", "--quantize", "q5_0")
    result = cli(
        "publish", "whisper-tiny-jargon", *formats, "--samples", "held-out/test.jsonl", "--to", "./release", "--json"
    )
    before, after = (
        line.partition(": ")[2] for line in script(example / "transcribe.py", base, "release").splitlines()
    )
    assert all(word in after and word not in before for word in ("hubtool", "LoRA", "safetensors"))

    (command,) = cli("pull", "./release-ggml", "--out", "pulled", "--json").json["commands"]
    shutil.copyfile("held-out/0.wav", "audio.wav")
    assert all(word in output_of(f"{command} --no-timestamps") for word in ("hubtool", "LoRA", "safetensors"))

    rows = [json.loads(line) for line in Path("held-out/test.jsonl").read_text().splitlines()]
    normalize = AutoTokenizer.from_pretrained(base).normalize
    said = [normalize(row["sentence"]) for row in rows]
    for (model, runtime), transcribe in transcribers(base).items():
        heard = [normalize(transcribe(row["audio"]["path"])) for row in rows]
        scores = [
            score["value"] for score in result.json["scores"] if (score["model"], score["runtime"]) == (model, runtime)
        ]
        assert scores == pytest.approx([jiwer.wer(said, heard), jiwer.cer(said, heard)]), (model, runtime, heard)
    assert scores_in(result)["trained"] < scores_in(result)["base"] / 2

    listed = "".join(f'{number}.wav,"{row["sentence"]}"\n' for number, row in enumerate(rows))
    Path("held-out/metadata.csv").write_text(f"file_name,transcription\n{listed}")
    alone = cli("evaluate", "release", "--samples", "held-out", "--json")
    assert scores_in(alone) == {"release": scores_in(result)["trained"]}


def output_of(command):
    return subprocess.run(f"{command} --threads 1", shell=True, capture_output=True, text=True, check=True).stdout


def transcribers(base):
    def in_transformers(folder):
        pipe = pipeline("automatic-speech-recognition", model=str(folder))
        return lambda path: pipe(decode_audio(path), generate_kwargs={"language": "en", "num_beams": 1})["text"]

    def in_faster_whisper(path):
        model = WhisperModel("release-ct2", compute_type="float32")
        return "".join(part.text for part in model.transcribe(path, "en", beam_size=1, without_timestamps=True)[0])

    def in_whisper_cpp(name):
        return lambda path: output_of(f"whisper-cli -m release-ggml/{name} -f {path} -l en -bs 1 -nt")

    return {
        ("base", "transformers"): in_transformers(base),
        ("release", "transformers"): in_transformers("release"),
        ("release", "faster-whisper"): in_faster_whisper,
        ("ggml-model-q5_0.bin", "whisper.cpp"): in_whisper_cpp("ggml-model-q5_0.bin"),
    }
