import runpy
import shutil
import subprocess
import sys
import wave

import pytest

from tests.support.hubs import public_model
from tests.support.plain import ROOT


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
    cli("publish", "whisper-tiny-jargon", "--to", "./release")
    before, after = (
        line.partition(": ")[2] for line in script(example / "transcribe.py", base, "release").splitlines()
    )
    assert all(word in after and word not in before for word in ("hubtool", "LoRA", "safetensors"))

    from faster_whisper import WhisperModel

    cli("publish", "release", "--format", "ctranslate2", "--to", "./release-ct2")
    sound = runpy.run_path(example / "speech.py")["spoken"]("Ask hubtool to turn my LoRA into safetensors.", "en-us")
    segments, _ = WhisperModel("release-ct2").transcribe(sound, language="en", without_timestamps=True)
    assert "".join(segment.text for segment in segments).strip() == after

    cli("publish", "release", "--format", "whisper.cpp", "--quantize", "q8_0", "--to", "./release-ggml")
    with wave.open("audio.wav", "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((sound * 32767).astype("<i2").tobytes())
    (command,) = cli("pull", "./release-ggml", "--out", "pulled", "--json").json["commands"]
    said = subprocess.run(
        f"{command} --no-timestamps --threads 1", shell=True, capture_output=True, text=True, check=True
    )
    assert all(word in said.stdout for word in ("hubtool", "LoRA", "safetensors")), said.stdout
