import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import HfApi

from hubtool.pipeline import publish
from tests.support.hubs import commits, pull_requests, put, remote_hashes, upload_folder, uploads
from tests.support.loopback_hub import LoopbackHub
from tests.support.plain import UNVERIFIED, edit_json, flip_last_byte, hashes, in_new_process, write_adapter


@pytest.fixture
def send(cli, adapter, repo):
    return lambda *flags, code=0: cli("publish", adapter, "--to", repo, *UNVERIFIED, *flags, code=code)


NEWER = ("--set", "license=apache-2.0")


def test_one_commit_then_none_and_no_rebuild(transport, send, cli, hub, repo):
    first = send("--json").json
    assert (first["changed"], first["built"], first["commit"]) == (True, True, hub.repos[repo].at("main").id)
    hub.log.clear()
    again = send("--json").json
    assert (again["changed"], again["built"], again["commit"]) == (False, False, first["commit"])
    assert commits(hub, repo) == 1 and {entry["method"] for entry in hub.log} <= {"GET", "HEAD"}
    cli("pull", repo, "--out", "pulled")
    assert hashes("pulled") == remote_hashes(hub, repo)
    assert f'repo = "{repo}"' in Path("pulled/README.md").read_text(encoding="utf-8")
    assert list(Path(os.environ["HUBTOOL_CACHE"], "builds").glob(f"*/*{repo}")) == [] and not Path("dist").exists()


def test_summary_gives_the_url_and_the_loading_line(send, hub, repo):
    out = send().out
    assert f"{hub.url}/{repo}" in out and f"LlamaForCausalLM.from_pretrained('{repo}')" in out


def test_old_files_go_and_peoples_files_stay(transport, send, hub, repo):
    send("--max-shard-size", "10KB")
    put(repo, "notes/eval.md", b"mine")
    planned = send("--dry-run", "--force", "--json").json["changes"]
    assert {"action": "add", "path": "model.safetensors"}.items() <= next(
        c for c in planned if c["action"] == "add"
    ).items()
    assert {change["action"] for change in planned} == {"add", "change", "delete"} and all(c["size"] for c in planned)
    assert commits(hub, repo) == 2
    send("--force")
    assert sorted(remote_hashes(hub, repo)) == [
        "README.md",
        "config.json",
        "hubtool.json",
        "model.safetensors",
        "notes/eval.md",
        "vocab.json",
    ]
    assert commits(hub, repo) == 3


def test_dry_run_creates_nothing(send, hub, repo, cli, adapter):
    assert "model.safetensors" in send("--dry-run", "--tag", "v1").out
    cli("publish", adapter, "--to", "./a/b", "--dry-run", *UNVERIFIED)
    assert repo not in hub.repos and not Path("a").exists()


def test_new_card_does_not_upload_the_weights_again(transport, send, hub):
    send()
    send(*NEWER)
    assert len(uploads(hub)) == 1


def test_default_destination(cli, adapter, hub, repo):
    cli("publish", adapter, "--set", f"name={repo.partition('/')[2]}", *UNVERIFIED)
    cli("publish", adapter, "--set", f"repo={repo}-stated", *UNVERIFIED)
    assert commits(hub, repo) == commits(hub, f"{repo}-stated") == 1


def test_finished_release_goes_unchanged(transport, release, cli, hub, repo):
    expected = hashes(release)
    (release / "notes.txt").write_text("not in the manifest")
    cli("publish", release, "--to", repo)
    cli("publish", release, "--to", "./copy")
    assert remote_hashes(hub, repo) == hashes("copy") == expected
    assert not cli("publish", release, "--to", "./copy", "--json").json["changed"]
    assert "finished release" in cli("publish", release, "--to", repo, "--dtype", "float16", code=2).err
    flip_last_byte(release / "model.safetensors")
    assert "model.safetensors" in cli("publish", release, "--to", repo, code=1).err


def test_what_convert_built_is_reused(cli, adapter, repo):
    cli("convert", adapter, "--set", f"repo={repo}", *UNVERIFIED)
    assert not cli("convert", adapter, "--set", f"repo={repo}", *UNVERIFIED, "--json").json["built"]
    assert not cli("publish", adapter, "--to", repo, *UNVERIFIED, "--json").json["built"]


