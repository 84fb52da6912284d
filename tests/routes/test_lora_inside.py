"""A LoRA inside a trainer's checkpoint. The oracle is the peft model that was saved."""

import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

from tests.routes.test_full import as_base, card, made
from tests.support.peft_cases import outputs
from tests.support.plain import DATA, UNVERIFIED, hashes

KINDS = {
    "plain": {},
    "ranks by layer": {"rank_pattern": {"v_proj": 2}},
    "dora": {"use_dora": True},
    "a saved head": {"modules_to_save": ["lm_head"]},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
}


def trained(model, **options):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]} | options)
    wrapped = peft.get_peft_model(model, config)
    for weight in wrapped.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return wrapped.eval()


def save_as_lightning_does(wrapped):
    torch.save(
        {"state_dict": {f"model.{name}": t for name, t in wrapped.state_dict().items()}, "epoch": 1}, "last.ckpt"
    )


def assert_computes_as(release, wrapped):
    model = wrapped.get_base_model()
    merged = type(model).from_pretrained(release)
    torch.testing.assert_close(outputs(merged, merged), outputs(model, merged), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_state_dict_needs_its_alpha_and_no_base_weights(kind, cli):
    as_base(model := made("llama"))
    save_as_lightning_does(wrapped := trained(model, **KINDS[kind]))
    assert "--set lora_alpha=" in cli("convert", "last.ckpt", "--base", "base", code=2).err
    result = cli("convert", "last.ckpt", "--base", "base", "--set", "lora_alpha=12", "--out", "out")
    assert_computes_as("out", wrapped)
    assert "12 divided by its rank" in result.out and "`torch.load`" in card()
    if kind == "plain":
        cli("reproduce", "out", "--source", "last.ckpt", "--base", "base")


@pytest.mark.parametrize("options", [{"use_rslora": True}, {"init_lora_weights": "pissa"}])
def test_a_config_beside_the_weights_gives_the_scale(options, cli):
    as_base(model := made("llama-tied"))
    save_as_lightning_does(wrapped := trained(model, **options))
    wrapped.peft_config["default"].save_pretrained(".")
    assert "not 8" in cli("convert", "last.ckpt", "--base", "base", "--set", "lora_alpha=8", code=2).err
    result = cli("convert", "last.ckpt", "--base", "base", "--out", "out")
    assert_computes_as("out", wrapped)
    assert "assuming" not in result.out


def test_recorded_outputs_give_the_alpha(cli):
    import hubtool_record

    as_base(model := made("llama"))
    save_as_lightning_does(wrapped := trained(model))
    hubtool_record.record(wrapped, ".", inputs={"input_ids": torch.randint(4, 60, (2, 9))})
    cli("convert", "last.ckpt", "--base", "base", "--out", "out")
    assert_computes_as("out", wrapped)


def test_only_the_adapter_in_a_dcp_folder(cli):
    wrapped = trained(made("llama", "base"))
    dcp.save(
        {"model": peft.get_peft_model_state_dict(wrapped)}, checkpoint_id="step/pytorch_model_fsdp_0", no_dist=True
    )
    assert "--base" in cli("convert", "step", "--set", "lora_alpha=12", code=2).err
    cli("convert", "step", "--base", "base", "--set", "lora_alpha=12", "--out", "out")
    assert_computes_as("out", wrapped)
    cli("reproduce", "out", "--source", "step", "--base", "base")
    wrapped.peft_config["default"].save_pretrained("step")
    cli("convert", "step", "--base", "base", "--out", "by-config", *UNVERIFIED)
    assert hashes("by-config")["model.safetensors"] == hashes("out")["model.safetensors"]


def test_a_saved_head_in_a_dcp_folder_leaves_the_tied_embedding_alone(cli):
    wrapped = trained(made("llama-tied", "base"), modules_to_save=["lm_head"])
    dcp.save({"model": peft.get_peft_model_state_dict(wrapped)}, checkpoint_id="step", no_dist=True)
    cli("convert", "step", "--base", "base", "--set", "lora_alpha=12", "--out", "out")
    assert_computes_as("out", wrapped)


def test_of_two_adapters_one_must_be_left_out(cli):
    as_base(model := made("llama"))
    wrapped = trained(model)
    wrapped.add_adapter("ref", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    save_as_lightning_does(wrapped)
    arguments = ("convert", "last.ckpt", "--base", "base", "--set", "lora_alpha=12", "--out", "out")
    assert "'ignore=*.ref.*'" in cli(*arguments, code=2).err
    cli(*arguments, "--set", "ignore=*.ref.*")
    assert_computes_as("out", wrapped)


def test_a_runs_folder_names_the_checkpoint_that_has_the_adapter(cli):
    wrapped = trained(made("llama", "base"))
    for step in (3, 20):
        wrapped.save_pretrained(f"run/checkpoint-{step}")
    shutil.copy("run/checkpoint-3/adapter_config.json", "run")
    assert cli("convert", "run", "--base", "base", code=2).err.rstrip().endswith("run/checkpoint-20")


def test_another_alpha_is_another_model_to_the_sizes_that_are_published(cli):
    shutil.copytree(DATA / "chat" / "base", "base")
    save_as_lightning_does(trained(transformers.AutoModelForCausalLM.from_pretrained("base")))
    arguments = ("publish", "last.ckpt", "--base", "base", "--format", "gguf", "--to", "./out", *UNVERIFIED)
    cli(*arguments, "--set", "lora_alpha=12", "--quantize", "q8_0")
    assert "stale" in cli(*arguments, "--set", "lora_alpha=6", "--quantize", "f16", code=2).err
    assert "Keeping Q8_0" in cli(*arguments, "--set", "lora_alpha=12", "--quantize", "f16").err
