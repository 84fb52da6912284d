"""Real trl runs on SmolLM2, with the recorder's callback and no flags."""

from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers as T
import trl
from hubtool_record import RecordOutputs
from safetensors.torch import load_file, save_file

from tests.support.hubs import public_model
from tests.support.qlora import loading_in
from tests.support.trained_runs import SENTENCES

TEXT = "Their teacher explained that the tide is caused by the pull of the moon, and asked them to write it down."


def trained(dtype, **loading):
    base = public_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = T.AutoModelForCausalLM.from_pretrained(base, dtype=dtype, device_map="cpu", **loading)
    quick = {"max_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 2e-3, "gradient_checkpointing": False}
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig("output", use_cpu=True, bf16=dtype == torch.bfloat16, report_to="none", **quick),
        train_dataset=datasets.Dataset.from_dict({"text": SENTENCES}),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"]),
        callbacks=[RecordOutputs()],
    )
    trainer.train()
    trainer.save_model()
    return trainer.model.train()


@torch.no_grad()
def divergence(live, release):
    ids = T.AutoTokenizer.from_pretrained(release)(TEXT, return_tensors="pt").input_ids
    released = T.AutoModelForCausalLM.from_pretrained(release, dtype=torch.float32)
    p, q = (model(input_ids=ids).logits.double().log_softmax(-1) for model in (live, released))
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 0.001), (torch.bfloat16, 0.005)])
def test_qlora(dtype, bound, cli, record_property):
    live = trained(dtype, quantization_config=loading_in("nf4", dtype))
    assert cli("publish", "output", "--to", "./release", "--json").json["verification"]["verdict"] == "recorded"
    record_property("KL divergence", found := divergence(live, "release"))
    assert found < bound
    if dtype == torch.float32:
        save_file(load_file("output/_trained_outputs.record"), "without-notes.safetensors")
        Path("without-notes.safetensors").replace("output/_trained_outputs.record")
        assert cli("convert", "output", code=1).err.rstrip().endswith("The outputs match with: --base-quantization nf4")


def test_an_honest_bfloat16_lora_passes(cli):
    trained(torch.bfloat16)
    assert cli("convert", "output", "--json").json["verification"]["verdict"] == "recorded"
