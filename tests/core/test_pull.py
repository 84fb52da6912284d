import sys
from pathlib import Path

import pytest
from huggingface_hub import HfApi

from tests.support.hubs import put, upload_folder
from tests.support.plain import edit_json, hashes, read_json


@pytest.fixture
def published(release, repo, cli):
    return cli("publish", release, "--to", repo, "--json").json["commit"]


def test_pulls_one_commit(transport, published, release, repo, cli):
    put(repo, "model.safetensors", b"later")
    assert cli("pull", f"{repo}@{published}", "--json").json["commit"] == published
    cli("pull", release, "--out", "from-folder")
    assert hashes(repo.partition("/")[2]) == hashes("from-folder") == hashes(release)


def test_edited_card_only_warns(published, repo, cli):
    put(repo, "README.md", b"# Edited")
    for _ in range(2):
        assert "was edited" in cli("pull", repo, "--out", "out").err
    assert Path("out/README.md").read_bytes() == b"# Edited"


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "pytorch_model.bin", "deleted"])
def test_any_other_mismatch_fails(name, published, repo, cli):
    if name == "deleted":
        HfApi().delete_file(name := "vocab.json", repo)
    else:
        put(repo, name, b"{}")
    assert name in cli("pull", repo, "--out", "out", code=1).err
    assert not Path("out").exists()


def test_repos_that_are_not_releases(repo, cli):
    assert "Check the name" in cli("pull", repo, code=3).err
    put(repo, "config.json", b"{}")
    assert "no manifest" in cli("pull", repo, code=2).err
    assert "branch, tag or commit" in cli("pull", f"{repo}@nothing", code=3).err


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "hubtool.json"])
@pytest.mark.parametrize("action", ["corrupt", "truncate"])
def test_bad_download_is_fetched_again(action, file, transport, published, release, repo, hub, cli):
    in_xet = (transport, file) == ("xet", "model.safetensors")
    hub.add_fault("GET", "/_xorbs/" if in_xet else f"/resolve/.*/{file}", action=action)
    cli("pull", repo, "--out", "out")
    assert hashes("out") == hashes(release) and hub.faults[0].count == 0


def test_download_that_stays_corrupt_fails_and_is_not_cached(transport, published, release, repo, hub, cli):
    hub.add_fault("GET", "/resolve/.*/model.safetensors|/_xorbs/", action="corrupt", count=3)
    assert "corrupt" in cli("pull", repo, "--out", "out", code=1).err
    assert not Path("out").exists()
    assert "dropped" not in cli("pull", repo, "--out", "out").err
    assert hashes("out") == hashes(release)


@pytest.mark.parametrize(
    "name", ["../secret", "/secret", "a/../../secret", "..\\secret", "C:secret", ".git/config", "hubtool.json"]
)
def test_manifest_cannot_name_a_file_elsewhere(name, release, repo, cli, hub):
    Path("secret").write_bytes(b"secret")
    files = read_json(release / "hubtool.json")["files"]
    edit_json(release / "hubtool.json", files=files | {name: {"size": 6, "sha256": hashes(".")["secret"]}})
    assert "not a valid manifest" in cli("publish", release, "--to", repo, code=2).err
    assert repo not in hub.repos
    upload_folder(repo, release)
    assert "not a valid manifest" in cli("pull", repo, code=2).err


@pytest.mark.skipif(sys.platform == "win32", reason="making a link takes a privilege there")
def test_link_out_of_a_release_is_not_published(release, repo, cli):
    (release / "vocab.json").rename("private")
    (release / "vocab.json").symlink_to(Path("private").absolute())
    assert "link" in cli("publish", release, "--to", repo, code=2).err


def test_manifest_cannot_point_a_rebuild_at_local_files(release, adapter, cli):
    manifest = read_json(release / "hubtool.json")
    manifest["sources"]["source"]["path"] = str(adapter)
    edit_json(release / "hubtool.json", sources=manifest["sources"], recipe={"source": {"path": str(adapter)}})
    assert "--source" in cli("reproduce", release, code=2).err


def test_manifest_of_a_later_format_or_past_the_limit(release, cli):
    edit_json(release / "hubtool.json", format=2)
    assert "Upgrade hubtool" in cli("pull", release, "--out", "out", code=2).err
    edit_json(release / "hubtool.json", format=1, padding=" " * 20_000_000)
    assert "limit" in cli("pull", release, "--out", "out", code=2).err