def test_changed_source_is_built_again(send, adapter, hub, repo):
    send()
    write_adapter(adapter.parent, seed="b")
    assert send("--json").json["built"] and commits(hub, repo) == 2


@pytest.mark.parametrize("token", ["none", "read", "wrong"])
@pytest.mark.parametrize("exists", [False, True])
def test_token_is_checked_before_any_work(token, exists, send, hub, repo, monkeypatch):
    if exists:
        HfApi().create_repo(repo)
    monkeypatch.setenv("HF_TOKEN", {"none": "", "read": hub.read_token, "wrong": "hf_" + "x" * 34}[token])
    error = send(code=3).err
    assert "hf auth login" in error and "Writing" not in error and "xxxx" not in error
    assert token != "none" or "--to ./folder" in error


def test_edited_file_stops_a_publish(transport, send, hub, repo):
    send()
    put(repo, "vocab.json", b"{}")
    for flags in ((), NEWER):
        error = send(*flags, code=2).err
        assert "vocab.json" in error and "--force or --create-pr" in error and "Writing" not in error
    assert send("--create-pr", "--json").json["pull_request"].endswith("/discussions/1")
    again = send("--create-pr", "--json").json
    assert not again["changed"] and "revision='refs/pr/1'" in again["load"]
    assert commits(hub, repo) == 2 and len(pull_requests(hub, repo)) == 1
    send("--force")
    assert remote_hashes(hub, repo) == remote_hashes(hub, repo, "refs/pr/1")


def test_someone_elses_repo(send, hub, repo):
    put(repo, "pytorch_model.bin", b"old weights")
    put(repo, "notes.md", b"mine")
    assert "not a hubtool release" in send(code=2).err
    send("--force")
    assert "notes.md" in remote_hashes(hub, repo) and "pytorch_model.bin" not in remote_hashes(hub, repo)


@pytest.mark.parametrize("force", [False, True])
def test_concurrent_writer(force, send, hub, repo, monkeypatch):
    send()
    build = publish.build

    def build_while_someone_writes(*args, **kwargs):
        put(repo, "theirs.md", b"meanwhile")
        return build(*args, **kwargs)

    monkeypatch.setattr(publish, "build", build_while_someone_writes)
    result = send(*NEWER, *["--force"] * force, code=0 if force else 3)
    assert commits(hub, repo) == 2 + force and "theirs.md" in remote_hashes(hub, repo)
    assert force or "Someone else wrote" in result.err


def test_private(transport, send, hub, repo):
    send("--private")
    assert hub.repos[repo].private
    hub.repos[repo].private = False
    assert "is public" in send("--private", *NEWER, code=2).err


def test_tag_never_moves_silently(send, hub, repo):
    first = send("--json").json["commit"]
    send("--tag", "v1")
    send("--tag", "v1")
    assert "already marks" in send("--tag", "v1", *NEWER, code=2).err
    assert commits(hub, repo) == 1 and hub.repos[repo].at("v1").id == first
    assert "Moving the tag" in send("--tag", "v1", "--force", *NEWER).err
    assert hub.repos[repo].at("v1") is hub.repos[repo].at("main")
    assert "git name" in send("--tag", "a b", code=2).err


def test_branch(transport, send, cli, hub, repo):
    send("--revision", "next/try", "--tag", "v1")
    assert (commits(hub, repo), commits(hub, repo, "next/try")) == (0, 1)
    cli("pull", f"{repo}@next/try", "--out", "pulled")
    assert "Name a branch" in send("--revision", "v1", code=2).err


def test_token_goes_only_to_its_hub(transport, adapter, cli, hub, repo, tmp_path, monkeypatch):
    upload_folder(repo, adapter.parent / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=repo)
    with LoopbackHub(tmp_path / "other", token="other-token") as other:
        # The default Hub answers 401 to a token that it does not know, so this passes only if it is not sent there.
        monkeypatch.setenv("HF_TOKEN", "other-token")
        cli("publish", adapter, "--to", repo, "--endpoint", other.url, *UNVERIFIED)
        cli("pull", repo, "--endpoint", other.url, "--out", "pulled")
        assert not any(b"other-token" in path.read_bytes() for path in Path("pulled").iterdir())

        (tmp_path / "login").write_text(hub.token)
        other.log.clear()
        flags = ("--to", repo, "--endpoint", other.url)
        in_new_process("publish", "pulled", *flags, code=3, HF_TOKEN="", HF_TOKEN_PATH=str(tmp_path / "login"))
        assert other.log == []


