"""What users stored with a released version still opens, whole."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.gguf_files import needs_llama_cpp
from tests.support.plain import DATA, hashes, read_json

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
}


@pytest.mark.parametrize(
    "release", [pytest.param(name, marks=[needs_llama_cpp] if "gguf" in name else []) for name in RELEASES]
)
def test_release_pulls_and_verifies(release, cli):
    cli("pull", DATA / release, "--out", "pulled")
    assert hashes("pulled") == hashes(DATA / release)
    assert cli("verify", "pulled", *RELEASES[release], "--json").json["verification"]["measures"]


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
