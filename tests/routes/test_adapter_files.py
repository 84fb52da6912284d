"""Every file beside an adapter is used, harmless, ignored, or named in a refusal."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file

from tests.support.hubs import upload_folder
from tests.support.peft_cases import lora, make_case
from tests.support.plain import DATA, UNVERIFIED, advised_setting, edit_json, hashes, read_json, write_adapter

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5\n"


def train_beside(case, name, file):
    """As LLaVA's scripts do: changes a weight that peft does not save, and saves it with peft's prefix."""
    weight = case.model.get_parameter(name)
    weight.data += 0.3
    torch.save({f"base_model.model.{name}": weight.data}, case.adapter / file)


@pytest.mark.parametrize("config", [lora(), peft.LoHaConfig(r=2, target_modules=["q_proj"])], ids=["streamed", "peft"])
def test_weights_beside_the_adapter_are_merged(config, cli):
    case = make_case("case", "llama", config)
    cli("convert", case.adapter, "--out", "without")
    train_beside(case, "model.layers.1.mlp.up_proj.weight", "non_lora_state_dict.bin")
    cli("convert", case.adapter, "--out", "out")
    assert case.error_of("out") < 2e-5 < 1e-2 < case.error_of("without")
    Path("without/hubtool.json").unlink()
    assert "up_proj" in cli("verify", "without", "--source", case.adapter, code=1).err


def value_head(case):
    save_file({"v_head.summary.weight": torch.ones(1, 16)}, case.adapter / "value_head.safetensors")


def merged_copy(case):
    state = load_file(case.base / "model.safetensors")
    torch.save({name: value + 1 for name, value in state.items()}, case.adapter / "pytorch_model.bin")


def another_step(case):
    state = load_file(case.adapter / "adapter_model.safetensors")
    torch.save({name: value * 2 for name, value in state.items()}, case.adapter / "lora.pt")


SUSPECTS = {
    "value_head.safetensors": value_head,
    "pytorch_model.bin": merged_copy,
    "lora.pt": another_step,
    "ema.pt": lambda case: torch.save({"model.norm.weight": torch.zeros(16)}, case.adapter / "ema.pt"),
    "head.npz": lambda case: (case.adapter / "head.npz").write_bytes(b"PK"),
    "medusa_config.json": lambda case: (case.adapter / "medusa_config.json").write_text("{}"),
    "second/adapter_config.json": lambda case: shutil.copytree(case.adapter, case.adapter / "second"),
}


@pytest.mark.parametrize("file", SUSPECTS)
def test_other_files_stop_the_build_until_they_are_ignored(file, cli):
    case = make_case("case", "llama", lora())
    SUSPECTS[file](case)
    error = cli("convert", case.adapter, *UNVERIFIED, code=2).err
    assert file in error
    cli("convert", case.adapter, "--out", "out", *advised_setting(error), *UNVERIFIED)
    assert case.error_of("out") < 2e-5


def test_a_copy_of_the_unmerged_model_changes_nothing(cli):
    case = make_case("case", "llama", lora())
    cli("convert", case.adapter, "--out", "alone", *UNVERIFIED)
    torch.save(
        {f"base_model.model.{n}": v for n, v in case.model.state_dict().items()}, case.adapter / "pytorch_model.bin"
    )
    cli("convert", case.adapter, "--out", "out")
    assert hashes("out")["model.safetensors"] == hashes("alone")["model.safetensors"]


def test_what_trainers_leave_behind_is_harmless(adapter, cli):
    cli("convert", adapter, "--out", "clean", *UNVERIFIED)
    for name in (
        *("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state_1.pth", "training_args.bin", "all_results.json"),
        *("latest", "zero_to_fp32.py", "global_step4/mp_rank_00_model_states.pt", "ds_config.json", "train.log"),
        *("runs/today/events.out.tfevents.1", "ref/adapter_model.safetensors", "checkpoint-2/optimizer.pt"),
    ):
        (adapter / name).parent.mkdir(parents=True, exist_ok=True)
        (adapter / name).write_text("{}")
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    assert hashes("out") == hashes("clean")


@pytest.mark.parametrize("config", [lora(), peft.LoHaConfig(r=2, target_modules=["q_proj"])], ids=["streamed", "peft"])
def test_base_tensors_that_the_class_does_not_load_are_kept(config, cli):
    case = make_case("case", "llama", config)
    state = load_file(case.base / "model.safetensors") | {"mtp.fc.weight": torch.randn(4, 4)}
    save_file(state, case.base / "model.safetensors")
    cli("convert", case.adapter, "--out", "out")
    assert torch.equal(load_file("out/model.safetensors")["mtp.fc.weight"], state["mtp.fc.weight"])


def test_lfs_pointer_is_not_carried_as_a_tokenizer(adapter, cli):
    (adapter.parent / "base" / "tokenizer.model").write_bytes(LFS_POINTER)
    assert "git lfs pull" in cli("convert", adapter, *UNVERIFIED, code=2).err


def test_empty_peft_type(adapter, cli):
    edit_json(adapter / "adapter_config.json", peft_type="")
    assert "peft_type" in cli("convert", adapter, code=2).err


def test_naming_the_adapters_own_base_keeps_its_revision(adapter, repo, cli):
    commit = upload_folder(repo, adapter.parent / "base")
    upload_folder(repo, write_adapter(Path("later"), width=16).parent / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=repo, revision=commit)
    cli("convert", adapter, "--base", repo, "--out", "out", *UNVERIFIED)
    assert read_json("out/hubtool.json")["sources"]["base"]["revision"] == commit


def test_a_pattern_for_every_layer_is_compiled_once(adapter, cli, monkeypatch):
    import re

    patterns = {f"other.{number}.q_proj": 3 for number in range(800)}
    edit_json(adapter / "adapter_config.json", alpha_pattern=patterns | {"q_proj": 7})
    compiled, compile_pattern = [], re._compiler.compile
    monkeypatch.setattr(re._compiler, "compile", lambda text, *a: compiled.append(text) or compile_pattern(text, *a))
    cli("convert", adapter, *UNVERIFIED)
    assert compiled.count(r"(.*\.)?(other.5.q_proj)$") == 1


@pytest.mark.parametrize(
    ("name", "auto_class"), [("qwen25vl_v4", T.AutoModelForImageTextToText), ("mamba_out_proj", T.AutoModelForCausalLM)]
)
@torch.no_grad()
def test_adapters_that_older_libraries_trained(name, auto_class, cli):
    case = DATA / "trained" / name
    checks = cli("convert", case / "adapter", "--base", case / "base", "--out", "out", "--json").json["verification"][
        "checks"
    ]
    assert any("a picture" in check for check in checks) == ("vl" in name)
    arrays = load_file(case / "expected.safetensors")
    inputs = {key.removeprefix("input."): value for key, value in arrays.items() if key.startswith("input.")}
    torch.testing.assert_close(auto_class.from_pretrained("out")(**inputs).logits, arrays["logits"], atol=1e-4, rtol=0)


@torch.no_grad()
def test_text_only_training_of_a_vision_language_model(cli):
    text = {
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "head_dim": 32,
    }
    text |= {"num_key_value_heads": 2, "vocab_size": 64, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 16}
    T.Qwen3_5ForConditionalGeneration(T.Qwen3_5Config(text_config=text, vision_config=vision)).save_pretrained("base")
    case = make_case("case", Path("base").absolute(), lora(task_type="CAUSAL_LM"), load_as=T.AutoModelForCausalLM)
    cli("convert", case.adapter, "--out", "out")
    assert load_file("out/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    ids = torch.arange(20)[None]
    for auto_class in (T.AutoModelForCausalLM, T.AutoModelForImageTextToText):
        torch.testing.assert_close(auto_class.from_pretrained("out")(ids).logits, case.model(ids).logits)


def test_sentence_transformers_lora_keeps_its_modules(cli):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    from tests.support.peft_cases import BASES
    from tests.support.tokenizers import word_tokenizer

    T.BertModel(BASES["bert"]().config).save_pretrained("encoder")
    word_tokenizer(pad_token="<pad>").save_pretrained("encoder")
    parts = [modules.Transformer("encoder", max_seq_length=9), modules.Pooling(16, "cls"), modules.Dense(16, 8)]
    SentenceTransformer(modules=parts, prompts={"query": "w1 "}, default_prompt_name="query").save("base")
    model = SentenceTransformer(str(Path("base").absolute()))
    model.add_adapter(lora("query", task_type="FEATURE_EXTRACTION", init_lora_weights=False))
    model[2].linear.bias.data += 1
    model.save("tuned")

    result = cli("convert", "tuned", "--out", "out", "--json")
    assert result.json["verification"]["loaders"] == ["sentence-transformers"] and "loaded whole" not in result.err
    texts = ["w3 w4", " ".join(f"w{number}" for number in range(30))]
    torch.testing.assert_close(SentenceTransformer("out").encode(texts), model.encode(texts))
    Path("out/hubtool.json").unlink()
    shutil.copyfile("base/2_Dense/model.safetensors", "out/2_Dense/model.safetensors")
    assert "embeddings" in cli("verify", "out", "--source", "tuned", code=1).err
    Path("out/modules.json").unlink()
    assert "pooling" in cli("verify", "out", "--source", "tuned", code=1).err
