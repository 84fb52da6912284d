"""Finding llama.cpp's converter, keeping it apart, and taking a file that it wrote for someone else."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import transformers as T

from tests.support.chat_models import write_chat_model
from tests.support.families import write_family
from tests.support.gguf_files import (
    CONVERTER,
    needs_converter,
    needs_llama_cpp,
    quantized,
    rewritten,
    settings_of,
    tensors_of,
)
from tests.support.plain import read_json, write_json
from tests.support.qlora import advised

pytestmark = [needs_llama_cpp, needs_converter, pytest.mark.usefixtures("without_ollama")]
UNVERIFIED = ("base", "--format", "gguf", "--out", "out", "--verify", "none")
SCRIPT = "convert_hf_to_gguf.py"


def repository(folder, tag="b9222", first_lines=""):
    shutil.copytree(CONVERTER, folder, ignore=shutil.ignore_patterns("models", "__pycache__"))
    future = "from __future__ import annotations\n"
    (folder / SCRIPT).write_text((folder / SCRIPT).read_text("utf-8").replace(future, future + first_lines), "utf-8")
    for command in (("init",), ("add", "."), ("commit", "-m", "copy"), ("tag", tag)):
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *command]
        subprocess.run(git, cwd=folder, check=True, capture_output=True)
    return folder


def converter_in_doctor(cli):
    return next(each for each in cli("doctor", "--json", code=None).json["findings"] if each["subject"] == SCRIPT)


def test_the_installed_builds_tag_is_fetched_once_and_recorded(cli, tmp_path, monkeypatch):
    write_family(tmp_path, "lfm2")
    monkeypatch.setenv("HUBTOOL_LLAMA_CPP", repository(tmp_path / "upstream").as_uri())
    assert not converter_in_doctor(cli)["works"]
    assert "git clone --depth 1 --branch b9222" in cli("convert", *UNVERIFIED, "--offline", code=2).err

    assert "Fetching llama.cpp's converter" in cli("convert", *UNVERIFIED).err
    shutil.rmtree("upstream")
    cli("convert", *UNVERIFIED, "--offline", "--force")
    version = read_json("out/hubtool.json")["tools"][SCRIPT]
    assert version[:19] in converter_in_doctor(cli)["found"]

    Path("recipes").mkdir()
    Path("recipes/mine.toml").write_text('format = "gguf"\n[source]\npath = "../base"\n')
    cli("lock", "mine")
    pins = tomllib.loads(Path("hubtool.lock").read_text())["recipes"]["mine"]
    assert f"sha256:{pins['tools']['files'][SCRIPT]}" == version
    assert "lock file" not in cli("convert", "mine", "--verify", "none").err
    monkeypatch.setenv("HUBTOOL_LLAMA_CPP", str(repository(tmp_path / "patched", first_lines="PATCHED = 1\n")))
    assert "not the one in the lock file" in cli("convert", "mine", "--verify", "none", "--force").err


def test_the_advice_for_offline_use_works(cli, tmp_path, monkeypatch):
    write_family(tmp_path, "lfm2")
    monkeypatch.setenv("HUBTOOL_LLAMA_CPP", repository(tmp_path / "upstream").as_uri())
    error = cli("convert", *UNVERIFIED, "--offline", code=2).err
    subprocess.run(error[error.index("git clone") :].partition(",")[0].split(), check=True, capture_output=True)
    monkeypatch.setenv("HUBTOOL_LLAMA_CPP", "llama.cpp")
    cli("convert", *UNVERIFIED, "--offline")


def test_a_checkout_of_another_build_is_refused(cli, tmp_path, monkeypatch):
    write_family(tmp_path, "lfm2")
    monkeypatch.setenv("HUBTOOL_LLAMA_CPP", str(repository(tmp_path / "newer", tag="b9999")))
    assert "Check out the tag b9222" in cli("convert", *UNVERIFIED, code=2).err


def test_it_gets_no_token_no_network_and_no_code(cli, tmp_path, monkeypatch, hub):
    write_family(tmp_path, "lfm2")
    Path("base/theirs.py").write_text("raise SystemExit('the code ran')")
    settings = read_json("base/tokenizer_config.json")
    write_json(Path("base/tokenizer_config.json"), **settings, auto_map={"AutoTokenizer": [None, "theirs.Tokenizer"]})
    spy = f"""
import huggingface_hub, json, pathlib, socket, sys, urllib.parse
try:
    socket.create_connection(("127.0.0.1", urllib.parse.urlparse({hub.env["HF_ENDPOINT"]!r}).port))
    network = True
except OSError:
    network = False
