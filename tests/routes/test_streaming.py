"""Verified releases that are larger than the disk. The model is a 7B one at a thousandth of its size."""

import re
import shutil
import uuid
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import transformers

from hubtool.checkpoints.weights import read_tensor_file
from hubtool.formats.safetensors import writer as safetensors_writer
from hubtool.routes.adapter.merging import arithmetic
from hubtool.tensors.ops import scaled
from tests.support.chat_models import write_chat_model
from tests.support.gguf_files import needs_llama_cpp
from tests.support.hubs import commits, remote_hashes, through, upload_folder
from tests.support.plain import DATA, hashes, write_weights
from tests.support.streams import bytes_under, downloaded, new_machine, watching_disk

MAX_DISK = 10_000_000
BOUNDED = ("--max-disk", MAX_DISK)
SHARDS = ("--max-shard-size", "2MB")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """For a tied and an untied head: a folder with a base, as transformers shards it, and a LoRA."""
    folders = {}
    for is_tied in (False, True):
        torch.manual_seed(0)
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 10, "vocab_size": 1500}
        config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=is_tied, **sizes)
        model, folder = transformers.LlamaForCausalLM(config).bfloat16(), tmp_path_factory.mktemp("trained")
        model.save_pretrained(folder / "base", max_shard_size="4MB")
        lora = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
        peft.get_peft_model(model, lora).save_pretrained(folder / "adapter")
        folders[is_tied] = folder
    return folders


@pytest.fixture
def disk(tmp_path, monkeypatch):
    return new_machine(monkeypatch, tmp_path / "caches")


def on_the_hub(folder):
    upload_folder(repo := f"tester/base{uuid.uuid4().hex[:8]}", folder)
    return repo


@pytest.mark.parametrize(
    ("transport", "is_tied", "flags"),
    [("xet", False, ()), ("lfs", True, ("--dtype", "float32"))],
)
def test_streamed_release_is_an_ordinary_one(transport, is_tied, flags, trained, disk, repo, hub, cli):
    with through(transport, hub):
        base = on_the_hub(trained[is_tied] / "base")
        source = (trained[is_tied] / "adapter", "--base", base, *SHARDS, *flags)
        with watching_disk(disk) as seen:
            result = cli("publish", *source, "--to", repo, *BOUNDED, "--json").json
        assert result["verification"]["level"] == "forward" and commits(hub, repo) == 1
        assert MAX_DISK / 2 < seen.peak <= result["needs"]["disk"] <= MAX_DISK < bytes_under(trained[is_tied])
        assert bytes_under(disk) < 100_000
        if transport == "lfs":
            most, mean = downloaded(hub, base)
            assert most <= 3 and 1 < mean < 2.3
        cli("convert", *source, "--set", f"repo={repo}", "--out", "ordinary")
    assert remote_hashes(hub, repo) == hashes("ordinary")


def test_a_model_larger_than_the_memory_too_is_streamed_once_its_first_layer_has_run(
    trained, disk, repo, hub, cli, monkeypatch
):
    monkeypatch.setattr("hubtool.verification.verifier._FRAMEWORKS_BYTES", 0)
    monkeypatch.setenv("HUBTOOL_MEMORY", "10MB")
    base = on_the_hub(trained[False] / "base")
    result = cli("publish", trained[False] / "adapter", "--base", base, *SHARDS, "--to", repo, *BOUNDED)
    assert result.err.index("supports lazy loading") < result.err.index("Writing weights")
    assert "verified" in result.out and downloaded(hub, base)[0] <= 4


def test_verify_and_reproduce_keep_to_the_budget(trained, disk, repo, hub, cli):
    adapter, base = trained[False] / "adapter", on_the_hub(trained[False] / "base")
    cli("publish", adapter, "--base", base, "--to", repo, *SHARDS)
    for command in ("verify", "reproduce"):
        shutil.rmtree(disk / "hub")
        hub.log.clear()
        with watching_disk(disk) as seen:
            cli(command, repo, "--source", adapter, *BOUNDED)
        assert MAX_DISK / 2 < seen.peak <= MAX_DISK and bytes_under(disk) < 100_000
        assert 1 <= downloaded(hub, base)[0] <= 4 and downloaded(hub, repo)[0] <= 3


