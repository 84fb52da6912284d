"""What may be published, who is asked first, and what a publish may delete."""

import random
import re
import subprocess
from pathlib import Path

import pytest

from hubtool.common.privacy import without_local_paths
from hubtool.hub.upload import Uploader
from hubtool.pipeline.job import recipe_for
from hubtool.pipeline.options import Options
from tests.support.hubs import commits, remote_hashes, through, upload_folder, uploads
from tests.support.plain import DATA, UNVERIFIED, at_a_terminal, edit_json, hashes, write_adapter

TOKEN = "hf_" + "Ab3" * 12
WORDS = (
    "vocab",
    "dict",
    "tokenizer",
    "merges",
    "LICENSE",
    "processor_config",
    "chat_template",
    "config",
    "modeling",
    "notes",
    "my",
    "1",
)
ENDINGS = (".txt", ".json", ".model", ".py", ".jinja", ".tiktoken", ".spm", ".codes", ".md", "")


@pytest.mark.parametrize("seed", range(4))
def test_files_of_random_names_are_never_published(seed, adapter, cli):
    generator, base = random.Random(seed), adapter.parent / "base"
    edit_json(base / "config.json", auto_map={"AutoTokenizer": "own.Tokenizer"})
    for source in (adapter, base) * 15:
        name = generator.choice("_-.").join(generator.sample(WORDS, generator.randint(2, 3))) + generator.choice(
            ENDINGS
        )
        path = source / generator.choice(["", "", "additional_chat_templates/x/", "data/"]) / name
        if name in ("tokenizer_config.json",):
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"PRIVATE": 1}')
        result = cli("convert", source, "--out", "out", "--force", *UNVERIFIED, code=None)
        if result.code:
            assert result.code == 2 and name in result.err
            path.unlink()
        else:
            assert not [file for file in Path("out").rglob("*") if file.is_file() and b"PRIVATE" in file.read_bytes()]


@pytest.mark.parametrize("token", [TOKEN, "ghp_" + "a1" * 18, "sk-proj-" + "a1" * 20, "AKIA" + "A1" * 8])
@pytest.mark.parametrize("place", ["README.md", "chat_template.jinja", "notes.txt"])
def test_an_access_token_stops_the_build(token, place, adapter, cli, hub, repo):
    (Path(place) if place == "notes.txt" else adapter / place).write_text(f"key: {token}\n")
    flags = ["--set", "include=notes.txt"] if place == "notes.txt" else []
    result = cli("publish", adapter, "--to", repo, *flags, *UNVERIFIED, "--json", code=2)
    assert place in result.err and token not in result.err + result.out and repo not in hub.repos


def test_an_access_token_that_was_typed_into_a_finished_card(release, cli, hub, repo):
    with (release / "README.md").open("a") as card:
        card.write(f"\nlogin({TOKEN!r})\n")
    assert "README.md holds what looks like" in cli("publish", release, "--to", repo, code=2).err


@pytest.mark.parametrize(
    "text",
    ["and/or", "1/2/3", "https://example.org/a/b", "![x](./plots/a.png)", "</b>", "tokens/s/GPU", "path: org/name"],
)
def test_ordinary_text_is_no_path(text):
    assert without_local_paths(text) == text


def test_links_are_followed_only_into_the_hubs_cache(adapter, cli, tmp_path, repo):
    from huggingface_hub import snapshot_download

    base = adapter.parent / "base"
    (base / "vocab.json").rename(tmp_path / "elsewhere.json")
    (base / "vocab.json").symlink_to(tmp_path / "elsewhere.json")
    assert "cp -rL" in cli("convert", base, *UNVERIFIED, code=2).err
    subprocess.run(["cp", "-rL", base, "copy"], check=True)
    upload_folder(repo, "copy")
    assert "vocab.json" in cli("convert", snapshot_download(repo), "--out", "out", *UNVERIFIED, "--json").json["files"]
    Path("notes").mkdir()
    Path("notes/key.txt").symlink_to("/etc/passwd")
    assert "is a link" in cli("convert", "copy", "--set", "include=notes", *UNVERIFIED, code=2).err


