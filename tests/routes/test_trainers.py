"""Adapters in the layouts of other trainers and of older libraries. The oracle is the live model's logits."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file

from tests.support.hubs import upload_folder
from tests.support.peft_cases import lora, make_case
from tests.support.plain import (
    DATA,
    UNVERIFIED,
    advised_setting,
    edit_json,
    hashes,
    read_json,
    run_snippets,
    write_json,
)

CASES = sorted(folder.name for folder in (DATA / "trainers").iterdir())
MERGE = ("convert", "adapter", "--base", "base", "--out", "out")
EPOCH = Path("run/epoch_0")


def copy_case(name):
    shutil.copytree(DATA / "trainers" / name, ".", dirs_exist_ok=True)
    return read_json("case.json")


@torch.no_grad()
def error_from_live(model):
    if isinstance(model, str):
        model = getattr(T, read_json("case.json")["auto_class"]).from_pretrained(model, dtype=torch.float32)
    saved = load_file("expected.safetensors")
    inputs = {name.removeprefix("input."): tensor for name, tensor in saved.items() if name.startswith("input.")}
    return float((model(**inputs).logits - saved["logits"]).norm() / saved["logits"].norm())


def change_tensors(path, change):
    save_file({name: change(name, tensor).contiguous() for name, tensor in load_file(path).items()}, path)


@pytest.mark.parametrize("name", CASES)
def test_the_release_is_the_live_model(name, cli):
    said = cli("convert", *copy_case(name)["args"], "--out", "out").out
    assert error_from_live("out") < 1e-5
    assert ("Unsloth grouped" in said) == (name == "unsloth_moe_grouped")
    assert "not the trained model" not in said + Path("out/README.md").read_text()


@pytest.mark.parametrize("name", ["unsloth_moe_grouped", "experts_peft018", "peft02_enable_lora", "gemma4_clippable"])
def test_a_published_adapter_is_in_the_form_that_stock_peft_reads(name, cli, repo):
    copy_case(name)
    upload_folder(repo, "base")
    cli("convert", "adapter", "--base", repo, "--format", "adapter", "--out", "published")
    base = getattr(T, read_json("case.json")["auto_class"]).from_pretrained("base")
    assert error_from_live(peft.PeftModel.from_pretrained(base, "published")) < 1e-5
    cli("convert", "published", "--format", "safetensors", "--out", "out")  # and is not translated a second time
    assert error_from_live("out") < 1e-5
    assert "--format adapter" in cli(*MERGE, "--force", "--set", "include_adapter=true", code=2).err


def test_an_adapter_on_mxfp4_is_published_with_a_snippet_that_dequantizes(cli, repo):
    copy_case("mxfp4_experts")
    upload_folder(repo, "base")
    cli("convert", "adapter", "--base", repo, "--format", "adapter", "--out", "out")
    assert error_from_live(run_snippets("out/README.md", "out")[0]["model"].float()) < 1e-5


@pytest.mark.parametrize("how", ["marker", "by parameter", "own axis", "renamed file"])
def test_unsloths_ways_of_saying_that_experts_are_grouped(how, cli):
    copy_case("unsloth_moe_grouped")
    source, weights = "adapter", Path("adapter/adapter_model.safetensors")
    if how == "marker":
        edit_json("adapter/adapter_config.json", lora_B_layout="grouped_by_expert")
    elif how == "by parameter":
        each = {name: {"lora_B_layout": "grouped_by_expert"} for name in ("gate_up_proj", "down_proj")}
        edit_json("adapter/adapter_config.json", lora_B_layout="mixed", unsloth_fused_expert_lora={"parameters": each})
    elif how == "own axis":
        change_tensors(weights, lambda n, t: t.unflatten(1, (4, -1)) if "experts" in n and "lora_B" in n else t)
    else:
        source = weights.rename("adapter/adapter_model (1).safetensors")
    said = cli("convert", source, "--base", "base", "--out", "out").out
    assert error_from_live("out") < 1e-5 and ("Unsloth grouped" in said) == (how == "renamed file")


def test_an_unknown_marker_is_refused_and_the_assumptions_remedy_works(cli):
    copy_case("unsloth_moe_marked")
    config = {key: value for key, value in read_json("adapter/adapter_config.json").items() if "unsloth" not in key}
    config["auto_mapping"].pop("unsloth_fused_expert_lora")
    write_json(Path("adapter/adapter_config.json"), **config | {"lora_B_layout": "mixed"})
    assert "save_pretrained_merged" in cli(*MERGE, code=2).err
    edit_json("adapter/adapter_config.json", lora_B_layout="rank_major", revision="unsloth")
    cli(*MERGE)
    assert error_from_live("out") < 1e-5


def group_by_expert(count):
    """Orders the columns of the adapter's lora_B as Unsloth did, and leaves its mark."""

    def grouped(name, tensor):
        is_of_experts = "experts" in name and "lora_B" in name
        return tensor.unflatten(1, (-1, count)).transpose(1, 2).flatten(1) if is_of_experts else tensor

    change_tensors("adapter/adapter_model.safetensors", grouped)
    edit_json("adapter/adapter_config.json", auto_mapping={"unsloth_fixed": True})


