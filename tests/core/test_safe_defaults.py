"""With default settings, publishing leaks nothing and loses nobody's work."""

import shlex
import shutil
from pathlib import Path

import pytest
from huggingface_hub import HfApi

from tests.support.hubs import commits, put, remote_hashes, upload_folder
from tests.support.plain import UNVERIFIED, at_a_terminal, edit_json, hashes, read_json, write_adapter, write_json


def private_copy(repo, folder):
    HfApi().create_repo(repo, private=True)
    return upload_folder(repo, folder)


def everything_in(folder):
    return "".join(path.read_text(errors="replace") for path in Path(folder).iterdir())


@pytest.mark.parametrize("relative", ["source", "base", "named base", "sibling", "recipe", "finished", "pulled"])
def test_a_new_repo_is_private_if_a_relative_is(relative, adapter, cli, hub, repo):
    base, secret, source, flags = adapter.parent / "base", f"{repo}-secret", adapter, UNVERIFIED
    if relative == "source":
        private_copy(source := secret, adapter)
        flags = (*UNVERIFIED, "--base", base)
    elif relative in ("base", "named base", "finished"):
        private_copy(secret, base)
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=secret)
        if relative == "named base":
            flags = (*UNVERIFIED, "--base", base)
        if relative == "finished":
            cli("convert", adapter, "--out", source := "built", *UNVERIFIED)
            flags = ()
    elif relative == "sibling":
        HfApi().create_repo(f"{repo}-GGUF", private=True)
    elif relative == "recipe":
        Path(source := "model.toml").write_text(f'private = true\n[source]\npath = "{adapter}"\n')
    else:
        cli("publish", adapter, "--to", secret, "--private", *UNVERIFIED)
        cli("pull", secret, "--out", source := "pulled")
        flags = ()
    assert "new private repo" in cli("publish", source, "--to", repo, "--dry-run", *flags).err
    cli("publish", source, "--to", repo, *flags)
    cli("publish", source, "--to", f"{repo}-open", "--public", *flags)
    assert hub.repos[repo].private and not hub.repos[f"{repo}-open"].private


def test_visibility_that_cannot_be_had_is_refused(adapter, cli, hub, repo):
    cli("publish", adapter, "--to", repo, *UNVERIFIED)
    assert not hub.repos[repo].private
    assert "is public" in cli("publish", adapter, "--to", repo, "--set", "private=true", *UNVERIFIED, code=2).err
    assert "Leave one out" in cli("publish", adapter, "--private", "--public", code=2).err


@pytest.mark.slow
def test_a_terminal_is_not_told_that_a_private_repo_is_public(adapter, hub, repo):
    private_copy(f"{repo}-secret", adapter.parent / "base")
    flags = ("--base", f"{repo}-secret", "--base-quantization", "none")
    code, shown = at_a_terminal(b"n\n", "publish", adapter, "--to", repo, *flags)
    assert code == 0 and "new private repo" in shown and "new public" not in shown and hub.repos[repo].private


@pytest.mark.parametrize(
    "place",
    [
        "/home/ann/My Secret Data/secret run/train secret.jsonl",
        "/mnt/Secret Drive (secret)/secret",
        r"C:\Users\Ann Secret\secret data\secret",
        "file:///srv/secret/secret.csv",
        "s3://secret-bucket/secret folder/secret.parquet",
        "gs://secret",
    ],
)
def test_no_part_of_a_path_or_a_buckets_address_is_published(place, adapter, cli):
    (adapter / "README.md").write_text(
        f"---\ntags:\n- generated_from_trainer\n- 'base_model:adapter:{place}'\ndatasets:\n- '{place}'\n---\n# m\n\n"
        f"This model is a fine-tuned version of [{place}](https://huggingface.co/{place}) on the {place} dataset.\n"
        f"It achieves a loss of 1.5.\n\n## Training procedure\n\n- data: {place}\n- cache: `{place}`, and 1/2 of it\n"
    )
    write_json(adapter / "config.json", tokenizer_source=place)
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    assert "secret" not in everything_in("out").lower()
    assert all(kept in Path("out/README.md").read_text() for kept in ("a loss of 1.5", "and 1/2 of it"))


def test_a_home_folder_in_a_readme_that_a_person_wrote_is_left_out(adapter, cli):
    (adapter / "README.md").write_text("# Mine\n\nTrained on /home/secret/data.csv with care. See /usr/share/doc.\n")
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    assert "secret" not in everything_in("out") and "with care. See /usr/share/doc." in everything_in("out")


def test_a_whole_path_in_ignore_works_and_is_not_published(adapter, cli):
    (adapter / "probe.npz").write_bytes(b"x")
    cli("convert", adapter, "--set", f"ignore={adapter}/probe.npz,/srv/other", "--out", "out", *UNVERIFIED)
    assert read_json("out/hubtool.json")["recipe"]["ignore"] == ["probe.npz"]