def test_folder_destination_keeps_what_people_put_there(cli, adapter):
    def to_folder(*flags, code=0):
        return cli("publish", adapter, "--to", "./out", *UNVERIFIED, *flags, code=code)

    Path("out/.git").mkdir(parents=True)
    Path("out/.git/HEAD").write_text("mine")
    to_folder("--dry-run")
    for name in ("ggml-model.bin", "old.safetensors"):
        Path("out", name).write_text("mine")
    assert "That would remove old.safetensors." in to_folder(code=2).err
    Path("out").chmod(0o700)
    mode = Path("out").stat().st_mode
    assert "old.safetensors" in to_folder("--force", "--max-shard-size", "10KB").err
    to_folder("--force")
    cli("pull", "out", "--out", "pulled")
    assert [name for name in hashes("out") if "model" in name] == ["ggml-model.bin", "model.safetensors"]
    assert Path("out").stat().st_mode == mode
    Path("out/vocab.json").write_text("edited")
    assert "vocab.json" in to_folder(*NEWER, code=2).err and Path("out/vocab.json").read_text() == "edited"
    to_folder("--force")
    assert Path("out/.git/HEAD").read_text() == "mine" and Path("out/vocab.json").read_text("utf-8") != "edited"
    assert "not to a folder" in to_folder("--tag", "v1", code=2).err
    shutil.rmtree("out")
    assert "./out" in cli("publish", adapter, "--to", "out", code=2).err


@pytest.mark.parametrize("flags", [(), ("--dry-run",)])
def test_card_that_the_hub_rejects_stops_before_any_write(flags, send, hub, repo):
    assert "no-such-licence" in send("--set", "license=no-such-licence", *flags, code=2).err
    assert repo not in hub.repos


def test_only_an_open_pull_request_for_the_same_branch_is_reused(send, hub, repo):
    put(repo, "notes.md", b"theirs")
    send("--create-pr")
    hub.repos[repo].pull_requests[1]["status"] = "closed"
    opened = [send("--create-pr", *flags, "--json").json["pull_request"] for flags in ((), ("--revision", "next"), ())]
    assert [url[-1] for url in opened] == ["2", "3", "2"]


def test_pull_request_for_a_new_branch_needs_write_access_first(send, hub, repo, monkeypatch):
    HfApi().create_repo(repo)
    monkeypatch.setenv("HF_TOKEN", hub.read_token)
    assert "Writing" not in send("--create-pr", "--revision", "next", code=3).err


def test_gated_base_is_named_as_such_and_works_once_granted(send, adapter, hub, repo):
    upload_folder(base := f"{repo}-base", adapter.parent / "base")
    hub.repos[base].gated = True
    assert "accept its terms" in send("--base", base, code=3).err
    hub.repos[base].gated = False
    send("--base", base)


def test_refused_trusted_publishing_gives_the_hubs_reason(release, repo):
    done = in_new_process("publish", release, "--to", repo, code=3, HF_OIDC_RESOURCE=repo, HF_OIDC_ID_TOKEN="identity")
    assert "No trusted publisher matches" in done.stderr


@pytest.mark.parametrize("token", ["hf_" + "a" * 34, "hf_jwt_" + "b-c." * 9, "hf_oauth_" + "d_e" * 9])
def test_token_typed_in_the_wrong_place_is_not_shown(token, cli):
    assert "'hf_***'" in cli("publish", token, code=2).err


def test_release_of_a_later_format_is_not_taken_for_a_strangers(release, adapter, cli):
    edit_json(release / "hubtool.json", format=2)
    assert "Upgrade hubtool" in cli("convert", adapter, "--out", release, *UNVERIFIED, code=2).err