model = pathlib.Path(json.loads(pathlib.Path(sys.argv[1]).read_text())["folder"])
code = [path.name for path in model.iterdir() if path.suffix == ".py" or b"auto_map" in path.read_bytes()]
pathlib.Path({str(tmp_path / "seen.json")!r}).write_text(json.dumps([huggingface_hub.get_token(), network, code]))
"""
    monkeypatch.setenv("HUBTOOL_LLAMA_CPP", str(repository(tmp_path / "spy", first_lines=spy)))
    monkeypatch.setenv("HF_TOKEN", "hf_" + "w" * 34)
    cli("convert", *UNVERIFIED, "--trust-remote-code")
    assert read_json("seen.json") == [None, False, []]


def test_a_family_that_this_llama_cpp_lacks_is_refused_before_any_work(cli, tmp_path):
    write_chat_model(tmp_path, "helium", "smollm", head_dim=16)
    error = cli("convert", *UNVERIFIED, code=2).err
    assert "does not know HeliumForCausalLM" in error and "Writing" not in error


def test_disk_and_memory_are_checked_first(cli, tmp_path, monkeypatch):
    write_family(tmp_path, "lfm2")
    monkeypatch.setenv("HUBTOOL_MEMORY", "500MB")
    error = cli("convert", *UNVERIFIED, code=2).err
    assert "llama.cpp's converter needs" in error and "Writing" not in error
    monkeypatch.delenv("HUBTOOL_MEMORY")
    usage = shutil.disk_usage(".")._replace(free=1_500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    error = cli("convert", *UNVERIFIED, code=2).err
    assert "temporary files" in error and "Writing" not in error


def test_sentencepiece_as_transformers_5_saves_it(cli, tmp_path):
    write_chat_model(tmp_path, "granite", "llama2")
    cli("convert", "adapter", "--format", "gguf", "--out", "out")
    assert (
        len(settings_of("out/model-F32.gguf")["tokenizer.ggml.tokens"]) == read_json("base/config.json")["vocab_size"]
    )


@pytest.fixture
def theirs(tmp_path):
    """A Granite that the converter wrote by itself, from a folder whose name is private."""
    write_chat_model(tmp_path, "granite", "model-alone", template=None, bos_token_id=1)
    T.AutoModelForCausalLM.from_pretrained("base").generation_config.from_dict({"eos_token_id": 2}).save_pretrained(
        "base"
    )
    folder = shutil.copytree("base", tmp_path / "secret-client")
    command = [sys.executable, "-B", CONVERTER / SCRIPT, folder, "--outtype", "f16", "--outfile", "f16.gguf"]
    subprocess.run(command, check=True, capture_output=True)
    assert b"Secret Client" in Path("f16.gguf").read_bytes()
    return "f16.gguf"


def test_another_tools_file_is_verified_and_published(theirs, cli, hub, repo):
    file = quantized(theirs, "Q5_K_M")
    assert "--source" in cli("publish", file, "--to", repo, code=2).err
    assert "as it is" in cli("publish", file, "--source", "base", "--quantize", "q8_0", "--to", repo, code=2).err
    published = cli("publish", file, "--source", "base", "--to", repo, "--set", "license=mit", "--json").json
    assert published["verification"]["loaders"] == ["llama.cpp"]
    cli("pull", repo, "--out", "pulled")
    (arrived,) = Path("pulled").glob("*-Q5_K_M.gguf")
    assert b"Secret" not in arrived.read_bytes() and settings_of(arrived)["general.license"] == "mit"
    ours, original = tensors_of(arrived), tensors_of(file)
    assert ours.keys() == original.keys() and all((ours[name][1] == original[name][1]).all() for name in ours)
    assert "Passed" in cli("verify", repo, "--source", "base").out
    assert "hubtool verify" in cli("reproduce", repo, "--source", "base", code=2).err


def test_another_tools_file_of_another_model_or_of_unknown_making_is_not_published(theirs, cli):
    assert "Verification failed" in cli("publish", theirs, "--source", "adapter", "--to", "./out", code=1).err
    wrong = rewritten(theirs, "wrong.gguf", {"granite.attention.scale": 0.9})
    assert "llama.cpp logits" in cli("publish", wrong, "--source", "base", "--to", "./out", code=1).err
    twice = ("publish", quantized(quantized(theirs, "Q8_0"), "Q5_0"), "--source", "base", "--to", "./out")
    error = cli(*twice, code=1).err
    assert "Inconclusive" in error and not Path("out").exists()
    assert "unverified" in cli(*twice, *advised(error, "--verify load")[:2]).err