@pytest.mark.parametrize("command", ["convert", "publish"])
def test_another_run_with_the_same_default_name_is_not_replaced(command, adapter, cli, hub, repo):
    upload_folder(repo, adapter.parent / "base")
    runs = {}
    for seed, name in enumerate(("one/output/checkpoint-1", "one/output/checkpoint-2", "two/output/checkpoint-2")):
        runs[name] = shutil.copytree(write_adapter(Path(f"made-{seed}"), seed=str(seed)), name)
        edit_json(Path(name, "adapter_config.json"), base_model_name_or_path=repo)
    first, later, other = ((command, name, *UNVERIFIED, "--json") for name in runs)
    cli(*first)
    result = cli(*later).json
    place, flag = (result["path"], "--out") if command == "convert" else (result["destination"], "--to")

    def held():
        return (hashes(place) if command == "convert" else remote_hashes(hub, place))["model.safetensors"]

    before = held()
    assert "--set name=OTHER" in cli(*other, code=2).json["error"]
    cli(*other, "--set", f"name={repo.partition('/')[2]}-other")
    assert held() == before
    cli(*other, flag, place)
    assert held() != before


def test_a_new_run_in_the_same_folder_is_told_by_its_log(adapter, cli):
    for seed, code in (("a", 0), ("b", 2)):
        shutil.copy(write_adapter(Path(seed), seed=seed) / "adapter_model.safetensors", adapter)
        write_json(adapter / "trainer_state.json", log_history=[{"step": 1, "loss": ord(seed)}])
        cli("convert", adapter, *UNVERIFIED, code=code)


FLAGS = (
    *("--set", "generation.eos_token_id=[2,7]", "--set", "card.summary=It's mine, 100%", "--set", "tags=a,b"),
    *("--set", 'results=[{"dataset": "x", "metric": "f1", "value": 0.5}]', "--set", "pipeline_tag=text-generation"),
    *("--base-quantization", "none", "--dtype", "float16"),
)


def test_last_times_flags_are_printed_and_repeating_them_changes_nothing(adapter, cli, hub, repo):
    upload_folder(f"{repo}-base", adapter.parent / "base")
    publish = ("publish", adapter, "--to", repo, *UNVERIFIED)
    cli(*publish, *FLAGS, "--base", f"{repo}-base")
    printed = shlex.split(cli(*publish, code=2).err.splitlines()[-1])
    assert "Unchanged" in cli(*publish, *printed).out and commits(hub, repo) == 1
    cli("convert", adapter, "--out", "plain", *UNVERIFIED)
    assert "generation.eos_token_id" in cli("publish", "plain", "--to", repo, code=2).err
    cli(*publish, *printed, "--set", "tags=")
    cli(*publish, "--force")
    assert "generation_config.json" not in remote_hashes(hub, repo)


def test_an_adapter_on_another_base_is_not_told_to_use_the_last_one(adapter, cli, repo):
    cli("publish", adapter, "--to", repo, *UNVERIFIED)
    assert "Published" in cli("publish", write_adapter(Path("other"), width=16), "--to", repo, *UNVERIFIED).out


def test_a_recipe_file_is_the_whole_truth(adapter, cli, repo):
    Path("model.toml").write_text(f'[source]\npath = "{adapter}"\n')
    for source in ("model.toml", "built"):
        cli("publish", adapter, "--to", repo, *FLAGS, *UNVERIFIED)
        cli("convert", "model.toml", "--out", "built", *UNVERIFIED)
        assert "Published" in cli("publish", source, "--to", repo, *UNVERIFIED).out


def test_an_adapter_is_merged_into_its_own_bases_repo_only_once(adapter, cli, hub, repo):
    upload_folder(repo, adapter.parent / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=repo)
    publish = ("publish", adapter, "--to", repo, "--force", *UNVERIFIED)
    pinned = cli(*publish, code=2).err.split()[-2:]
    cli(*publish, *pinned)
    once = remote_hashes(hub, repo)["model.safetensors"]
    assert cli(*publish, code=2).err.split()[-2:] == pinned
    assert "merged into it already" in cli("convert", adapter, *UNVERIFIED, code=2).err
    cli(*publish, *pinned)
    assert remote_hashes(hub, repo)["model.safetensors"] == once


@pytest.mark.parametrize("name", ["onnx/model.onnx", "openvino/openvino_model.bin", "mlx/model.safetensors", "m.gguf"])
def test_another_runtimes_weights_are_neither_included_nor_left_stale(name, adapter, cli, hub, repo):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(b"weights")
    assert "not verified" in cli("convert", adapter, "--set", f"include={name}", *UNVERIFIED, code=2).err
    cli("publish", adapter, "--to", repo, *UNVERIFIED)
    put(repo, name, b"weights")
    assert name in cli("verify", repo, *UNVERIFIED, code=1).err
    later = ("publish", write_adapter(Path("later"), seed="b"), "--base", adapter.parent / "base", "--to", repo)
    assert "stale" in cli(*later, *UNVERIFIED, code=2).err and commits(hub, repo) == 2
    HfApi().delete_file(name, repo)
    cli(*later, *UNVERIFIED)
    put(repo, name, b"weights")
    cli("publish", adapter, "--to", repo, "--force", *UNVERIFIED)
