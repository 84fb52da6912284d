"""hubtool-record, in real training runs."""

import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as T
from hubtool_record import RecordOutputs, record
from safetensors.torch import load_file

from hubtool.checkpoints.recording import read_recording
from tests.support.hubs import remote_hashes
from tests.support.older_transformers import run_in_transformers
from tests.support.peft_cases import BASES
from tests.support.plain import ROOT
from tests.support.two_ranks import run_on_two_ranks

NAME = "_trained_outputs.record"
OLD_RUN = """
import peft, transformers as T
from hubtool_record import RecordOutputs
config = T.LlamaConfig(vocab_size=64, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
model = T.LlamaForCausalLM(config)
model.save_pretrained("base")
model = peft.get_peft_model(T.LlamaForCausalLM.from_pretrained("base"), peft.LoraConfig(task_type="CAUSAL_LM"))
arguments = T.TrainingArguments("output", max_steps=2, save_steps=2, learning_rate=0.1, use_cpu=True, report_to="none")
data = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8
T.Trainer(model, arguments, train_dataset=data, callbacks=[RecordOutputs()]).train()
"""


def train(folder, *callbacks, **options):
    T.set_seed(0)
    model = BASES["gpt2"]()  # it has dropout, so a changed mode or random state would change its weights
    arguments = T.TrainingArguments(
        folder, max_steps=4, save_steps=2, use_cpu=True, report_to="none", disable_tqdm=True, **options
    )
    data = [{"input_ids": [5, 6, 7, n], "labels": [5, 6, 7, n]} for n in range(16)]
    trainer = T.Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks))
    trainer.train()
    trainer.save_model()


@pytest.mark.parametrize("bf16", [False, True])
def test_the_callback_records_each_save_and_leaves_training_as_it_was(bf16, cli):
    train("plain", bf16=bf16)
    train("recorded", RecordOutputs(), bf16=bf16)
    assert Path("plain/model.safetensors").read_bytes() == Path("recorded/model.safetensors").read_bytes()
    assert read_recording(Path("recorded", NAME)).notes.compute_dtype == ("bfloat16" if bf16 else "float32")
    for folder in ("recorded/checkpoint-2", "recorded"):
        assert cli("convert", folder, "--out", "out", "--json").json["verification"]["verdict"] == "recorded"


def test_modes_and_random_states_are_kept():
    class Noisy(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.rand(1) + random.random() + np.random.rand()

    model = torch.nn.Sequential(Noisy(2, 2), torch.nn.Dropout().eval())
    draws = []
    for recording in (False, True):
        T.set_seed(0)
        assert not recording or record(model, "out", {"input": torch.ones(1, 2)})
        draws.append((torch.rand(1).item(), random.random(), np.random.rand()))
    assert draws[0] == draws[1] and [module.training for module in model] == [True, False]


def test_a_failure_warns_and_leaves_no_stale_file(caplog):
    model = BASES["vit"]()
    assert record(model, "out", {"pixel_values": torch.ones(1, 3, 8, 8), "labels": [1]})
    assert set(load_file(f"out/{NAME}")) == {"input.pixel_values", "output.logits"}
    assert record(model, "out") is None and "pass one batch as `inputs`" in caplog.text
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize("base", ["t5", "bert-cls"])
def test_it_makes_inputs_for_other_text_models(base, cli):
    model = BASES[base]()
    model.save_pretrained("checkpoint")
    record(model, "checkpoint")
    assert cli("convert", "checkpoint", "--json").json["verification"]["verdict"] == "recorded"


def test_two_ranks_of_fsdp(cli):
    BASES["llama"]().save_pretrained("checkpoint")
    run_on_two_ranks("record", "checkpoint", "checkpoint")
    assert read_recording(Path("checkpoint", NAME)).notes.class_name == "LlamaForCausalLM"
    assert cli("convert", "checkpoint", "--json").json["verification"]["verdict"] == "recorded"


def test_transformers_4_45(cli):
    run_in_transformers("4.45", OLD_RUN)
    report = cli("convert", "output/checkpoint-2", "--json").json["verification"]
    assert report["verdict"] == "recorded" and not report["assumptions"]


def test_it_is_one_module_with_no_dependencies():
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", "site", ROOT / "recorder"], check=True)
    assert sorted(path.name for path in Path("site").iterdir() if path.name != "__pycache__") == [
        "hubtool_record-1.1.0.dist-info",
        "hubtool_record.py",
    ]
    subprocess.run([sys.executable, "-S", "-c", "import hubtool_record"], cwd="site", check=True)


def test_push_to_hub_leaves_the_recording_behind_and_its_notes_hold_no_path(cli, hub, repo):
    import peft

    BASES["gpt2"]().save_pretrained(base := Path("my secret base").absolute())
    model = peft.get_peft_model(T.AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig(task_type="CAUSAL_LM"))
    options = {"max_steps": 2, "learning_rate": 0.1, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = T.TrainingArguments("output", hub_model_id=repo, **options)
    data = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8
    trainer = T.Trainer(model, arguments, train_dataset=data, callbacks=[RecordOutputs()])
    trainer.train()
    trainer.push_to_hub()
    assert "adapter_config.json" in (pushed := remote_hashes(hub, repo)) and not any("outputs" in n for n in pushed)
    assert b"secret" not in Path("output", NAME).read_bytes()
    assert [path.name for path in Path("output").glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert "recorded in training" in cli("convert", "output", "--out", "out").out
    assert "secret" not in Path("out/README.md").read_text()
