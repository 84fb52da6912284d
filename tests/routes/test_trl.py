"""Real runs of trl, and what their files tell of quantization. The oracle is the trainer's live model."""

import shutil
from pathlib import Path

import datasets
import peft
import pytest
import transformers as T
import trl
from hubtool_record import record

from tests.support.chat_models import write_chat_model
from tests.support.plain import UNVERIFIED, advised_setting, at_a_terminal, edit_json, read_json
from tests.support.qlora import advised, error_from, loading_in
from tests.support.trained_runs import SENTENCES

pytest.importorskip("bitsandbytes")

QUICK = {
    "max_steps": 2,
    "learning_rate": 0.02,
    "use_cpu": True,
    "bf16": False,
    "report_to": "none",
    "disable_tqdm": True,
}
LORA = {"task_type": "CAUSAL_LM", "r": 2, "target_modules": ["q_proj", "v_proj"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def sft(quantization=None, **arguments):
    """Trains into `output`, and returns the live model."""
    write_chat_model(Path(), "llama", "gpt-2")
    trainer = trl.SFTTrainer(
        "base",
        trl.SFTConfig("output", **QUICK | arguments),
        train_dataset=datasets.Dataset.from_dict({"text": SENTENCES}),
        peft_config=peft.LoraConfig(**LORA),
        quantization_config=quantization,
    )
    trainer.train()
    trainer.save_model()
    return trainer.model.train()  # for inference, bitsandbytes repacks its weights on some CPUs


@pytest.mark.parametrize("skipped", [None, ["lm_head", "down_proj"]])
def test_the_quantization_in_training_args_is_used_and_pinned(skipped, cli):
    loading = {"quantization_config": loading_in("nf4", llm_int8_skip_modules=skipped), "device_map": "cpu"}
    live = sft(model_init_kwargs=loading)
    assert "assuming" not in cli("convert", "output", "--out", "out", "--set", "include_adapter=true").out
    assert error_from(live, "out") < 1e-5 and not list(Path("out").rglob("training_args.bin"))
    assert "training_args.bin" in read_json("out/hubtool.json")["sources"]["source"]["files"]
    cli("reproduce", "out", "--source", "output")
    cli("convert", "output/checkpoint-2", "--out", "step", *UNVERIFIED)
    assert error_from(live, "step") < 1e-5


@pytest.mark.parametrize("hint", [{"bf16": True}, {"optim": "adamw_bnb_8bit"}])
def test_a_hint_of_quantization_stops_the_build(hint, cli):
    live = sft(loading_in("nf4-double"), **hint)
    message = cli("convert", "output", code=2).err
    assert "may have been quantized" in message and "--base-quantization none" in message
    cli("convert", "output", *advised(message, "--base-quantization nf4"), "--out", "out")
    assert error_from(live, "out") < 0.02


@pytest.mark.parametrize("bf16", [False, True])
def test_a_plain_lora_needs_no_flag(bf16, cli):
    live = sft(bf16=bf16)
    assert "the base was not quantized" in cli("convert", "output", "--out", "out").out
    assert error_from(live, "out") < (0.02 if bf16 else 1e-5)


def test_training_args_that_are_cut_short_stop_the_build(cli):
    sft()
    saved = Path("output/training_args.bin")
    saved.write_bytes(saved.read_bytes()[:2000])
    cli("convert", "output", *UNVERIFIED, *advised_setting(cli("convert", "output", *UNVERIFIED, code=2).err))


@pytest.mark.slow
def test_with_no_sign_a_terminal_is_asked(adapter):
    code, shown = at_a_terminal(b"n\n", "convert", adapter, "--out", "out")
    assert code == 2 and "--base-quantization nf4-double" in shown and not Path("out").exists()
    assert at_a_terminal(b"y\n", "convert", adapter, "--out", "out")[0] == 0
    code, shown = at_a_terminal(b"n\n", "convert", adapter, "--base-quantization", "none")
    assert code == 0 and "[y/N]" not in shown


def test_dpo_assumes_no_earlier_adapter_until_it_is_given(cli):
    first = write_chat_model(Path(), "llama", "gpt-2")
    merged = peft.AutoPeftModelForCausalLM.from_pretrained(first).merge_and_unload()
    pairs = {"prompt": SENTENCES, "chosen": SENTENCES[::-1], "rejected": SENTENCES}
    trainer = trl.DPOTrainer(
        merged,
        args=trl.DPOConfig("output", **QUICK),
        train_dataset=datasets.Dataset.from_dict(pairs),
        processing_class=T.AutoTokenizer.from_pretrained("base"),
        peft_config=peft.LoraConfig(**LORA),
    )
    trainer.train()
    trainer.save_model()
    assert "this DPO run started from the base as it is" in cli("convert", "output", "--out", "alone").out
    assert "DPO run" not in cli("convert", "output", "--base", first, "--out", "out").out
    assert error_from(trainer.model, "out") < 1e-5 < 0.01 < error_from(trainer.model, "alone")


def qlora_on_experts(quantized_experts):
    """Quantizes a mixture of experts with bitsandbytes, as far as each library does. Returns the live model."""
    from bitsandbytes import functional
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    shutil.rmtree(write_chat_model(Path(), "qwen3_moe", "gpt-2", **EXPERTS))
    model = T.AutoModelForCausalLM.from_pretrained("base", quantization_config=loading_in("nf4"), device_map="cpu")
    for layer in model.model.layers:
        for name in ("gate_up_proj", "down_proj") if quantized_experts != "none" else ():
            replace_parameter_4bit(layer.mlp.experts, name, quant_type="nf4")
        if quantized_experts == "experts-and-routers":
            router = layer.mlp.gate.weight
            router.data = functional.dequantize_4bit(*functional.quantize_4bit(router.data, quant_type="nf4"))
    live = peft.get_peft_model(model, peft.LoraConfig(**LORA, init_lora_weights=False))
    live.save_pretrained("adapter")
    return live.train()


@pytest.mark.parametrize(
    ("quantized_experts", "version"), [("none", "5.27.1"), ("experts-and-routers", "4.57.6"), ("experts", "Unsloth")]
)
def test_quantized_experts_follow_from_the_runs_versions_or_are_asked_for(quantized_experts, version, cli):
    live, build = qlora_on_experts(quantized_experts), ("convert", "adapter", "--base-quantization", "nf4")
    assert f"--set quantized_experts={quantized_experts} " in " ".join(cli(*build, code=2).err.split())
    cli(*build, "--set", f"quantized_experts={quantized_experts}", "--out", "stated", *UNVERIFIED)
    if version == "Unsloth":
        edit_json("adapter/adapter_config.json", auto_mapping={"unsloth_fixed": True})
    else:
        Path("adapter/README.md").write_text(f"### Framework versions\n\n- Transformers: {version}\n")
    cli(*build, "--out", "out")
    assert max(error_from(live, "stated"), error_from(live, "out")) < 1e-4


@pytest.mark.parametrize("quantized_experts", ["none", "experts"])
def test_the_recorder_sees_quantized_experts(quantized_experts, cli):
    record(live := qlora_on_experts(quantized_experts), "adapter")
    assert "matches the outputs recorded in training" in cli("convert", "adapter", "--out", "out").out
    assert error_from(live, "out") < 1e-4
