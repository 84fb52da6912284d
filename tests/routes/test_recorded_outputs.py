"""Verification against outputs that were recorded in training, and classes that are not the stock one."""

import json
from pathlib import Path

import pytest
import torch
import transformers as T
from hubtool_record import record
from safetensors.torch import save_file

from tests.support import trained_runs
from tests.support.gguf_files import needs_llama_cpp
from tests.support.peft_cases import BASES
from tests.support.qlora import IDS, advised, error_from, live_model, record_by_hand

NAME = "trained_outputs.safetensors"
ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}


def verdict(cli, *arguments):
    return cli("convert", *arguments, "--out", "out", "--force", "--json").json["verification"]["verdict"]


@pytest.mark.parametrize("format", ["safetensors", pytest.param("gguf", marks=needs_llama_cpp)])
def test_a_setting_that_no_file_holds(format, cli, tmp_path):
    live = live_model(tmp_path, None, rope_parameters=ROPE)
    record_by_hand(live, "adapter")
    error = cli("convert", "adapter", "--format", format, "--out", "out", code=1).err
    assert NAME in error and "--set config.KEY" in error and not Path("out").exists()
    flags = ["--set", "config.rope_parameters.rope_type=linear", "--set", "config.rope_parameters.factor=4.0"]
    assert verdict(cli, "adapter", "--format", format, *flags) == "recorded"
    assert verdict(cli, "adapter", *advised(error, "--set ignore")) == "checkpoint"


def test_notes_supply_such_settings(cli, tmp_path):
    live = live_model(tmp_path, None, rope_parameters=ROPE, rms_norm_eps=1e-4)
    record(live, "adapter")
    assert verdict(cli, "adapter", "--set", "include_adapter=true") == "recorded" and error_from(live, "out") < 1e-5
    manifest = json.loads(Path("out/hubtool.json").read_text())
    assert "_trained_outputs.record" in manifest["sources"]["source"]["files"] and not list(
        Path("out").rglob("*outputs*")
    )
    assert "match those recorded in training" in Path("out/README.md").read_text()
    assert "against the outputs recorded in training" in cli("verify", "out", "--source", "adapter").out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_honest_16_bit_run_passes(dtype, cli, tmp_path):
    record(live_model(tmp_path, None, dtype=dtype), "adapter")
    assert verdict(cli, "adapter") == "recorded"


def test_a_recording_that_quantizing_may_explain_passes_but_is_not_claimed(cli, tmp_path):
    live = live_model(tmp_path, "int8")
    with torch.no_grad():
        save_file({"input.input_ids": IDS, "output.logits": live(input_ids=IDS).logits * 1.1}, f"adapter/{NAME}")
    assert verdict(cli, "adapter", "--base-quantization", "int8") == "checkpoint"


class OwnHead(torch.nn.Module):
    def __init__(self, stock, *, pools):
        super().__init__()
        self.bert, self.classifier, self.pools = stock.bert, stock.classifier, pools

    def forward(self, input_ids):
        states = self.bert(input_ids)
        return self.classifier(states.pooler_output if self.pools else states.last_hidden_state[:, 0])


@pytest.mark.parametrize("pools", [True, False])
def test_ones_own_module(pools, cli):
    torch.manual_seed(0)
    stock = BASES["bert-cls"]()
    stock.config.save_pretrained("base")
    model = OwnHead(stock, pools=pools)
    Path("run").mkdir()
    torch.save(model.state_dict(), "run/last.pt")
    assert "chosen from the tensors' names" in cli("convert", "run/last.pt", "--base", "base").out
    record(model, "run", {"input_ids": IDS % 64})
    if pools:
        assert verdict(cli, "run", "--base", "base") == "recorded"
    else:
        assert "The live model was a OwnHead" in cli("convert", "run/last.pt", "--base", "base", code=1).err


