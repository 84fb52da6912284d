"""One build for several formats, and a format that is added from outside."""

import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import HfApi, ModelCard

import hubtool
from hubtool.formats.gguf import weights
from hubtool.release.formats import FORMATS
from tests.support import npz_format
from tests.support.chat_models import write_chat_model
from tests.support.gguf_files import needs_llama_cpp
from tests.support.hubs import commits, put, remote_hashes, upload_folder, uploads
from tests.support.plain import ROOT, UNVERIFIED, at_a_terminal, hashes, read_json

THREE = ("--format", "safetensors,gguf,adapter")


@pytest.fixture
def source(repo, hub, tmp_path, without_ollama):
    """A LoRA whose base is on the Hub, as an unmerged release needs."""
    write_chat_model(tmp_path, "llama", "smollm", hidden_size=256, intermediate_size=256, num_hidden_layers=2)
    upload_folder(f"{repo}-base", "base")
    hub.log.clear()
    return ("adapter", "--base", f"{repo}-base")


def repos_of(repo):
    return [repo, f"{repo}-lora", f"{repo}-GGUF"]


def card_of(repo):
    return ModelCard.load(HfApi().hf_hub_download(repo, "README.md"))


def weights_in(files):
    return {name: sha256 for name, sha256 in files.items() if name.endswith((".safetensors", ".gguf"))}


@needs_llama_cpp
def test_three_releases_are_verified_once_and_link_to_each_other(source, cli, hub, repo):
    flags = ("--quantize", "q8_0", "--dtype", "float16")
    done = cli("publish", *source, *THREE, *flags, "--to", repo, "--tag", "v1", "--json").json
    merged, lora, gguf = repos = repos_of(repo)
    assert [each["destination"] for each in (done, *done["others"])] == repos
    assert [commits(hub, each, "v1") for each in repos] == [1, 1, 1]
    steps = [step["name"] for step in done["steps"]]
    assert steps.count("Checking names and shapes in transformers") == 1
    assert steps.count("Running the reference model") <= 1
    for each in repos:
        assert all(f"(https://huggingface.co/{other})" in card_of(each).text for other in repos if other != each)
    assert (card_of(gguf).data.base_model, card_of(gguf).data.base_model_relation) == (merged, "quantized")
    assert card_of(merged).data.base_model == card_of(lora).data.base_model == f"{repo}-base"

    for each, own in ((merged, flags[2:]), (lora, ("--format", "adapter")), (gguf, ("--format", "gguf", *flags[:2]))):
        alone = cli("convert", *source, *own, "--set", f"repo={each}", "--out", "alone", "--force", "--json").json
        assert weights_in(alone["files"]) == weights_in(remote_hashes(hub, each))
        stored = read_json(HfApi().hf_hub_download(each, "hubtool.json"))
        assert stored["verification"] == read_json("alone/hubtool.json")["verification"]
        cli("reproduce", each, "--source", "adapter")
    assert cli("publish", *source, *THREE, *flags, "--to", repo).out.count("Unchanged:") == 3


@needs_llama_cpp
def test_a_type_added_later_keeps_the_links_and_the_earlier_files(source, cli, hub, repo, monkeypatch):
    cli("publish", *source, "--format", "safetensors,gguf", "--quantize", "q4_k_m", "--to", repo)
    quantized, quantize = [], weights.quantize
    monkeypatch.setattr(weights, "quantize", lambda *given: quantized.append(given[2]) or quantize(*given))
    for added in ("q6_k", "q8_0"):
        shown = cli("publish", *source, "--format", "gguf", "--quantize", added, "--to", f"{repo}-GGUF").out
        assert "Q4_K_M.gguf is unchanged" in shown
    assert quantized == ["Q6_K"]
    at_once = ("--quantize", "q4_k_m,q6_k,q8_0", "--set", f"repo={repo}", "--out", "out")
    cli("convert", *source, "--format", "safetensors,gguf", *at_once)
    assert hashes("out-GGUF") == remote_hashes(hub, f"{repo}-GGUF")


