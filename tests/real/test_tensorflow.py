"""Real weights, saved as TensorFlow checkpoints."""

import shutil
import zipfile

import pytest
import torch
import transformers as T
from safetensors.numpy import load_file as load_arrays
from safetensors.torch import load_file

from tests.real.margins import assert_wide_margin
from tests.support.hubs import commits, public_model, remote_hashes
from tests.support.plain import edit_json, editing_tensors, hashes, run_snippets, serving
from tests.support.tf_files import albert_variables, bert_variables, google_t5, pegasus_stand_in, save_checkpoint

MESH = ("--set", "trained_with=mesh-tensorflow")
TEXT = "translate English to German: The Weather is fine, and in 2010, Zoë was 42."


@torch.no_grad()
def assert_same_model(original, auto_class, left_out=()):
    ours, theirs = load_file("out/model.safetensors"), load_file(original / "model.safetensors")
    theirs = {name.replace(".gamma", ".weight").replace(".beta", ".bias"): value for name, value in theirs.items()}
    assert {name for name in theirs.keys() ^ ours.keys() if "embed_tokens" not in name} == set(left_out)
    assert all(torch.equal(value, theirs[name]) for name, value in ours.items())
    outputs = []
    for folder in ("out", original):
        inputs, model = (
            T.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt"),
            auto_class.from_pretrained(folder),
        )
        outputs.append(
            model(**inputs, **({"decoder_input_ids": inputs["input_ids"]} if "t5" in str(original) else {}))[0]
        )
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "half", "left_out"),
    [
        ("google/flan-t5-small", "float16", ()),
        ("google-t5/t5-small", "bfloat16", ["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"]),
    ],
)
def test_t5_round_trip(name, half, left_out, cli, tmp_path, record_property):
    source = google_t5(original := public_model(name), tmp_path / "source")
    assert_wide_margin(cli("convert", source, *MESH, "--out", "out", "--json"), record_property)
    assert_same_model(original, T.AutoModelForSeq2SeqLM, left_out)
    assert_wide_margin(cli("convert", source, *MESH, "--out", "out", "--dtype", half, "--json"), record_property)


def test_bert_round_trip(cli, tmp_path, record_property):
    original, source = public_model("google-bert/bert-base-uncased"), tmp_path / "source"
    save_checkpoint(source / "bert_model.ckpt", bert_variables(load_arrays(original / "model.safetensors")))
    shutil.copyfile(original / "config.json", source / "bert_config.json")
    shutil.copyfile(original / "vocab.txt", source / "vocab.txt")
    assert_wide_margin(cli("convert", source, "--out", "out", "--json"), record_property)
    assert_same_model(original, T.AutoModelForPreTraining)


def test_albert_round_trip(cli, tmp_path, record_property):
    original = shutil.copytree(public_model("albert/albert-base-v2"), tmp_path / "original")
    with editing_tensors(original / "model.safetensors") as tensors:
        # A second bias, all zeros, which transformers 5 would use in place of the trained one.
        assert not tensors.pop("predictions.decoder.bias").any()
    source = tmp_path / "source"
    save_checkpoint(source / "model.ckpt-best", albert_variables(load_arrays(original / "model.safetensors")))
    shutil.copyfile(original / "spiece.model", source / "30k-clean.model")
    shutil.copyfile(original / "config.json", source / "albert_config.json")
    edit_json(source / "albert_config.json", hidden_act="gelu")  # as Google spells its tanh form
    assert_wide_margin(cli("convert", source, "--out", "out", "--json"), record_property)
    assert_same_model(original, T.AutoModelForMaskedLM)
    in_transformers, in_bert4torch = run_snippets("out/README.md", "out")
    expected = in_transformers["model"](**in_bert4torch["inputs"]).logits
    torch.testing.assert_close(in_bert4torch["mlm_logits"], expected, atol=1e-4, rtol=0)
    cli("verify", original, "--source", source)


def test_t5_pegasus_small_from_a_zip_and_from_a_copy(cli, hub, repo, tmp_path, record_property):
    source = pegasus_stand_in(public_model("google/flan-t5-small"), tmp_path / "www" / "chinese_t5_pegasus_small")
    with zipfile.ZipFile(f"{source}.zip", "w") as archive:
        for path in source.iterdir():
            archive.write(path, path.relative_to(source.parent))
    with serving(source.parent) as (url, _):
        recipe = ("t5-pegasus-small", "--set", f"source.url={url}/{source.name}.zip", "--to", repo, "--json")
        assert_wide_margin(cli("publish", *recipe), record_property)
    assert not cli("publish", *recipe, "--source", source).json["built"]
    assert commits(hub, repo) == 1
    cli("pull", repo, "--out", "pulled")
    assert hashes("pulled") == remote_hashes(hub, repo)
    assert len(run_snippets("pulled/README.md")) == 3

    cli("publish", "t5-pegasus-small", "--source", f"{source}.zip")
    assert remote_hashes(hub, "tester/t5-pegasus-small")["model.safetensors"] == hashes("pulled")["model.safetensors"]
    assert "expects" in cli("publish", "t5-pegasus-base", "--source", source, code=2).err
