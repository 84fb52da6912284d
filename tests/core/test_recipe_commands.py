"""`list`, `lock` and `init` in a project with several recipes."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from hubtool import Options
from hubtool.common.files import write_file
from hubtool.pipeline.init import init
from hubtool.recipes import lockfile
from tests.support.hubs import upload_folder
from tests.support.plain import UNVERIFIED, command, flip_last_byte, hashes, read_json, write_adapter


@pytest.fixture
def project(adapter, cli):
    for name in "abc":
        cli("init", adapter, "--set", f"name={name}")
    return Path("recipes")


@pytest.fixture
def lock_writes(monkeypatch):
    writes, replace_file = [], lockfile.replace_file
    monkeypatch.setattr(lockfile, "replace_file", lambda *given: writes.append(replace_file(*given)))
    return writes


def locked_names():
    return list(tomllib.loads(Path("hubtool.lock").read_text())["recipes"])


@pytest.mark.parametrize("content", [b"family = ", b'family = "t6"', b"licence = 1", b"\xff\xfe", b'labels = "gone"'])
def test_broken_recipe_is_listed_with_the_rest(content, project, cli):
    (project / "b.toml").write_bytes(content)
    listing = cli("list", "--json").json
    assert [recipe["name"] for recipe in listing["recipes"] if not recipe["builtin"]] == ["a", "c"]
    assert list(listing["broken"]) == ["b"] and listing["broken"]["b"] in cli("convert", "b", code=2).err
    shown = cli("list")
    assert shown.out.splitlines()[2].split() == ["b", "-", "-", "(broken)"] and "The recipe b is broken" in shown.err


@pytest.mark.parametrize(
    ("text", "extra"),
    [
        ("", "all"),
        ('family = "adapter"', "adapter"),
        ('family = "adapter"\nformat = "gguf"', "adapter,gguf"),
        ('family = "adapter"\nformat = "ctranslate2"', "adapter,ctranslate2"),
        (f'family = "adapter"\nbase.files."modules.json" = "{"0" * 64}"', "adapter,sentence-transformers"),
    ],
)
def test_list_names_the_extras(text, extra, cli):
    Path("recipes").mkdir()
    Path("recipes/a.toml").write_text(text)
    assert cli("list", "--json").json["recipes"][0]["extra"] == extra


def test_lock_is_written_once_and_only_when_it_changes(project, adapter, cli, lock_writes):
    cli("lock")
    assert len(lock_writes) == 1 and locked_names() == ["a", "b", "c"] and Path(".gitattributes").exists()
    assert "is up to date" in cli("lock").out and len(lock_writes) == 1
    flip_last_byte(adapter / "adapter_model.safetensors")
    assert cli("lock", "b", "--json").json["changed"] == ["b"] and len(lock_writes) == 2
    assert locked_names() == ["a", "b", "c"] and not list(Path().glob(".*hubtool*"))


def test_lock_keeps_what_it_pinned_before_a_failure(project, cli):
    (project / "c.toml").write_text("family = ")
    assert "c.toml cannot be locked" in cli("lock", code=2).err and locked_names() == ["a", "b"]


def test_base_larger_than_the_disk_is_locked_without_its_weights(repo, cli, tmp_path, monkeypatch):
    adapter = write_adapter(tmp_path, width=128)
    upload_folder(repo, "base")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    cli("init", adapter, "--base", repo, "--set", "name=a")
    cli("lock", "--max-disk", "100kB")
    assert list(Path("hub").rglob("config.json")) and not list(Path("hub").rglob("*.safetensors"))
    assert hashes("base")["model.safetensors"] in Path("hubtool.lock").read_text()
    assert cli("lock", "--json").json["unchanged"] == ["a"] and list(Path("hub").rglob("*.safetensors"))


def test_locks_at_once_lose_no_pins(project):
    processes = [subprocess.Popen(command("lock", name), env=os.environ | {"HUBTOOL_CACHE": name}) for name in "abc"]
    assert [process.wait() for process in processes] == [0] * 3 and locked_names() == ["a", "b", "c"]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on a file's size")
@pytest.mark.parametrize("before", [{}, {"a.toml": "# mine"}])
def test_init_that_cannot_write_leaves_what_was_there(before, adapter, cli):
    import resource

    for name, text in before.items():
        Path("recipes").mkdir()
        Path("recipes", name).write_text(text)
    arguments = ("init", adapter, "--set", "name=a", *(["--force"] if before else []))
    done = subprocess.run(
        command(*arguments),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "a.toml: File too large" in done.stderr
    assert {path.name: path.read_text() for path in Path().glob("recipes/*")} == before
    assert Path("recipes").exists() == bool(before)
    cli(*arguments)


def test_init_writes_nested_tables(adapter, cli):
    settings = {
        "config.rope_scaling.rope_type": "linear",
        "config.rope_scaling.factor": "2.0",
        "config.pad_token_id": "3",
        "generation.eos_token_id": "[1, 2]",
        "labels": "cat,dog",
        "ignore": "junk/*",
    }
    cli("init", adapter, "--out", "my.toml", *(f"--set={key}={value}" for key, value in settings.items()))
    text = Path("my.toml").read_text()
    assert tomllib.loads(text.replace("# repo =", "repo =")) == {
        "family": "adapter",
        "repo": "NAMESPACE/NAME",
        "ignore": ["junk/*"],
        "labels": ["cat", "dog"],
        "source": {"path": "sources/adapter"},
        "config": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "pad_token_id": 3},
        "generation": {"eos_token_id": [1, 2]},
        "card": {},
    }
    assert "# config =" not in text


def test_null_that_a_recipe_cannot_hold(adapter, cli):
    null = "--set=config.rope_scaling=null"
    assert "TOML has none" in cli("init", adapter, "--out", "my.toml", null, code=2).err
    cli("init", adapter, "--out", "my.toml")
    cli("convert", "my.toml", null, *UNVERIFIED)


def test_init_hints_are_valid_once_uncommented(adapter, cli):
    cli("init", adapter)
    assert "--force" in cli("init", adapter, code=2).err
    path = Path("recipes/base-finetune.toml")
    path.write_text(re.sub(r"^# (?!labels)(\w+ = )", r"\1", path.read_text(), flags=re.M))
    write_file(path.parent, "card.md", b"My own words.")
    write_file(path.parent, "eval/scores.json", b"{}")
    cli("convert", "base-finetune", "--out", "out", *UNVERIFIED)
    card = Path("out/README.md").read_text(encoding="utf-8")
    assert "# A name for people" in card and "My own words." in card and "model-index" in card
    assert {"eval/scores.json", "adapter/adapter_config.json"} <= hashes("out").keys()
    assert read_json("out/config.json")["max_position_embeddings"] == 4096


def test_init_keeps_paths_and_results(adapter, cli):
    write_file(Path("notes"), "card.md", b"My own words.")
    results = [{"dataset": "a/b", "metric": metric, "value": 0.5} for metric in ("wer", "cer")]
    settings = {"name": "my", "card.body": "notes/card.md", "include": "notes/*", "results": results}
    init(str(adapter), None, Options(set=settings), force=False)
    text = Path("recipes/my.toml").read_text()
    recipe = tomllib.loads(text)
    assert (recipe["card"], recipe["include"]) == ({"body": "../notes/card.md"}, ["../notes/*"])
    assert recipe["results"] == results and text.count("[[results]]") == 2
    cli("convert", "my", "--out", "out", *UNVERIFIED)
    assert "notes/card.md" in hashes("out")