def test_a_lock_that_pins_files_which_are_no_longer_taken(adapter, cli):
    (adapter / "build_vocab.py").write_text("PRIVATE")
    pins = hashes(adapter)
    table = "".join(f'"{name}" = "{sha256}"\n' for name, sha256 in pins.items())
    Path("old.toml").write_text(f'[source]\npath = "{adapter}"\n[source.files]\n{table}')
    assert "build_vocab.py" not in cli("convert", "old.toml", *UNVERIFIED, "--json").json["files"]


@pytest.mark.slow
def test_a_terminal_is_asked_before_a_new_public_repo(adapter, hub, repo):
    publish = ("publish", adapter, "--base-quantization", "none", "--to")
    code, shown = at_a_terminal(b"\n", *publish, repo)
    assert code == 2 and "public" in shown and re.search(r"kB +model.safetensors", shown) and repo not in hub.repos
    assert at_a_terminal(b"y\n", *publish, repo)[0] == 0 and commits(hub, repo) == 1
    for flags in ((repo, "--dtype", "float16"), (f"{repo}-a", "--yes"), (f"{repo}-b", "--private")):
        assert at_a_terminal(b"n\n", *publish, *flags)[0] == 0


def test_a_dry_run_says_why_each_file_is_there(adapter, cli, repo):
    Path("notes.txt").write_text("Notes")
    shown = cli("publish", adapter, "--to", repo, "--dry-run", "--set", "include=notes.txt", *UNVERIFIED).out
    assert re.search(r"notes.txt .* you included it", shown) and re.search(
        r"vocab.json .* the tokenizer reads it", shown
    )


def test_another_format_is_not_replaced_without_force(adapter, cli, hub, repo):
    gguf = DATA / "made-by-0.2.0/gguf"
    cli("publish", adapter, "--to", repo, *UNVERIFIED)
    assert "--force" in cli("publish", gguf, "--to", repo, code=2).err and commits(hub, repo) == 1
    assert re.search("Deleted .*model.safetensors", cli("publish", gguf, "--to", repo, "--force").err)
    assert "holds a gguf release" in cli("publish", adapter, "--to", repo, *UNVERIFIED, code=2).err


@pytest.mark.parametrize(
    ("stated", "format", "wanted"),
    [
        ('repo = "me/a"', "gguf", "me/a-GGUF"),
        ('repo = "me/a"\nformat = "gguf"', "gguf", "me/a"),
        ('repo = "me/a-GGUF"\nformat = "gguf"', "safetensors", "me/a"),
    ],
)
def test_a_recipes_repo_takes_the_suffix_of_another_format(stated, format, wanted):
    Path("a.toml").write_text(stated)
    assert recipe_for("a.toml", Options(format=format)).repo == wanted


@pytest.mark.slow
def test_an_old_uncommitted_upload_is_sent_again(adapter, cli, hub, repo, monkeypatch):
    write_adapter(adapter.parent, seed=repo)
    with through("xet", hub):
        hub.add_fault("POST", "/commit/", status=400)
        cli("publish", adapter, "--to", repo, *UNVERIFIED, code=3)
        hub.xet.forget_uncommitted()
        hub.log.clear()
        monkeypatch.setattr("hubtool.hub.upload._TRUSTED_SECONDS", -1)
        assert "sent again" not in cli("publish", adapter, "--to", repo, *UNVERIFIED).err  # it never trusted them
        assert uploads(hub) and commits(hub, repo) == 1


def test_an_upload_that_is_gone_at_the_commit_is_sent_again(transport, adapter, cli, hub, repo, monkeypatch):
    write_adapter(adapter.parent, seed=repo)
    send, sent = Uploader.send, []

    def send_and_expire_once(*arguments):
        sent.append(send(*arguments))
        if len(sent) == 1:
            hub.xet.forget_uncommitted()
        return sent[-1]

    monkeypatch.setattr(Uploader, "send", send_and_expire_once)
    cli("publish", adapter, "--to", repo, *UNVERIFIED)
    cli("pull", repo, "--out", "out")
    assert len(sent) == 2 and hashes("out") == remote_hashes(hub, repo)


@pytest.mark.parametrize(
    "name",
    ["h-research", "intel-research", "apple-ascl", "apple-amlr", "openmdw-1.0", "openmdw-1.1", "grok2-community"],
)
def test_newer_licence_ids(name, adapter, cli):
    assert not cli("convert", adapter, "--set", f"license={name}", *UNVERIFIED, "--json").json["warnings"]
