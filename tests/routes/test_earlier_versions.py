"""What users stored with a released version still opens, whole."""

import shutil
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.gguf_files import needs_llama_cpp
from tests.support.plain import DATA, hashes, read_json
from tests.support.sounds import write_wav

RELEASES = {
    "format-1/release": ("--source", DATA / "format-1/adapter"),
    "made-by-0.1.0/t5": ("--source", DATA / "tf/mt5"),
    "made-by-0.1.0/bert": ("--source", DATA / "tf/bert"),
    "made-by-0.2.0/albert": ("--source", DATA / "tf/albert"),
    "made-by-0.2.0/full": ("--source", DATA / "zero/zero2/ckpt", "--base", DATA / "zero/zero2/base"),
    "made-by-0.2.0/lora": ("--source", DATA / "chat/adapter"),
    "made-by-0.2.0/gguf": ("--source", DATA / "chat/adapter"),
    "made-by-0.2.0/ctranslate2": ("--source", DATA / "whisper/adapter"),
    "made-by-0.3.0/qlora": ("--source", DATA / "recorded-1", "--base", DATA / "chat/base"),
    "made-by-0.3.0/original": ("--source", DATA / "recorded-1", "--base", DATA / "chat/base"),
    "made-by-0.3.0/gguf": ("--source", DATA / "chat/adapter"),
    **{
        f"made-by-0.4.0/{format}": ("--source", DATA / "chat/adapter", "--base", DATA / "chat/base")
        for format in ("safetensors", "adapter", "gguf", "mlx")
    },
    "made-by-0.4.0/ctranslate2": ("--source", DATA / "whisper/adapter", "--base", DATA / "whisper/base"),
    "made-by-0.4.0/onnx": ("--source", DATA / "made-by-0.4.0/bert"),
}


@pytest.mark.parametrize(
    "release", [pytest.param(name, marks=[needs_llama_cpp] if "gguf" in name else []) for name in RELEASES]
)
def test_release_pulls_and_verifies(release, cli):
    cli("pull", DATA / release, "--out", "pulled")
    assert hashes("pulled") == hashes(DATA / release)
    assert cli("verify", "pulled", *RELEASES[release], "--json").json["verification"]["measures"]


def test_a_whisper_cpp_release_of_0_4_0_pulls_and_runs(cli, with_whisper_cpp):
    (command,) = cli("pull", DATA / "made-by-0.4.0/whisper.cpp", "--out", "pulled", "--json").json["commands"]
    assert hashes("pulled") == hashes(DATA / "made-by-0.4.0/whisper.cpp")
    write_wav("audio.wav", np.sin(np.arange(32_000) / 9))
    subprocess.run(f"{command} --threads 1 -bs 1 -nf -nt -ac 100", shell=True, capture_output=True, check=True)


def test_recipe_and_lock_of_0_4_0_give_the_same_model_and_scores(cli, tmp_path, monkeypatch):
    shutil.copytree(DATA / "chat", tmp_path / "chat")
    monkeypatch.chdir(shutil.copytree(DATA / "made-by-0.4.0", tmp_path / "project"))
    new = cli("convert", "chat", "--locked", "--out", "again", "--json").json["scores"]
    assert all(
        hashes("again")[name] == hashes("safetensors")[name] for name in ("model.safetensors", "bert4torch_config.json")
    )
    old = read_json("safetensors/hubtool.json")["evaluation"]["scores"]
    assert [score["value"] for score in new] == pytest.approx([score["value"] for score in old], abs=1e-3)


def test_recipe_and_lock_of_0_2_0_give_the_same_model(cli, tmp_path, monkeypatch):
    shutil.copytree(DATA / "zero/zero2", tmp_path / "zero/zero2")
    monkeypatch.chdir(shutil.copytree(DATA / "made-by-0.2.0", tmp_path / "project"))
    cli("convert", "full", "--locked", "--out", "again")
    assert hashes("again")["model.safetensors"] == hashes("full")["model.safetensors"]
    assert read_json("again/config.json")["max_position_embeddings"] == 128
    assert read_json("again/generation_config.json")["max_new_tokens"] == 8


def test_recipe_and_lock_of_0_3_0_give_the_same_model(cli, tmp_path, monkeypatch):
    for source in ("recorded-1", "chat"):
        shutil.copytree(DATA / source, tmp_path / source)
    monkeypatch.chdir(shutil.copytree(DATA / "made-by-0.3.0", tmp_path / "project"))
    cli("convert", "qlora", "--locked", "--out", "again")
    old, new = (load_file(f"{folder}/model.safetensors") for folder in ("qlora", "again"))
    assert old.keys() == new.keys()
    for name in old:  # a merge no longer rounds to nearest, so a value may be its neighbour
        assert (old[name].view(torch.int16) - new[name].view(torch.int16)).abs().max() <= 1


def test_a_recording_of_the_first_recorder_still_gives_the_base_and_the_verdict(cli):
    shutil.copytree(DATA / "recorded-1", "adapter")
    report = cli("convert", "adapter", "--base", DATA / "chat/base", "--json").json["verification"]
    assert report["verdict"] == "recorded"
