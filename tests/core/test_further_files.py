"""Files beside the model: those that the recipe includes, and those that people add."""

from pathlib import Path

import pytest

from tests.support.hubs import put, remote_hashes, upload_folder
from tests.support.plain import UNVERIFIED, edit_json, hashes, read_json, write_adapter


def write(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def recipe_with(line):
    write("recipes/poet.toml", f'{line}\n[source]\npath = "../sources/adapter"\n')


def test_included_files_are_published_pinned_and_reproduced(adapter, cli, hub, repo):
    for name in ("eval/scores[1].json", "eval/deep/plot.png", "eval/.env", "recipes/notes.md", "recipes/other.txt"):
        write(name, name)
    recipe_with("include = ['..\\eval', '*.md']")
    cli("lock")
    cli("publish", "poet", "--to", repo, "--locked", *UNVERIFIED)
    built = {"README.md", "config.json", "hubtool.json", "model.safetensors", "vocab.json"}
    assert remote_hashes(hub, repo).keys() - built == {"eval/scores[1].json", "eval/deep/plot.png", "notes.md"}
    assert remote_hashes(hub, repo)["notes.md"] == hashes("recipes")["notes.md"]
    assert not cli("publish", "poet", "--to", repo, *UNVERIFIED, "--json").json["built"]

    write("recipes/notes.md", "newer")
    assert cli("reproduce", repo, "--source", adapter, "--json").json["identical"]
    assert "notes.md has changed" in cli("publish", "poet", "--to", repo, *UNVERIFIED, code=1).err
    cli("lock")
    cli("publish", "poet", "--to", repo, *UNVERIFIED)
    assert remote_hashes(hub, repo)["notes.md"] == hashes("recipes")["notes.md"]

    recipe_with("")
    cli("publish", "poet", "--to", repo, *UNVERIFIED)
    assert remote_hashes(hub, repo).keys() == built


def test_locked_needs_included_files_pinned(adapter, cli):
    recipe_with("")
    cli("lock")
    write("recipes/notes.md")
    recipe_with("include = ['notes.md']")
    assert "hubtool lock" in cli("convert", "poet", "--locked", *UNVERIFIED, code=2).err
    cli("lock")
    cli("convert", "poet", "--locked", *UNVERIFIED)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("README.md", "card.body"),
        ("HUBTOOL.json", "would replace"),
        ("chat_template.jinja", "loaders"),
        ("extra.safetensors", "loaders"),
        (None, "no file matches"),
    ],
)
def test_include_cannot_change_the_model(name, expected, adapter, cli):
    if name:
        write(name)
    error = cli("convert", adapter, "--set", f"include={name or '*.csv'}", *UNVERIFIED, code=2).err
    assert expected in error and "Writing" not in error and not Path("dist").exists()


def test_manifest_cannot_name_a_local_file(release, adapter, cli):
    write("secret.txt")
    recipe = read_json(release / "hubtool.json")["recipe"]
    edit_json(release / "hubtool.json", recipe=recipe | {"include": ["secret.txt"], "included": {"path": "."}})
    assert "secret.txt" not in cli("reproduce", release, "--source", adapter, "--json", code=1).json["files"]
    edit_json(release / "hubtool.json", recipe=recipe | {"card": {"body": "secret.txt"}})
    assert "card.body" in cli("reproduce", release, "--source", adapter, code=2).err


def test_included_adapter_names_its_base_and_no_local_path(adapter, cli, repo):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter.parent / "base"))
    commit = upload_folder(repo, adapter.parent / "base")
    for out, flags, expected in (("local", (), (None, None)), ("hub", ("--base", repo), (repo, commit))):
        cli("convert", adapter, "--out", out, "--set", "include_adapter=true", *flags, *UNVERIFIED)
        config = read_json(f"{out}/adapter/adapter_config.json")
        assert (config["base_model_name_or_path"], config["revision"]) == expected
        assert hashes(out)["adapter/adapter_model.safetensors"] == hashes(adapter)["adapter_model.safetensors"]
    assert cli("reproduce", "hub", "--source", adapter, "--json").json["identical"]


def test_file_added_to_a_finished_release_is_reported(release, cli, hub, repo):
    write(release / "plots/loss.png")
    write(release / ".DS_Store")
    warning = cli("publish", release, "--to", repo).err
    assert "plots/loss.png" in warning and "`include`" in warning and ".DS_Store" not in warning
    assert "plots/loss.png" not in remote_hashes(hub, repo)


def test_added_weights_go_stale_only_when_ours_change(adapter, cli, hub, repo):
    def send(*flags):
        return cli("publish", adapter, "--to", repo, *UNVERIFIED, *flags).err

    send()
    put(repo, "poet-Q8_0.gguf", b"theirs")
    put(repo, "onnx/model.onnx", b"theirs")
    assert "stale" not in send("--set", "license=apache-2.0")
    write_adapter(adapter.parent, seed="b")
    assert "Someone added onnx/model.onnx, poet-Q8_0.gguf" in send("--force")
    assert "poet-Q8_0.gguf" in remote_hashes(hub, repo)


def test_a_runs_checkpoints_are_not_called_stale(adapter, cli):
    write(Path("run/checkpoint-2/model.safetensors"))
    assert "stale" not in cli("publish", adapter, "--to", "./run", "--force", *UNVERIFIED).err
    assert Path("run/checkpoint-2/model.safetensors").exists()


OVERRULING = (
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tools.jinja",
    "generation_config.json",
    "added_tokens.json",
    "tokenizer.json",
    "processor_config.json",
    "modules.json",
)


def test_force_removes_the_settings_of_a_hand_made_model(adapter, cli):
    for name in (*OVERRULING, "notes.md", "eval_config.json"):
        write(f"out/{name}")
    assert "chat_template.jinja" in cli("publish", adapter, "--to", "./out", "--force", *UNVERIFIED).err
    cli("convert", adapter, "--out", "clean", *UNVERIFIED)
    assert hashes("out").keys() - hashes("clean").keys() == {"notes.md", "eval_config.json"}


def test_settings_added_to_a_release_fail_verify_and_are_not_pulled(release, cli, repo):
    upload_folder(repo, release)
    put(repo, "chat_template.jinja", b"theirs")
    assert "chat_template.jinja" in cli("verify", repo, *UNVERIFIED, code=1).err
    assert "chat_template.jinja" in cli("pull", repo, "--out", "pulled").err
    assert hashes("pulled") == hashes(release)
