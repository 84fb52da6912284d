"""`status`, several recipes in one `publish`, and rolling back. No framework runs, so each release is unverified."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import HfApi

from tests.support.hubs import commits, put, remote_hashes, upload_folder
from tests.support.plain import UNVERIFIED, flip_last_byte, hashes, write_adapter, write_json


@pytest.fixture
def name(repo):
    return repo.partition("/")[2]


@pytest.fixture
def published(adapter, name, cli):
    cli("init", adapter, "--set", f"name={name}")
    cli("publish", name, *UNVERIFIED, "--tag", "v1")
    return Path("recipes", f"{name}.toml")


def reasons(cli):
    (release,) = cli("status", "--json", code=1).json["releases"]
    assert release["state"] == "changed", release
    return [reason for reason in release["reasons"] if reason != "it is unverified"]


def weights_downloaded(hub):
    return [entry["path"] for entry in hub.log if entry["path"].endswith(".safetensors")]


def test_status_names_what_has_changed(published, adapter, cli, repo):
    assert reasons(cli) == []
    flip_last_byte(adapter / "adapter_model.safetensors")
    assert reasons(cli) == ["the source's adapter_model.safetensors"]
    flip_last_byte(adapter / "adapter_model.safetensors")
    write_json(adapter / "generation_config.json", temperature=0.5)
    flip_last_byte(adapter.parent / "base/model.safetensors")
    published.write_text('license = "mit"\n' + published.read_text())
    put(repo, "config.json", b"{}")
    assert reasons(cli) == [
        "the source's generation_config.json",
        "the base's model.safetensors",
        "the recipe's license",
        "config.json on the Hub",
    ]


def test_a_locked_source_that_changed_is_not_called_pinned(published, adapter, name, cli):
    def listed():
        return next(line.split()[2] for line in cli("list").out.splitlines() if line.startswith(name))

    cli("lock")
    assert listed() == "yes"
    flip_last_byte(adapter / "adapter_model.safetensors")
    assert listed() == "changed" and reasons(cli) == ["the source's adapter_model.safetensors"]
    cli("lock")
    assert listed() == "yes"
    shutil.rmtree(adapter)  # as on a machine that has only the project, where the lock stands for the source
    assert listed() == "yes" and reasons(cli) == ["the source's adapter_model.safetensors"]


@pytest.mark.parametrize("is_source_on_the_hub", [False, True])
def test_a_base_that_moved_is_found_without_its_weights(
    is_source_on_the_hub, adapter, cli, hub, repo, name, monkeypatch
):
    upload_folder(f"{repo}-base", adapter.parent / "base")
    adapter = write_adapter(Path("on-hub"), base_model_name_or_path=f"{repo}-base")
    upload_folder(f"{repo}-adapter", adapter)
    cli("init", f"{repo}-adapter" if is_source_on_the_hub else adapter, "--set", f"name={name}")
    cli("publish", name, *UNVERIFIED)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("cold").absolute()))
    hub.log.clear()
    assert reasons(cli) == []
    put(f"{repo}-base", "README.md", b"Better now.")
    head = HfApi().model_info(f"{repo}-base").sha
    assert reasons(cli) == [f"the base {repo}-base is now at commit {head[:8]}"]
    assert not [path for path in weights_downloaded(hub) if "/resolve/" in path]


def test_one_broken_recipe_hides_no_other(published, adapter, name, cli):
    Path("recipes/broken.toml").write_text("family = ")
    cli("init", adapter, "--set", f"name={name}-new")
    states = {each["recipe"]: each["state"] for each in cli("status", "--json", code=1).json["releases"]}
    assert states == {"broken": "unknown", name: "changed", f"{name}-new": "unpublished"}
    assert f"Did you mean '{name}'" in cli("status", name[:-1], code=2).err


def test_there_must_be_recipes(cli):
    assert all("hubtool init" in cli(*command, code=2).err for command in (["status"], ["publish", "--all"]))


def test_several_recipes_go_on_after_a_failure(published, adapter, name, cli, hub, repo):
    Path("recipes/a-broken.toml").write_text('family = "adapter"\n[source]\npath = "absent"')
    cli("init", adapter, "--set", f"name={name}-new")
    result = cli("publish", "--all", *UNVERIFIED, code=2)
    table = [line.split()[:2] for line in result.out.splitlines()[-3:]]
    assert table == [["a-broken", "failed"], [name, "up"], [f"{name}-new", "published"]]
    assert "absent does not exist" in result.err and commits(hub, repo) == commits(hub, f"{repo}-new") == 1
    again = cli("publish", name, f"{name}-new", *UNVERIFIED, "--json").json["recipes"]
    assert [each["outcome"] for each in again] == ["up to date"] * 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--all", "--to", "me/x"], "--to describes one recipe"),
        (["resnet50", "me/x"], "goes after --to"),
        (["resnet50", "--all"], "not both"),
        ([], "--all"),
    ],
)
def test_what_fits_only_one_recipe_is_refused(arguments, words, cli, hub):
    assert words in cli("publish", *arguments, code=2).err and not hub.log


def test_rolling_back_restores_every_byte_and_keeps_the_cards_edits(published, adapter, name, cli, hub, repo):
    first = remote_hashes(hub, repo)
    flip_last_byte(adapter / "adapter_model.safetensors")
    cli("publish", name, *UNVERIFIED, "--set", "license=mit", "--tag", "v2")
    assert remote_hashes(hub, repo) != first
    assert not cli("publish", f"{repo}@v1", "--to", repo, "--json").json["built"]
    assert remote_hashes(hub, repo) == first and commits(hub, repo) == 3
    assert [version["tags"] for version in cli("status", repo, "--json").json["versions"]] == [[], ["v2"], ["v1"], []]

    put(repo, "README.md", Path(HfApi().hf_hub_download(repo, "README.md")).read_bytes() + b"\nMy own words.\n")
    cli("publish", f"{repo}@v2")
    card = Path(HfApi().hf_hub_download(repo, "README.md")).read_text("utf-8")
    assert "My own words." in card and "license: mit" in card
    assert remote_hashes(hub, repo)["model.safetensors"] == remote_hashes(hub, repo, "v2")["model.safetensors"]


def test_a_copy_of_a_private_release_is_private(adapter, cli, hub, repo):
    cli("publish", adapter, *UNVERIFIED, "--to", repo, "--private")
    cli("publish", repo, "--to", f"{repo}copy")
    cli("publish", repo, "--to", "./folder")
    assert hub.repos[f"{repo}copy"].private
    assert remote_hashes(hub, repo) == remote_hashes(hub, f"{repo}copy") == hashes("folder")


def test_a_release_whose_weights_were_replaced_is_not_copied(published, cli, hub, repo):
    put(repo, "model.safetensors", b"trained further")
    assert "does not match the manifest" in cli("publish", repo, "--to", f"{repo}copy", code=1).err
    assert f"{repo}copy" not in hub.repos
    cli("publish", f"{repo}@v1", "--to", repo, "--force")
    assert remote_hashes(hub, repo) == remote_hashes(hub, repo, "v1")


def test_verify_without_the_source_checks_the_hashes(release, cli):
    result = cli("verify", release)
    assert "intact, but were not run" in result.out and "--source PATH" in result.out and "Passed" not in result.out
    flip_last_byte(release / "model.safetensors")
    cli("verify", release, code=1)


def test_the_licence_of_the_base_that_the_readme_names(adapter, cli, hub, repo):
    card = "---\nlicense: other\nlicense_name: research\nlicense_link: TERMS.txt\n---\n"
    put(repo, "README.md", card.encode())
    (adapter.parent / "base/README.md").unlink()
    (adapter / "README.md").write_text(f"---\nbase_model: {repo}\n---\n# Mine")
    cli("convert", adapter, *UNVERIFIED, "--out", "out")
    written = Path("out/README.md").read_text("utf-8")
    assert "license_name: research" in written and f"https://huggingface.co/{repo}/blob/main/TERMS.txt" in written
    put(repo, "README.md", b"---\nlicense: mit\n---\n")
    assert cli("reproduce", "out", "--source", adapter, "--base", adapter.parent / "base", "--json").json["identical"]
    cli("convert", adapter, *UNVERIFIED, "--out", "out")
    assert "license: mit" in Path("out/README.md").read_text("utf-8")