def test_a_damaged_or_unverified_file_is_not_kept(source, cli):
    gguf = ("convert", *source, "--format", "gguf", "--out", "out")
    cli(*gguf, "--quantize", "q8_0", *UNVERIFIED)
    assert "unchanged" not in cli(*gguf, "--quantize", "f16", "--verify", "load").out
    next(Path("out").glob("*Q8_0.gguf")).write_bytes(b"damaged")
    assert "was edited" in cli(*gguf, "--quantize", "f32", "--verify", "load", code=2).err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--format", "safetensors,ctranslate2"), "supports only Whisper"),
        (("--format", "safetensors,guff"), "Did you mean 'gguf'"),
        (("--format", "safetensors,adapter", "--quantize", "q8_0"), "Add gguf or whisper.cpp to"),
        (("--format", "safetensors,gguf", "--quantize", "int8"), "does not quantize to 'int8'"),
        (("--format", "safetensors,adapter", "--base", "base"), "only on this disk"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_before_any_work(flags, expected, source, cli, hub, repo):
    given = source[:1] if "--base" in flags else source
    error = cli("publish", *given, *flags, "--to", repo, code=2).err
    assert expected in error and "Writing" not in error and repo not in hub.repos


@needs_llama_cpp
def test_nothing_is_committed_if_the_last_format_fails(source, cli, hub, repo):
    cli("publish", *source, *THREE, "--quantize", "tq2_0", "--to", repo, code=1)
    assert not set(repos_of(repo)) & set(hub.repos) and not uploads(hub)
    cli("convert", *source, *THREE, "--quantize", "tq2_0", "--out", "dist/out", code=1)
    assert not Path("dist").exists()


def test_nothing_is_committed_if_the_last_commit_would_be_refused(source, cli, hub, repo):
    command = ("publish", *source, *THREE, "--to", repo, *UNVERIFIED)
    cli(*command)
    put(f"{repo}-GGUF", "onnx/model.onnx", b"made from the old weights")
    assert "stale" in cli(*command, "--dtype", "float16", code=2).err and commits(hub, repo) == 1


def test_a_tag_that_one_repo_has_elsewhere_stops_all(source, cli, hub, repo):
    lora = ("publish", *source, "--format", "adapter", "--to", f"{repo}-lora", *UNVERIFIED)
    cli(*lora, "--set", f"related.safetensors={repo}", "--tag", "v1")
    put(f"{repo}-lora", "notes.md", b"A later commit")
    both = ("publish", *source, "--format", "safetensors,adapter", "--to", repo, "--tag", "v1", *UNVERIFIED)
    assert "already marks" in cli(*both, code=2).err and repo not in hub.repos


def test_every_question_comes_before_the_first_commit_of_reused_builds(source, cli, hub, repo):
    command = ("publish", *source, "--format", "safetensors,adapter", "--to", repo)
    cli(*command, "--dry-run", *UNVERIFIED)
    code, shown = at_a_terminal(b"y\nn\n", *command)
    assert code == 2 and "which is up to date" in shown and repo not in hub.repos


def test_no_release_replaces_the_source_of_the_others(source, cli, hub, repo):
    cli("publish", *source, "--to", repo, *UNVERIFIED)
    error = cli("publish", repo, "--format", "safetensors,gguf", "--to", repo, *UNVERIFIED, code=2).err
    assert "is the source" in error and commits(hub, repo) == 1
    cli("publish", repo, "--format", "gguf", "--to", f"{repo}-GGUF", *UNVERIFIED)


@needs_llama_cpp
def test_a_type_that_ignores_dtype_leaves_one_that_does_not_as_it_is(source, cli):
    command = ("publish", *source, "--format", "safetensors,gguf", "--dtype", "bfloat16", "--to", "./out", *UNVERIFIED)
    cli(*command, "--quantize", "q4_k_m")
    before = weights_in(hashes("out-GGUF"))
    cli(*command, "--quantize", "q8_0")
    assert before.items() < weights_in(hashes("out-GGUF")).items()


def test_a_failed_commit_says_what_went_up_and_a_rerun_finishes(source, cli, hub, repo):
    command = ("publish", *source, *THREE, "--to", repo, *UNVERIFIED)
    merged, lora, gguf = repos_of(repo)
    hub.add_fault("POST", f"{lora}/commit/", status=403)
    assert f"Published: {merged}. Not published: {lora}, {gguf}." in cli(*command, code=3).err
    hub.faults.clear()
    again = cli(*command, "--json").json
    assert [(each["changed"], each["built"]) for each in (again, *again["others"])] == [
        (False, False),
        (True, False),
        (True, False),
    ]
    assert [commits(hub, each) for each in (merged, lora, gguf)] == [1, 1, 1]


def test_several_formats_stream_within_one_limit(source, cli, hub, repo):
    flags = ("--format", "safetensors,gguf", "--max-shard-size", "1MB", "--verify", "load")
    done = cli("publish", *source, *flags, "--max-disk", "7MB", "--to", repo, "--json").json
    assert done["needs"]["streams"] and done["needs"]["disk"] <= 7_000_000 < done["needs"]["upload"]
    cli("convert", *source, *flags, "--set", f"repo={repo}", "--out", "out")
    assert (hashes("out"), hashes("out-GGUF")) == (remote_hashes(hub, repo), remote_hashes(hub, f"{repo}-GGUF"))


@pytest.mark.parametrize(
    ("to", "folders"),
    [("./poet", ["poet", "poet-lora"]), ("./poet/", ["poet", "poet-lora"]), ("./x-lora", ["x-lora", "x-lora-lora"])],
)
def test_folders_get_suffixes_and_never_collide(to, folders, source):
    options = hubtool.Options(base=source[-1], format=["adapter", "SafeTensors"], verify="none")
    done = hubtool.publish("adapter", to, options=options)
    assert [Path(each.destination).name for each in (done, *done.others)] == folders


def test_a_recipe_takes_the_list_and_a_flag_picks_from_it(source, cli, hub, repo):
    cli("init", *source, "--format", "adapter,safetensors", "--set", f"repo={repo}", "--set", "name=poet")
    assert tomllib.loads(Path("recipes/poet.toml").read_text())["format"] == "adapter,safetensors"
    assert cli("publish", "poet", "--format", "adapter", *UNVERIFIED, "--json").json["destination"] == f"{repo}-lora"
    assert repo not in hub.repos
    cli("publish", "poet", *UNVERIFIED)
    assert commits(hub, repo) == 1 and f"{repo})" in card_of(f"{repo}-lora").text


def test_a_new_format_is_one_class_and_one_row(source, cli, hub, repo, monkeypatch):
    monkeypatch.setitem(FORMATS, "npz", npz_format.ROW)
    shown = cli("publish", *source, "--format", "safetensors,npz", "--to", repo).out
    assert "float32 weights in numpy" in shown and "model.npz" in remote_hashes(hub, f"{repo}-npz")
    assert card_of(f"{repo}-npz").data.base_model == repo and "as NumPy for numpy" in card_of(f"{repo}-npz").text
    cli("verify", f"{repo}-npz", "--source", "adapter")
    assert "npz format" in cli("doctor").out

    savez = np.savez
    monkeypatch.setattr(np, "savez", lambda path, **arrays: savez(path, **{n: a * 1.001 for n, a in arrays.items()}))
    assert "numpy logits" in cli("convert", *source, "--format", "npz", "--out", "out", code=1).err


def test_a_new_format_shows_in_the_help():
    script = (
        "from hubtool.release.formats import FORMATS; from tests.support.npz_format import ROW; FORMATS['npz'] = ROW\n"
        "from hubtool.cli.main import main; main()"
    )
    shown = subprocess.run(
        [sys.executable, "-c", script, "publish", "--help"], cwd=ROOT, capture_output=True, text=True
    )
    assert "npz" in shown.stdout
