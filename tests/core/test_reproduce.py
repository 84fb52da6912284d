"""Golden hashes change only on purpose, and then together with hubtool's version."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from hubtool.checkpoints.weights import read_folder
from tests.support.hubs import upload_folder
from tests.support.machines import built_everywhere
from tests.support.plain import DATA, UNVERIFIED, edit_json, editing_tensors, hashes, read_json, write_adapter

GOLDEN = {
    "lora": ({"rank": 32}, (), "dd22d272ff9ac85fc3abccbc3bee88013bcd422dc7cf65147f200d31586d7393"),
    "dora": ({"rank": 200, "use_dora": True}, (), "ec7449a9926f93e3eca2cebea71aa4efd415b2d3b806aee88df945476b7301e1"),
    "bfloat16": (
        {"use_rslora": True},
        ("--dtype", "bfloat16"),
        "93736e43c5f593dcf7313a77821b338cf0b25fb158b0254a59b4b8989e333b47",
    ),
}


@pytest.mark.parametrize("kind", GOLDEN)
def test_merge_has_the_same_bytes_everywhere(kind, tmp_path):
    options, flags, golden = GOLDEN[kind]
    write_adapter(tmp_path / "sources", width=700, **options)
    assert built_everywhere("sources", "adapter", *flags, *UNVERIFIED)["model.safetensors"] == golden


def test_reproduces_from_the_manifest_alone(adapter, repo, cli):
    upload_folder(f"{repo}-base", adapter.parent / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=f"{repo}-base")
    upload_folder(f"{repo}-adapter", adapter)
    cli(
        "publish",
        f"{repo}-adapter",
        "--to",
        repo,
        "--dtype",
        "float16",
        "--max-shard-size",
        "9KB",
        "--set",
        "card.title=猫",
        *UNVERIFIED,
    )
    upload_folder(f"{repo}-adapter", write_adapter(Path("later"), seed="b"))
    assert "every byte is the same" in cli("reproduce", repo).out


def test_says_which_files_and_tensors_differ(release, adapter, cli):
    assert "--source" in cli("reproduce", release, code=2).err
    assert cli("reproduce", release, "--source", adapter, "--json").json["identical"]
    with editing_tensors(release / "model.safetensors") as tensors:
        tensors["model.norm.weight"] = tensors["model.norm.weight"] + 1
    found = cli("reproduce", release, "--source", adapter, "--json", code=1).json
    assert (found["files"], found["tensors"]) == (
        {"model.safetensors": "does not match the manifest"},
        ["model.norm.weight"],
    )

    files = read_json(release / "hubtool.json")["files"]
    files["model.safetensors"] = {
        "sha256": hashes(release)["model.safetensors"],
        "size": (release / "model.safetensors").stat().st_size,
    }
    edit_json(release / "hubtool.json", files=files, hubtool="0.0.1")
    out = cli("reproduce", release, "--source", adapter, code=1).out
    assert "model.safetensors differs from the rebuild" in out and "made by hubtool 0.0.1" in out


def test_files_of_format_1_still_open(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "format-1", tmp_path / "project"))
    stored = hashes("release")
    cli("pull", "release", "--out", "pulled")
    cli("publish", "release", "--to", "./published")
    assert hashes("pulled") == hashes("published") == stored
    cli("convert", "tuned", "--locked", *UNVERIFIED, "--out", "again")
    old, new = (read_folder(Path(folder)) for folder in ("release", "again"))
    assert old.keys() == new.keys()
    for name in old:  # a merge no longer rounds to nearest, so a value may be its neighbour
        assert np.abs(old[name].whole().view(np.int16) - new[name].whole().view(np.int16)).max() <= 1
    rebuilt = cli("reproduce", "release", "--source", "adapter", "--json", code=1).json
    assert rebuilt["made_by"] != rebuilt["rebuilt_by"] and all(
        re.search("[qv]_proj", name) for name in rebuilt["tensors"]
    )
