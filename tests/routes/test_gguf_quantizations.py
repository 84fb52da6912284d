"""Several sizes in one GGUF release, split files, and streaming."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from hubtool.formats.gguf import weights
from hubtool.formats.gguf.file import read_gguf
from hubtool.formats.gguf.quant_types import BITS_BY_TYPE, estimated_bytes
from tests.support.chat_models import write_chat_model
from tests.support.gguf_files import needs_llama_cpp
from tests.support.hubs import commits, remote_hashes
from tests.support.plain import UNVERIFIED, edit_json, hashes

pytestmark = needs_llama_cpp
GGUF = ("adapter", "--format", "gguf")


@pytest.fixture(autouse=True)
def _model(tmp_path, _own_folder):
    write_chat_model(tmp_path, "llama", "smollm", hidden_size=256, intermediate_size=256, num_hidden_layers=4)


def kinds_in(names):
    return sorted(name.removesuffix(".gguf").rpartition("-")[2] for name in names if name.endswith(".gguf"))


def test_sizes_are_one_commit_and_add_up(cli, hub, repo):
    shown = cli("publish", *GGUF, "--quantize", "q8_0,Q4_K_M", "--quantize", "f16", "--to", repo).out
    first = remote_hashes(hub, repo)
    assert (
        commits(hub, repo) == 1 and kinds_in(first) == ["F16", "Q4_K_M", "Q8_0"] and shown.count("KL divergence") == 3
    )
    assert [line.split(None, 1)[1] for line in shown.splitlines()[-2:]] == [
        f"ollama run hf.co/{repo}:Q4_K_M",
        f"llama-cli -hf {repo}:Q4_K_M",
    ]
    cli("publish", *GGUF, "--quantize", "q6_k", "--to", repo)
    second = remote_hashes(hub, repo)
    assert kinds_in(second) == ["F16", "Q4_K_M", "Q6_K", "Q8_0"]
    assert all(second[name] == first[name] for name in first if name.endswith(".gguf"))
    cli("pull", repo, "--out", "pulled")
    assert len(re.findall(r"(?m)^\| \w+ \| .*\.gguf \| [\d.]+ MB", Path("pulled/README.md").read_text("utf-8"))) == 4
    cli("verify", "pulled", "--source", "adapter")
    cli("reproduce", repo, "--source", "adapter")


def test_a_changed_source_names_what_would_go_stale(cli):
    arguments = ("publish", *GGUF, "--to", "./out", *UNVERIFIED)
    cli(*arguments, "--quantize", "q8_0")
    edit_json("adapter/adapter_config.json", lora_alpha=3)
    error = cli(*arguments, "--quantize", "q4_0", code=2).err
    assert "Q8_0" in error and "stale" in error and kinds_in(hashes("out")) == ["Q8_0"]
    cli(*arguments, "--quantize", "q4_0", *re.search(r"--quantize \w+", error)[0].split())
    cli("convert", *GGUF, "--quantize", "q4_0", "--out", "finished", *UNVERIFIED)
    assert "Q8_0" in cli("publish", "finished", "--to", "./out", code=2).err
    edit_json("adapter/adapter_config.json", lora_alpha=4)
    assert "Deleted" in cli(*arguments, "--quantize", "q4_0", "--force").err and kinds_in(hashes("out")) == ["Q4_0"]


def test_every_type_is_made_within_its_estimate(cli):
    result = cli(
        "convert", *GGUF, "--quantize", ",".join(BITS_BY_TYPE), "--out", "out", "--verify", "none", "--json"
    ).json
    assert kinds_in(result["files"]) == sorted(BITS_BY_TYPE)
    for kind in BITS_BY_TYPE:
        tensors = read_gguf(Path(f"out/model-{kind}.gguf")).tensors
        assert sum(t.content.nbytes for t in tensors.values()) <= sum(
            estimated_bytes(n, t.shape, kind) for n, t in tensors.items()
        ), kind


@pytest.mark.parametrize("kind", ["q4_k_m", "q2_k"])
def test_a_damaged_output_of_llama_quantize_is_caught(kind, cli, monkeypatch):
    honest = weights.quantize

    def damaging(source, target, *others):
        build = honest(source, target, *others)
        if target.name != "again.gguf":
            target.write_bytes(target.read_bytes()[:-20_000] + bytes(20_000))
        return build

    monkeypatch.setattr(weights, "quantize", damaging)
    assert "blk.3" in cli("convert", *GGUF, "--quantize", kind, code=1).err


def test_a_type_too_coarse_for_the_model_stops_the_build_and_a_finer_one_passes(cli):
    assert "type with more bits" in cli("convert", *GGUF, "--quantize", "tq2_0", "--out", "out", code=1).err
    assert not Path("out").exists()
    cli("convert", *GGUF, "--quantize", "q4_0", "--out", "out")


def test_the_default_size_of_safetensors_applies_to_gguf_if_it_is_given(cli):
    cli("convert", *GGUF, "--max-shard-size", "4GB", "--out", "out", "--verify", "none")
    assert json.loads(Path("out/hubtool.json").read_text())["recipe"]["max_shard_size"] == 4_000_000_000


def test_a_split_model_loads_and_is_not_offered_to_ollama(cli):
    cli("convert", *GGUF, "--quantize", "q8_0,q4_k_m", "--max-shard-size", "600KB", "--out", "out")
    parts = sorted(Path("out").glob("*-Q4_K_M-*.gguf"))
    assert len(parts) > 1 and all(path.stat().st_size <= 600_000 for path in Path("out").glob("*.gguf"))
    subprocess.run(["llama-gguf-split", "--merge", parts[0], "out/joined.gguf"], check=True, capture_output=True)
    for file in ("out/joined.gguf", parts[0]):  # beside their importance matrix
        assert cli("verify", file, "--source", "adapter").out.startswith("Passed:")
    assert "ollama" not in Path("out/README.md").read_text("utf-8").lower()


@pytest.mark.parametrize(
    "flags",
    [
        ("--quantize", "f32,f16,q8_0", "--max-disk", "13MB"),
        ("--quantize", "f32", "--max-shard-size", "1MB", "--max-disk", "5MB"),
    ],
)
def test_streaming_gives_the_same_release(flags, cli, hub, repo):
    result = cli("publish", *GGUF, *flags, "--to", repo, "--json").json
    assert result["needs"]["streams"] and result["verification"]["level"] == "forward"
    cli("convert", *GGUF, *flags[:-2], "--set", f"repo={repo}", "--out", "ordinary")
    assert hashes("ordinary") == remote_hashes(hub, repo)


@pytest.mark.parametrize(
    ("says", "works"),
    [
        ("version: 8646 (2143fe1)", False),
        ("version: 1 (2143fe1)", False),
        ("version: 0.7.0 (build 12171, commit abc)", True),
    ],
)
def test_an_old_llama_cpp_is_refused_before_any_work(says, works, cli, tmp_path, monkeypatch):
    script = tmp_path / "bin" / "llama-server"
    script.parent.mkdir()
    real = shutil.which("llama-server")
    script.write_text(f'#!/bin/sh\ncase "$1" in --version|--help) echo "{says}";; *) exec {real} "$@";; esac\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script.parent}{os.pathsep}{os.environ['PATH']}")
    error = cli("convert", *GGUF, "--verify", "load", code=0 if works else 2).err
    assert works or ("9222" in error and "conda install" in error and "Writing" not in error)
