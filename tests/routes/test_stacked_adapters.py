"""Adapters that were trained on top of one another. The oracle is the last live model."""

import shlex
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as T
from hubtool_record import record
from safetensors.torch import load_file

from hubtool.routes.adapter.merging import methods
from tests.support.hubs import upload_folder
from tests.support.peft_cases import Case, lora, save_base
from tests.support.plain import UNVERIFIED, advised_setting, edit_json, hashes, read_json


def train_in_turn(*configs, base="llama", dtype=torch.float32, strength=0.2):
    """Saves stage-0, stage-1 and so on, each trained after the one before was merged. Returns the last live model."""
    model = save_base("base", base, dtype).from_pretrained("base", dtype=torch.float32)
    for stage, config in enumerate(configs):
        live = peft.get_peft_model(model.merge_and_unload() if stage else model, config)
        for weight in (weight for weight in live.parameters() if weight.requires_grad):
            weight.data += strength * torch.randn_like(weight)
        live.save_pretrained(f"stage-{stage}")
        model = live
    return live


def error_of(release, live):
    return Case(Path(), Path(), live.get_base_model()).error_of(release)


def test_three_adapters_are_merged_pinned_and_reproduced(cli):
    live = train_in_turn(lora(), lora("up_proj", "q_proj", use_dora=True), lora(modules_to_save=["lm_head"]))
    bases = ("--base", "stage-1", "--base", "stage-0")
    said = cli("convert", "stage-2", *bases, "--out", "out").out
    assert error_of("out", live) < 1e-5 and "against the earlier adapter in peft" in said
    assert "model.safetensors" in read_json("out/hubtool.json")["sources"]["base"]["base"]["base"]["files"]
    assert str(Path.cwd()) not in Path("out/hubtool.json").read_text()
    cli("verify", "out", "--source", "stage-2", *bases, "--base", "base")
    cli("reproduce", "out", "--source", "stage-2", *bases)
    assert "not the base" in cli("verify", "out", "--source", "stage-2", "--base", "stage-0", code=1).err

    cli("init", "stage-2", *bases, "--base", "base", "--set", "name=stack")
    cli("lock", "stack")
    cli("convert", "stack", "--locked", "--out", "locked", *UNVERIFIED)
    assert hashes("locked")["model.safetensors"] == hashes("out")["model.safetensors"]
    edit_json("stage-0/adapter_config.json", lora_alpha=7)
    assert "differs from its pin" in cli("convert", "stack", "--locked", *UNVERIFIED, code=1).err


def test_the_card_names_each_source_on_the_hub(cli, repo):
    live = train_in_turn(lora(modules_to_save=["lm_head"]), lora(), base="llama-tied")
    upload_folder(repo, "base")
    edit_json("stage-0/adapter_config.json", base_model_name_or_path=repo)
    upload_folder(f"{repo}-sft", "stage-0")
    cli("convert", "stage-1", "--base", f"{repo}-sft", "--out", "out")
    card = Path("out/README.md").read_text()
    assert error_of("out", live) < 1e-5 and f"base_model: {repo}\n" in card and "| Earlier adapter 1 |" in card
    cli("reproduce", "out", "--source", "stage-1")
    assert "--format" in cli("convert", "stage-1", "--base", f"{repo}-sft", "--format", "adapter", code=2).err


def test_faint_adapters_are_rounded_once_and_both_survive(cli):
    live = train_in_turn(lora("up_proj", "q_proj"), lora(), dtype=torch.bfloat16, strength=0.02)
    cli("convert", "stage-1", "--base", "stage-0", "--out", "out")
    exact, base, release = (
        live.merge_and_unload().state_dict(),
        *(load_file(f"{f}/model.safetensors") for f in ("base", "out")),
    )
    for name, weight in release.items():
        wanted, got = exact[name] - base[name], weight.float() - base[name]
        assert ((weight.float() - exact[name]).abs() <= exact[name].abs() * 2**-7).all()
        assert not wanted.any() or 0.9 < (got * wanted).sum() / wanted.square().sum() < 1.1


def test_a_wrong_merge_of_the_earlier_adapter_is_caught(cli, monkeypatch):
    train_in_turn(lora("up_proj", use_rslora=True), lora())
    monkeypatch.setattr(methods.math, "sqrt", lambda rank, right=methods.math.sqrt: 4 if rank == 4 else right(rank))
    assert "Verification failed" in cli("convert", "stage-1", "--base", "stage-0", code=1).err


@pytest.mark.parametrize(("given", "is_new"), [("stage-0", True), ("stage-0,stage-1", False)])
def test_earlier_adapters_that_the_run_names_are_asked_for(given, is_new, cli):
    live = train_in_turn(lora("up_proj"), lora())
    Path("stage-1/training_args.yaml").write_text(f"adapter_name_or_path: {given}\ncreate_new_adapter: {is_new}\n")
    message = cli("convert", "stage-1", code=2).err
    flags = shlex.split(message.partition("nearest first: ")[2].splitlines()[0].replace("BASE", "base"))
    cli("convert", "stage-1", *flags, "--out", "out")
    cli("convert", "stage-0", "--out", "merged")
    cli("convert", "stage-1", "--base", "merged", *advised_setting(message), "--out", "in-two-steps")
    assert max(error_of("out", live), error_of("in-two-steps", live)) < 1e-5


def test_a_mismatch_with_recorded_outputs_suggests_an_earlier_adapter(cli):
    record(train_in_turn(lora("up_proj"), lora()), "stage-1")
    assert "earlier adapter" in cli("convert", "stage-1", code=1).err
    assert "recorded in training" in cli("convert", "stage-1", "--base", "stage-0").out


def test_bases_that_make_no_stack_are_refused(cli):
    train_in_turn(lora(), lora())
    assert "model last" in cli("convert", "stage-1", "--base", "base", "--base", "stage-0", *UNVERIFIED, code=2).err
    Path("wrong.toml").write_text('[source]\npath = "stage-1"\n[base]\npath = "base"\n[base.base]\npath = "stage-0"\n')
    assert "model last" in cli("convert", "wrong.toml", *UNVERIFIED, code=2).err
    Path("stage-0/args.json").write_text('{"quant_bits": 4}')
    assert "by itself" in cli("convert", "stage-1", "--base", "stage-0", *UNVERIFIED, code=2).err
    shutil.copytree("stage-1", "other")
    edit_json("stage-1/adapter_config.json", base_model_name_or_path="other")
    edit_json("other/adapter_config.json", base_model_name_or_path="stage-1")
    assert "names itself" in cli("convert", "stage-1", *UNVERIFIED, code=2).err


def test_a_quantized_run_on_top_of_a_plain_one(cli):
    pytest.importorskip("bitsandbytes")
    from tests.support.qlora import error_from, live_model, loading_in

    live_model(Path(), None).merge_and_unload().save_pretrained("merged")
    quantized = T.AutoModelForCausalLM.from_pretrained(
        "merged", quantization_config=loading_in("nf4"), device_map="cpu"
    )
    live = peft.get_peft_model(quantized, lora(init_lora_weights=False)).train()
    live.save_pretrained("second")
    cli("convert", "second", "--base", "adapter", "--base-quantization", "nf4", "--out", "out")
    assert error_from(live, "out") < 1e-4