def test_unsloths_order_together_with_the_axes_of_peft_0_18(cli):
    copy_case("experts_peft018")
    config = read_json("base/config.json")
    group_by_expert(config.get("num_experts") or config["num_local_experts"])
    cli(*MERGE)
    assert error_from_live("out") < 1e-5


def test_gpt_oss_keeps_its_axes_in_any_version(cli):
    case = make_case(".", "gpt-oss", lora(target_parameters=["experts.gate_up_proj", "experts.down_proj"]))
    group_by_expert(3)
    edit_json("adapter/adapter_config.json", peft_version="0.18.1")
    cli(*MERGE)
    assert case.error_of("out") < 1e-5


def test_gemma_3n_with_factors_in_layers_that_share_keys_and_values(cli):
    sizes = {"vocab_size": 64, "vocab_size_per_layer_input": 64, "hidden_size": 16, "hidden_size_per_layer_input": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 24}
    layers = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.0] * 4}
    kinds = ["sliding_attention", "full_attention"] * 2
    T.Gemma3nForCausalLM(T.Gemma3nTextConfig(**sizes, **heads, **layers, layer_types=kinds)).save_pretrained("base")
    case = make_case(".", Path("base"), lora("q_proj", "k_proj", "v_proj"), load_as=T.Gemma3nForCausalLM)
    for path in ("adapter/adapter_model.safetensors", "base/model.safetensors"):
        saved = load_file(path)
        unused = {name.replace(".1.", ".3."): t.clone() for name, t in saved.items() if ".1.self_attn.k_proj" in name}
        save_file(saved | unused, path)
    assert "shares keys and values" in cli(*MERGE).err and case.error_of("out") < 1e-5


def test_unsloths_old_revision_is_no_branch(adapter, cli, repo):
    commit = upload_folder(repo, adapter.parent / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=repo, revision="unsloth")
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    assert read_json("out/hubtool.json")["sources"]["base"]["revision"] == commit