def test_an_image_model(cli):
    import torchvision

    model = torchvision.models.resnet18(num_classes=3)
    torch.save(model.state_dict(), "birds.pth")
    record(model, ".", {"x": torch.randn(2, 3, 32, 32)})
    assert verdict(cli, "birds.pth", "--set", "arch=resnet18") == "recorded"
    model.relu = torch.nn.GELU()
    record(model, ".", {"x": torch.randn(2, 3, 32, 32)})
    assert "_trained_outputs.record" in cli("convert", "birds.pth", "--set", "arch=resnet18", code=1).err


@pytest.mark.parametrize(
    ("tensors", "notes", "cause"),
    [
        ({"input.input_ids": IDS}, None, "needs tensors named"),
        ({"input.input_ids": IDS, "output.logits": torch.zeros(2)}, None, "no floats to compare"),
        ({"input.input_ids": IDS, "output.logits": torch.tensor([torch.nan])}, None, "NaN"),
        ({"input.input_ids": IDS, "output.logits": torch.ones(2)}, "[", "notes that the recorder did not write"),
        ({"input.input_ids": IDS, "output.logits": torch.ones(2)}, '{"format": 2}', "Upgrade hubtool"),
        ({"input.input_ids": IDS, "output.scores": torch.ones(2)}, None, "outputs lack the recorded scores"),
        ({"input.input_ids": IDS + 9999, "output.logits": torch.ones(2)}, None, NAME),
    ],
)
def test_a_recording_that_cannot_be_used(tensors, notes, cause, cli, tmp_path):
    live_model(tmp_path, None)
    save_file(tensors, f"adapter/{NAME}", {"hubtool_record": notes} if notes else None)
    result = cli("convert", "adapter", code=None)
    assert cause in result.err and result.code in (1, 2) and not Path("dist/base-finetune").exists()


def test_a_subclass_is_refused_by_name(cli):
    class MeanBert(T.BertForSequenceClassification):
        pass

    MeanBert(BASES["bert-cls"]().config).save_pretrained("checkpoint")
    error = cli("convert", "checkpoint", code=2).err
    assert "MeanBert" in error and verdict(cli, "checkpoint", *advised(error, "--set config")) == "checkpoint"


def test_untrusted_code_is_refused_and_is_left_out_of_a_stock_release(cli):
    model = BASES["bert-cls"]()
    model.config.auto_map = {"AutoModelForSequenceClassification": "modeling_own.BertForSequenceClassification"}
    model.save_pretrained("checkpoint")
    Path("checkpoint/modeling_own.py").write_text("raise SystemExit('it ran')")
    error = cli("convert", "checkpoint", code=2).err
    assert (
        "--trust-remote-code" in error
        and verdict(cli, "checkpoint", "--set", "config.architectures=BertForSequenceClassification") == "checkpoint"
    )
    assert "auto_map" not in Path("out/config.json").read_text()


def test_colbert_is_refused_by_name(cli, tmp_path):
    import sentence_transformers

    base = trained_runs.save_base(tmp_path / "base", T.BertModel, trained_runs.word_tokenizer())
    sentence_transformers.SentenceTransformer(base, device="cpu").save("model", create_model_card=False)
    settings = Path("model/config_sentence_transformers.json")
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"model_type": "ColBERT"}))
    assert "ColBERT" in cli("convert", "model", code=2).err


def test_recorded_inputs_serve_where_hubtool_can_make_none(cli):
    import hubtool_record

    model = T.LxmertModel(
        T.LxmertConfig(hidden_size=16, num_attention_heads=2, l_layers=1, x_layers=1, r_layers=1, visual_feat_dim=8)
    )
    model.save_pretrained("model")
    message = cli("convert", "model", code=2).err
    assert "cannot generate sample inputs for LxmertModel" in message and "Record outputs" in message
    inputs = {
        "input_ids": torch.randint(99, (1, 5)),
        "visual_feats": torch.randn(1, 3, 8),
        "visual_pos": torch.rand(1, 3, 4),
    }
    cli("convert", "model", "--verify", "load", "--out", "loaded")
    assert "Unverified" in Path("loaded/README.md").read_text(encoding="utf-8")
    hubtool_record.record(model, "model", inputs=inputs)
    assert cli("convert", "model", "--out", "out", "--json").json["verification"]["level"] == "forward"