def test_full_checkpoint_on_the_hub_is_streamed(trained, disk, repo, hub, cli):
    source = on_the_hub(trained[False] / "base")
    with watching_disk(disk) as seen:
        cli("publish", source, "--to", repo, *SHARDS, *BOUNDED)
    assert MAX_DISK / 2 < seen.peak <= MAX_DISK and downloaded(hub, source)[0] <= 3
    cli("convert", source, *SHARDS, "--set", f"repo={repo}", "--out", "ordinary")
    assert remote_hashes(hub, repo) == hashes("ordinary")


@pytest.mark.parametrize("fault", ["in the merge", "on the way to the disk"])
def test_fault_in_a_late_shard_commits_nothing(fault, trained, disk, repo, hub, cli, monkeypatch):
    late, base = "model.layers.9.self_attn.v_proj.weight", on_the_hub(trained[False] / "base")
    merged, content_of = arithmetic.merged, safetensors_writer._Block.content

    def skip_one_module(weight, update, **options):
        right = merged(weight, update, **options)
        return replace(right, origin=scaled(weight, 1).origin) if late in weight.sources else right

    def flip_one_bit(block):
        content = bytearray(content_of(block))
        content[0] ^= late in block.tensor.sources
        return memoryview(content)

    if fault == "in the merge":
        monkeypatch.setattr("hubtool.routes.adapter.merging.merge.merged", skip_one_module)
    else:
        monkeypatch.setattr(safetensors_writer._Block, "content", flip_one_bit)
    result = cli("publish", trained[False] / "adapter", "--base", base, "--to", repo, *SHARDS, *BOUNDED, code=None)
    assert result.code == 1 and "Verification failed" in result.err and "layers.9" in result.err, result.err
    assert len(hub.repos[repo].lfs) > 5 and commits(hub, repo) == 0
    assert bytes_under(disk) < 100_000


@needs_llama_cpp
@pytest.mark.parametrize(("source", "flags"), [("chat", ("gguf", "--quantize", "q8_0")), ("whisper", ("ctranslate2",))])
def test_every_format_streams_its_source(source, flags, disk, repo, hub, cli, monkeypatch):
    if source == "chat":
        write_chat_model(Path(), "llama", "smollm", hidden_size=128, num_hidden_layers=4)
    else:
        shutil.copytree(DATA / source, Path(), dirs_exist_ok=True)
    Path("base/model.safetensors").rename(whole := Path("whole.safetensors"))
    write_weights(Path("base"), read_tensor_file(whole), 100_000)
    arguments = ("adapter", "--base", base := on_the_hub("base"), "--format", *flags)
    refusal = cli("publish", *arguments, "--to", repo, "--max-disk", "120KB", code=2).err
    least = re.search(r"--max-disk (\d[\d.]*\w+)", refusal)[1]
    hub.log.clear()
    needs = cli("publish", *arguments, "--to", repo, "--max-disk", least, "--json").json["needs"]
    assert needs["streams"] and 1 < downloaded(hub, base)[1] <= needs["download_at_most"] / needs["download_at_least"]
    cli("convert", *arguments, "--set", f"repo={repo}", "--out", "ordinary")
    assert remote_hashes(hub, repo) == hashes("ordinary")


def test_too_little_memory_makes_no_repo(trained, disk, repo, hub, cli, monkeypatch):
    monkeypatch.setenv("HUBTOOL_MEMORY", "1GB")
    base = on_the_hub(trained[False] / "base")
    error = cli("publish", trained[False] / "adapter", "--base", base, "--to", repo, *SHARDS, *BOUNDED, code=2).err
    assert "of memory" in error and repo not in hub.repos