@pytest.mark.parametrize("version", ["0.18.1", None])
def test_only_the_version_tells_the_axes_of_square_experts(version, cli):
    config = T.MixtralConfig(
        **{"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_local_experts": 3},
        **{"vocab_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3},
    )
    T.MixtralForCausalLM(config).save_pretrained("base")
    case = make_case(".", Path("base"), lora(target_parameters=["experts.down_proj"]), load_as=T.MixtralForCausalLM)
    cli(*MERGE)
    assert case.error_of("out") < 1e-5
    saved = load_file("adapter/adapter_model.safetensors")
    down, up = (f"base_model.model.model.layers.0.mlp.experts.lora_{part}.weight" for part in "AB")
    old_down = torch.cat([saved[up][:, expert::3].T for expert in range(3)])
    old_up = torch.stack([rows.T for rows in saved[down].chunk(3)], dim=2).flatten(1)
    save_file(saved | {down: old_down, up: old_up.contiguous()}, "adapter/adapter_model.safetensors")
    edit_json("adapter/adapter_config.json", peft_version=version)
    assert cli(*MERGE, "--json").json["built"] and case.error_of("out") < 1e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_infinite_clipping_bounds_survive_rounding_and_nan_does_not_pass(dtype, cli):
    copy_case("gemma4_clippable")
    change_tensors("base/model.safetensors", lambda n, t: t * torch.inf if n.endswith(("_min", "_max")) else t)
    cli("convert", "base", "--out", "whole", "--dtype", dtype)
    cli(*MERGE, "--dtype", dtype)
    assert any(tensor.isinf().all() for tensor in load_file("out/model.safetensors").values())
    change_tensors("base/model.safetensors", lambda name, t: t * torch.nan if name.endswith("input_max") else t)
    assert "NaN" in cli(*MERGE, "--dtype", dtype, code=1).err


def test_a_lora_on_unsloths_own_experts_is_refused_by_name(cli):
    copy_case("unsloth_gpt_oss_4bit")
    key = "base_model.model.model.layers.0.mlp.experts.down_projs.0.lora_{}.weight"
    factors = {key.format("A"): torch.ones(4, 64), key.format("B"): torch.ones(64, 4)}
    save_file(load_file("adapter/adapter_model.safetensors") | factors, "adapter/adapter_model.safetensors")
    assert "Unsloth" in cli(*MERGE, code=2).err


@pytest.mark.parametrize("name", ["torchtune_llama", "torchtune_qwen2"])
def test_torchtunes_own_adapter_is_read_without_the_merged_weights(name, cli):
    copy_case(name)
    for path in EPOCH.glob("model*"):
        path.unlink()
    cli("convert", EPOCH, "--base", "base", "--out", "out", "--set", "ignore=adapter_model.pt")
    assert error_from_live("out") < 1e-5
    (EPOCH / "adapter_model.pt").unlink()
    left = cli("convert", EPOCH, "--base", "base", "--out", "from-peft", code=None)
    assert "adapter_model.pt" in left.err if name == "torchtune_qwen2" else error_from_live("from-peft") < 1e-5


def test_torchtune_in_16_bits_is_merged_again_unless_the_base_is_another(cli):
    copy_case("torchtune_llama")
    own = torch.load(EPOCH / "adapter_model.pt")
    torch.save({name: tensor.bfloat16() for name, tensor in own.items()}, EPOCH / "adapter_model.pt")
    change_tensors(EPOCH / "model-00001-of-00001.safetensors", lambda name, tensor: tensor.bfloat16())
    cli("convert", EPOCH, "--base", "base", "--out", "out")
    assert read_json("out/hubtool.json")["family"] == "adapter" and error_from_live("out") < 0.02
    change_tensors("base/model.safetensors", lambda name, tensor: tensor * (1 + 0.09 * torch.randn_like(tensor)))
    index = cli("convert", EPOCH, "--base", "base", "--out", "other", code=2).err.split()[-1]
    cli("convert", index, "--out", "merged")
    assert error_from_live("merged") < 0.05


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model (1).safetensors"])
def test_tagged_arguments_are_read_and_unreadable_ones_stop_the_build(weights, cli):
    case = make_case(".", "llama", lora())
    source = (case.adapter / "adapter_model.safetensors").rename(case.adapter / weights)
    arguments = case.adapter / "training_args.yaml"
    tagged = "betas: !!python/tuple [0.9, 0.99]\nhook: !!python/object/apply:os.mkdir [ran]\n"
    arguments.write_text(tagged + "rope_scaling: {rope_type: linear, factor: 2.0}\n")
    assert "scaled RoPE" in cli("convert", source, *UNVERIFIED, code=2).err and not Path("ran").exists()
    arguments.write_text("rope_scaling: [linear\n")
    cli("convert", source, *UNVERIFIED, *advised_setting(cli("convert", source, *UNVERIFIED, code=2).err))


@pytest.mark.parametrize("settings", ["lora_train_meta.json", "lora_adapter/adapter_config.json"])
def test_verls_step_gives_its_alpha(settings, cli):
    case = make_case(".", "llama", lora())
    actor = Path("global_step_5/actor")
    (actor / settings).parent.mkdir(parents=True)
    state = {f"base_model.model.{name}": tensor for name, tensor in case.model.state_dict().items()}
    torch.save(state, actor / "model_world_size_1_rank_0.pt")
    for path in (actor / "optim_world_size_1_rank_0.pt", actor / "data_0.pt", actor.parent / "data.pt"):
        torch.save({"step": 5}, path)
    case.model.config.save_pretrained(actor / "huggingface")
    write_json(actor / settings, r=4, lora_alpha=6, task_type="CAUSAL_LM")
    if "/" in settings:
        shutil.copy("adapter/adapter_model.safetensors", actor / "lora_adapter")
    assert "as stated" not in cli("convert", actor.parent, "--out", "out").out and case.error_of("out") < 1e-5
    cli("reproduce", "out", "--source", actor)
    assert "lora_alpha=6" in cli("convert", actor, "--set", "lora_alpha=16", code=2).err


def test_litgpt_is_refused_with_advice_that_works(cli):
    case = make_case(".", "llama", lora())
    shutil.copytree("base", "final", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"transformer.wte.weight": torch.ones(64, 16)}, "final/lit_model.pth")
    for source in ("final", "final/lit_model.pth"):
        assert "convert_from_litgpt" in cli("convert", source, code=2).err
    torch.save(load_file(case.base / "model.safetensors"), "model.pth")  # the names that its converter gives
    cli("convert", "model.pth", "--base", "base", "--out", "out")
    assert hashes("out")["model.safetensors"] == hashes("base")["model.safetensors"]


def test_a_diffusers_lora_is_refused_by_name(cli):
    Path("lora").mkdir()
    save_file({"unet.to_q.lora_A.weight": torch.ones(2, 4)}, "lora/pytorch_lora_weights.safetensors")
    for source in ("lora", "lora/pytorch_lora_weights.safetensors"):
        assert "diffusers LoRA" in cli("convert", source, code=2).err
