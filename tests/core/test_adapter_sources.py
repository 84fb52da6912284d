"""Adapters and bases as people really have them. Nothing here needs a framework."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import HfApi, ModelCard, constants, snapshot_download

from tests.support.hubs import put, upload_folder
from tests.support.plain import UNVERIFIED, edit_json, editing_tensors, flip_last_byte, hashes, read_json, write_adapter

pytestmark = pytest.mark.slow


@pytest.fixture
def on_hub_base(adapter, repo):
    (adapter.parent / "base" / "flax_model.msgpack").write_bytes(b"not needed")
    commit = upload_folder(repo, adapter.parent / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=repo)
    return commit


def test_base_is_resolved_to_a_commit_and_only_needed_files_are_fetched(adapter, on_hub_base, repo, hub, cli):
    result = cli("convert", f"{adapter}/", *UNVERIFIED, "--json").json
    assert result["name"] == f"{repo.partition('/')[2]}-finetune"
    base = read_json(Path(result["path"], "hubtool.json"))["sources"]["base"]
    assert (base["hub"], base["revision"]) == (repo, on_hub_base)
    assert not any("resolve" in entry["path"] and "flax" in entry["path"] for entry in hub.log)
    card = ModelCard.load(Path(result["path"], "README.md"))
    card.validate()
    assert (card.data.base_model, card.data.license, card.data.language) == (repo, "mit", ["en", "no"])

    hub.log.clear()
    assert (
        cli("convert", adapter, *UNVERIFIED, "--offline", "--out", "offline", "--json").json["files"] == result["files"]
    )
    assert hub.log == []


def test_offline_uses_what_another_program_cached(adapter, on_hub_base, repo, cli):
    assert "cache" in cli("convert", adapter, *UNVERIFIED, "--offline", code=3).err
    snapshot_download(repo, ignore_patterns=["*.msgpack", "README.md"])
    cli("merge-lora", "--lora_model", adapter, "--local_files_only", "True", *UNVERIFIED)
    cli("reproduce", Path("models", f"{repo.partition('/')[2]}-finetune"), "--source", adapter)


@pytest.mark.parametrize("hash_is_remembered", [False, True])
def test_corrupt_cached_source_is_fetched_again(hash_is_remembered, adapter, on_hub_base, repo, cli, monkeypatch):
    if hash_is_remembered:
        monkeypatch.setattr("hubtool.common.hashing._WORTH_REMEMBERING_BYTES", 0)
        monkeypatch.setattr("hubtool.common.files._COARSEST_CLOCK_SECONDS", -1)
    cli("convert", adapter, "--out", "first", *UNVERIFIED)
    for name in ("model.safetensors", "vocab.json"):
        flip_last_byte(
            Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}", "snapshots", on_hub_base, name)
        )
    assert "dropped from the cache" in cli("convert", adapter, "--out", "second", *UNVERIFIED).err
    assert hashes("first") == hashes("second")


def test_adapter_on_the_hub_cannot_name_a_local_base(adapter, repo, cli):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(adapter.parent / "base"))
    upload_folder(repo, adapter)
    assert "--base" in cli("convert", repo, *UNVERIFIED, code=2).err
    cli("convert", repo, "--base", adapter.parent / "base", "--out", "out", *UNVERIFIED)
    assert read_json("out/hubtool.json")["sources"]["source"]["hub"] == repo


@pytest.mark.parametrize("gone", ["/home/alice/whisper-tiny", "C:\\models\\tiny", "../gone", None])
def test_base_from_another_machine(gone, adapter, cli):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=gone)
    assert "--base" in cli("convert", adapter, *UNVERIFIED, code=2).err
    cli("convert", adapter, "--base", adapter.parent / "base", *UNVERIFIED)
    assert "alice" not in "".join(path.read_text("latin-1") for path in Path("dist/base-finetune").iterdir())


@pytest.mark.parametrize(
    ("named", "warns"),
    [
        ("org/base-instruct", True),
        ("org/Base", False),
        ("C:\\models\\base\\", False),
        ("/cache/models--org--base/snapshots/0123", False),
    ],
)
def test_a_base_of_another_name_is_warned_of(named, warns, adapter, cli):
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=named)
    said = cli("convert", adapter, "--base", adapter.parent / "base", *UNVERIFIED).err
    assert (f"trained on {named}" in said) == warns


def test_trainer_folder(adapter, cli):
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin", "hf_token.json", "my_vocab.csv"):
        (adapter / name).write_bytes(b"private")
    (adapter / "vocab.json").write_bytes(b'{"own": 0}')
    output = adapter.parent / "输出 目录"
    for step in (500, 1000):
        shutil.copytree(adapter, output / f"checkpoint-{step}")
    assert f"such as: {output}/checkpoint-1000" in cli("convert", output, *UNVERIFIED, code=2).err
    cli("convert", output / "checkpoint-500", "--base", adapter.parent / "base", "--out", "out", *UNVERIFIED)
    assert sorted(hashes("out")) == ["README.md", "config.json", "hubtool.json", "model.safetensors", "vocab.json"]
    assert Path("out/vocab.json").read_bytes() == b'{"own": 0}'


@pytest.mark.parametrize(
    ("flags", "made"),
    [
        ((), "models"),
        (("--lora_model=output/whisper-tiny/checkpoint-best/", "--output_dir=a b/", "--local_files_only=True"), "a b"),
        (
            ("--lora_model", "output/whisper-tiny/checkpoint-best", "--output_dir", "c", "--local_files_only", "False"),
            "c",
        ),
    ],
)
def test_merge_lora_takes_the_usual_scripts_flags(flags, made, cli):
    write_adapter(Path("output/whisper-tiny")).rename("output/whisper-tiny/checkpoint-best")
    cli("merge-lora", *flags, *UNVERIFIED)
    assert Path(made, "base-finetune", "model.safetensors").exists()


@pytest.mark.parametrize(
    ("of_base", "of_adapter", "flags", "expected"),
    [
        ("license: mit", "library_name: peft", (), "mit"),
        ("tags: [a]", "", (), None),
        ("license: mit", "license: cc-by-nc-4.0", (), None),
        ("license: other", "", (), None),
        ("license: mit", "", ("--set", "license=Apache-2.0"), "apache-2.0"),
    ],
)
def test_licence_is_inherited_or_stated_never_guessed(of_base, of_adapter, flags, expected, adapter, cli):
    (adapter.parent / "base" / "README.md").write_text(f"---\n{of_base}\n---\n")
    (adapter / "README.md").write_text(f"---\n{of_adapter}\n---\n")
    result = cli("publish", adapter, "--to", "./out", *flags, *UNVERIFIED)
    assert ModelCard.load("out/README.md").data.license == expected
    assert ("No licence is known" in result.err) == (expected is None)
    assert "unverified" in result.err


def test_cast_that_overflows_is_refused(adapter, cli):
    with editing_tensors(adapter.parent / "base" / "model.safetensors") as tensors:
        tensors["model.norm.weight"] = tensors["model.norm.weight"] * 1e6
    assert "model.norm.weight" in cli("convert", adapter, "--dtype", "float16", *UNVERIFIED, code=2).err
    assert not Path("dist").exists()


def test_the_source_is_never_the_destination(adapter, cli):
    before = hashes(adapter.parent)
    for folder, reason in ((adapter, "holds an adapter"), (adapter.parent / "base", "source itself")):
        assert reason in cli("convert", adapter, "--out", folder, "--force", *UNVERIFIED, code=2).err
    assert hashes(adapter.parent) == before


def test_lock_holds_the_base_at_its_commit(adapter, on_hub_base, repo, cli):
    cli("init", adapter, "--set", "name=tuned")
    assert "not pinned" in cli("convert", "tuned", "--locked", *UNVERIFIED, code=2).err
    cli("convert", "tuned", "--out", "unlocked", *UNVERIFIED)
    assert cli("lock", "--json").json["changed"] == ["tuned"]
    locked = Path("hubtool.lock").read_bytes()
    assert cli("lock", "--json").json["unchanged"] == ["tuned"] and Path("hubtool.lock").read_bytes() == locked
    assert on_hub_base.encode() in locked and str(adapter.parent).encode() not in locked
    assert [r["pinned"] for r in cli("list", "--json").json["recipes"] if r["name"] == "tuned"] == [True]

    put(repo, "vocab.json", b"{}")
    cli("convert", "tuned", "--locked", "--out", "locked", *UNVERIFIED)
    cli("convert", "tuned", "--locked", "--base", adapter.parent / "base", "--out", "copy", *UNVERIFIED)
    assert hashes("locked") == hashes("unlocked") == hashes("copy")
    flip_last_byte(adapter / "adapter_model.safetensors")
    assert "adapter_model.safetensors has changed" in cli("convert", "tuned", *UNVERIFIED, code=1).err
    cli("lock", "tuned")
    cli("convert", "tuned", "--locked", *UNVERIFIED)
    assert Path("dist/tuned/vocab.json").read_bytes() == b"{}"


def test_lock_notices_another_revision_and_holds_from_another_folder(adapter, on_hub_base, repo, cli, monkeypatch):
    HfApi().create_tag(repo, tag="v1")
    cli("init", adapter, "--base", f"{repo}@v1", "--set", "name=tuned")
    cli("lock")
    put(repo, "vocab.json", b"{}")
    recipe = Path("recipes/tuned.toml").absolute()
    monkeypatch.chdir(adapter)
    cli("convert", recipe, "--locked", "--out", "../out", *UNVERIFIED)
    text = recipe.read_text()
    recipe.write_text(text.replace('"v1"', f'"{on_hub_base}"'))
    cli("convert", recipe, "--locked", "--out", "../out", *UNVERIFIED)
    recipe.write_text(text.replace('"v1"', '"main"'))
    assert "hubtool lock tuned" in cli("convert", recipe, *UNVERIFIED, code=1).err


def test_diverged_adapter_is_refused_even_unverified(adapter, cli):
    with editing_tensors(adapter / "adapter_model.safetensors") as tensors:
        tensors[min(tensors)] = tensors[min(tensors)] * float("nan")
    assert "NaN" in cli("convert", adapter, *UNVERIFIED, code=1).err


def test_mistyped_path_is_not_blamed_on_the_token(adapter, cli):
    assert "Did you mean 'adapter'" in cli("convert", "sources/adaptor", code=2).err


def test_broken_settings_of_sentence_transformers_are_named(adapter, cli):
    (adapter / "modules.json").write_text('[{"path": "", "type": "sentence_transformers.models.Transformer"}]')
    (adapter / "config_sentence_transformers.json").write_text('{"prompts": ')
    assert "config_sentence_transformers.json is not valid JSON" in cli("convert", adapter, *UNVERIFIED, code=2).err
