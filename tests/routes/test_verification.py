"""Verification rejects planted faults, and accepts other tools' right conversions."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import peft
import pytest
import torch
import transformers as T
from safetensors.numpy import load_file

import hubtool
from hubtool.checkpoints.weights import read_folder
from hubtool.formats.safetensors.exporter import SafetensorsExporter
from hubtool.routes.adapter.merging import methods
from hubtool.routes.tensorflow.t5 import table
from hubtool.tensors.ops import same_values
from tests.support.hubs import commits
from tests.support.peft_cases import lora, make_case, save_base
from tests.support.plain import DATA, edit_json, editing_tensors, flip_last_byte, hashes, read_json, write_json
from tests.support.tokenizers import CHAT_TEMPLATE, word_tokenizer
from tests.support.vision_cases import saved


def experts_case(folder):
    """Of 128 experts, the verifier's inputs reach only some."""
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = T.MixtralConfig(
        **sizes, vocab_size=64, num_hidden_layers=1, num_local_experts=128, num_experts_per_tok=1, sliding_window=1024
    )
    model = T.MixtralForCausalLM(config)
    model.model.layers[0].mlp.gate.weight.data[100] = 0  # this one is never the best
    model.save_pretrained(folder / "base")
    return make_case(folder, folder / "base", lora(), load_as=T.MixtralForCausalLM).adapter


def chat_case(folder):
    case = make_case(folder, "llama", lora())
    word_tokenizer(eos_token="<end>", chat_template=CHAT_TEMPLATE).save_pretrained(case.adapter)
    return case.adapter


def classifier_case(folder):
    case = make_case(folder, "bert-cls", lora("query", task_type="SEQ_CLS"), id2label={0: "bad", 1: "good"})
    case.model.config.save_pretrained(case.adapter)
    return case.adapter


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    """By name: a source, and a right conversion of it."""
    root = tmp_path_factory.mktemp("right")
    saved(root / "resnet.pth", "resnet18", num_classes=10)
    targets = lora("q_proj", "k_proj", "v_proj", "fc1")
    sources = {
        "t5": (DATA / "tf" / "mt5", {}),
        "t5 sharded": (DATA / "tf" / "mt5", {"max_shard_size": "60KB"}),
        "t5 bfloat16": (DATA / "tf" / "mt5", {"dtype": "bfloat16"}),
        "bert": (DATA / "tf" / "bert", {}),
        "lora": (make_case(root / "a", "whisper", targets).adapter, {}),
        "lora bfloat16": (root / "a" / "adapter", {"dtype": "bfloat16"}),
        "faint lora": (make_case(root / "b", "whisper", targets, strength=1e-4).adapter, {}),
        "faint in 16 bits": (
            make_case(root / "i", "llama", lora("up_proj", "down_proj"), dtype=torch.bfloat16, strength=5e-4).adapter,
            {},
        ),
        "tied": (make_case(root / "c", "llama-tied", lora("q_proj", "lm_head")).adapter, {}),
        "added tokens": (
            make_case(root / "d", "llama", lora(modules_to_save=["embed_tokens", "lm_head"]), resize=68).adapter,
            {},
        ),
        "experts": (experts_case(root / "e"), {}),
        "chat": (chat_case(root / "f"), {}),
        "classifier": (classifier_case(root / "g"), {}),
        "pictures": (make_case(root / "h", "llava", lora()).adapter, {}),
        "resnet": (root / "resnet.pth", {"set": {"arch": "resnet18"}}),
    }
    return {
        name: (source, hubtool.convert(source, root / name, options=hubtool.Options(**options)).path)
        for name, (source, options) in sources.items()
    }


def changing(name, change):
    def plant(folder, source):
        with editing_tensors(folder / "model.safetensors") as tensors:
            tensors[name] = change(tensors[name])

    return plant


def swapping(first, second):
    def plant(folder, source):
        with editing_tensors(folder / "model.safetensors") as tensors:
            tensors[first], tensors[second] = tensors[second], tensors[first]

    return plant


def removing(name, **config):
    def plant(folder, source):
        with editing_tensors(folder / "model.safetensors") as tensors:
            del tensors[name]
        edit_json(folder / "config.json", **config)

    return plant


def scaling_delta(pattern, factor):
    def plant(folder, source):
        base = load_file(source.parent / "base" / "model.safetensors")
        with editing_tensors(folder / "model.safetensors") as tensors:
            for name in filter(re.compile(pattern).search, base):
                delta = tensors[name].astype(np.float32) - base[name].astype(np.float32)
                tensors[name] = (base[name].astype(np.float32) + factor * delta).astype(tensors[name].dtype)

    return plant


def stating(file="config.json", **changes):
    return lambda folder, source: edit_json(folder / file, **changes)


def preprocessing(**changes):
    return lambda folder, source: edit_json(
        folder / "config.json", pretrained_cfg=read_json(folder / "config.json")["pretrained_cfg"] | changes
    )


def in_last_row(change):
    return lambda values: np.concatenate([values[:-1], change(values[-1:])]).astype(values.dtype)


def shifting_the_vocabulary(folder, source):
    (folder / "vocab.txt").write_bytes((folder / "vocab.txt").read_bytes().replace(b"[unused1]\n", b""))


def rounding_to_nearest(folder, source):
    base = T.AutoModelForCausalLM.from_pretrained(source.parent / "base", dtype=torch.float32)
    peft.PeftModel.from_pretrained(base, source).merge_and_unload().bfloat16().save_pretrained(folder)


ATTENTION = "encoder.block.1.layer.0.SelfAttention"
BUCKETS = "{}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
QUERY = "bert.encoder.layer.1.attention.self.query.weight"
UNREACHED_EXPERT = "model.layers.0.block_sparse_moe.experts.100.w1.weight"
FAULTS = {
    "missed transpose of a square matrix": ("bert", changing(QUERY, np.transpose), "encoder.layer.1"),
    "k and v swapped": ("t5", swapping(f"{ATTENTION}.k.weight", f"{ATTENTION}.v.weight"), "differs is encoder.block.1"),
    "wrong epsilon": ("t5", stating(layer_norm_epsilon=1e-5), "layer_norm_epsilon"),
    "wrong epsilon in BERT": ("bert", stating(layer_norm_eps=1e-5), "layer_norm_eps"),
    "wrong activation": ("t5", stating(dense_act_fn="gelu_new"), "dense_act_fn"),
    "wrong activation in BERT": ("bert", stating(hidden_act="gelu_new"), "hidden_act"),
    "wrong number of heads": ("bert", stating(num_attention_heads=2), "num_attention_heads"),
    "1% scale on the head": ("t5", changing("lm_head.weight", lambda w: w * 1.01), "lm_head.weight"),
    "last encoder bucket": (
        "t5",
        changing(BUCKETS.format("encoder"), in_last_row(lambda row: row + 0.1)),
        "relative_attention_bias",
    ),
    "last decoder bucket": (
        "t5",
        changing(BUCKETS.format("decoder"), in_last_row(lambda row: row + 0.1)),
        "decoder.block.0",
    ),
    "next-sentence head": ("bert", changing("cls.seq_relationship.weight", np.flipud), "nsp_logits"),
    "T5 head dropped": ("t5", removing("lm_head.weight"), "lm_head.weight"),
    "a layer too few": ("t5", stating(num_layers=1), "no use for"),
    "NaN": ("t5", changing("shared.weight", in_last_row(lambda row: row * np.nan)), "NaN"),
    "wrong start token": ("t5", stating("generation_config.json", decoder_start_token_id=0), "decoder_start_token_id"),
    "shifted vocabulary": ("t5", shifting_the_vocabulary, "vocabulary"),
    "missing shard": ("t5 sharded", lambda folder, source: min(folder.glob("*.safetensors")).unlink(), "model-00001"),
    "16-bit head 1% off": (
        "t5 bfloat16",
        changing("lm_head.weight", lambda w: (w * 1.01).astype(ml_dtypes.bfloat16)),
        "lm_head",
    ),
    "16-bit with a wrong config": ("t5 bfloat16", stating(dense_act_fn="gelu_new"), "dense_act_fn"),
    "one module skipped": ("lora", scaling_delta(r"decoder.layers.0.self_attn.k_proj", 0), "self_attn.k_proj"),
    "delta 10% off": ("lora", scaling_delta("", 1.1), "layers differ"),
    "16-bit delta 10% off": ("lora bfloat16", scaling_delta("fc1.weight", 1.1), "fc1.weight"),
    "faint module skipped": ("faint lora", scaling_delta(r"decoder.layers.0.self_attn.k_proj", 0), "self_attn.k_proj"),
    "faint delta 10% off": ("faint lora", scaling_delta("", 1.1), "layers differ"),
    "rounded to nearest": ("faint in 16 bits", rounding_to_nearest, "Verification failed"),
    "faint module skipped in 16 bits": ("faint in 16 bits", scaling_delta(r"layers.0.mlp.down_proj", 0), "down_proj"),
    "untouched tensor changed": ("lora", changing("model.decoder.layers.0.fc2.weight", lambda w: w * 1.01), "fc2"),
    "head tied again": ("tied", removing("lm_head.weight", tie_word_embeddings=True), "lm_head"),
    "added token lost": (
        "added tokens",
        changing("model.embed_tokens.weight", in_last_row(np.zeros_like)),
        "embed_tokens",
    ),
    "an expert that no input reaches": ("experts", changing(UNREACHED_EXPERT, np.zeros_like), "experts.gate_up_proj"),
    "a window that no input fills": ("experts", stating(sliding_window=64), "sliding_window is 64, not 1024"),
    "labels reversed": ("classifier", stating(id2label={"0": "good", "1": "bad"}), "id2label.0"),
    "stop token lost": ("chat", stating("generation_config.json", eos_token_id=2), "stop tokens"),
    "another chat template": ("chat", lambda folder, _: (folder / "chat_template.jinja").write_text("x"), "template"),
    "another way to cut text": ("chat", stating("tokenizer.json", pre_tokenizer=None), "token ids"),
    "another picture feature": ("pictures", stating(vision_feature_layer=-1), "logits"),
    "batch-norm statistics reset": (
        "resnet",
        changing("layer2.0.bn1.running_var", np.ones_like),
        "differs is layer2.0",
    ),
    "wrong image mean": ("resnet", preprocessing(mean=[0.5, 0.5, 0.5]), "preprocessing differs"),
    "wrong interpolation": ("resnet", preprocessing(interpolation="bicubic"), "preprocessing differs"),
    "wrong crop": ("resnet", preprocessing(crop_pct=0.9), "preprocessing differs"),
}


# The files then agree with the plan, so the error can name only what the original model shows.
BLAMED_IN_OUR_OWN_BUILD = {
    "1% scale on the head": "such as in the head",
    "16-bit head 1% off": "such as in the head",
    "last encoder bucket": "first layer that differs is encoder.block.0",
    "16-bit delta 10% off": "model.encoder.layers.0.fc1",
    "wrong epsilon in BERT": "first layer that differs is encoder.layer.0",
    "wrong activation": "first layer that differs is encoder.block.0",
    "wrong activation in BERT": "first layer that differs is encoder.layer.0",
    "wrong number of heads": "first layer that differs is encoder.layer.0",
    "16-bit with a wrong config": "first layer that differs is encoder.block.0",
}


def foreign_copy(release):
    return Path(shutil.copytree(release, "foreign", ignore=shutil.ignore_patterns("hubtool.json")))


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_rejected(fault, right, cli, record_property):
    kind, plant, blamed = FAULTS[fault]
    source, release = right[kind]
    plant(folder := foreign_copy(release), source)
    error = cli("verify", folder, "--source", source, "--json", code=1).json["error"]
    assert blamed in error
    record_property("verification", error)


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_planted_in_our_own_build_is_rejected(fault, right, cli, monkeypatch):
    """The plan itself is made wrong, so that only the reference model can tell."""
    kind, plant, blamed = FAULTS[fault]
    source, release = right[kind]
    plant(folder := foreign_copy(release), source)
    make_format, verify_artifact = SafetensorsExporter.__init__, SafetensorsExporter.verify

    def with_a_wrong_plan(output, plan, *others):
        files = {name: (folder / name).read_bytes() for name in plan.files}
        planted, honest = read_folder(folder), read_folder(release)
        changed = {name: tensor for name, tensor in planted.items() if not same_values(tensor, honest[name])}
        tensors = {name: changed.get(name, plan.tensors[name]) for name in planted}
        make_format(output, replace(plan, tensors=tensors, files=files, source_tensors=(), before_merge={}), *others)

    def losing_a_shard(output, verifier, stored):
        min(stored.folder.glob("*.safetensors")).unlink()
        return verify_artifact(output, verifier, stored)

    if fault == "missing shard":
        monkeypatch.setattr(SafetensorsExporter, "verify", losing_a_shard)
    else:
        monkeypatch.setattr(SafetensorsExporter, "__init__", with_a_wrong_plan)
    settings = [f"--set={key}={value}" for key, value in read_json(release / "hubtool.json")["recipe"].items()]
    error = cli("convert", source, "--out", "out", *settings, code=1).err
    assert BLAMED_IN_OUR_OWN_BUILD.get(fault, blamed) in error and not Path("out").exists()


def test_the_same_folders_pass_with_no_fault(right, cli):
    for source, release in right.values():
        assert cli("verify", foreign_copy(release), "--source", source, "--json").json["verification"]["measures"]
        shutil.rmtree("foreign")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("targets", "code"), [(["q_proj"], 0), (["q_proj", "lm_head"], 1)])
def test_pefts_own_merge_is_right_but_for_a_tied_head(targets, code, dtype, cli, tmp_path):
    case = make_case(tmp_path, "llama-tied", lora(*targets), dtype=dtype, save={"save_embedding_layers": False})
    base = T.AutoModelForCausalLM.from_pretrained(case.base, dtype=dtype)
    merged = peft.PeftModel.from_pretrained(base, case.adapter).merge_and_unload()
    merged.save_pretrained("merged")
    result = cli("verify", "merged", "--source", case.adapter, code=code)
    assert ("Passed" in result.out) == (code == 0)


def test_a_fault_in_a_table_is_neither_kept_nor_published(cli, hub, repo, monkeypatch):
    source = DATA / "tf" / "t5_1_0"
    cli("convert", source, "--out", "out")
    before, rows = hashes("out"), table.rows
    monkeypatch.setattr(
        table,
        "rows",
        lambda *a, **k: (r._replace(transposed=False) if r.variable.endswith("/o") else r for r in rows(*a, **k)),
    )
    error = cli("convert", source, "--out", "out", "--force", code=1).err
    assert "tolerance of 5e-05" in error and "encoder.block.0" in error
    cli("publish", source, "--to", repo, code=1)
    assert hashes("out") == before and list(Path().iterdir()) == [Path("out")] and commits(hub, repo) == 0


def test_a_fault_in_a_merge_rule_fails_in_16_bits_too(adapter, cli, monkeypatch):
    rule = methods.METHODS["LORA"]
    monkeypatch.setitem(
        methods.METHODS, "LORA", replace(rule, update=lambda *a: replace(u := rule.update(*a), scale=u.scale * 1.1))
    )
    assert "q_proj" in cli("convert", adapter, "--dtype", "bfloat16", code=1).err


def test_verify_checks_hashes_then_the_source(right, cli):
    source, release = right["lora"]
    assert cli("verify", release, "--source", source, "--json").json["hashes_checked"] == 4
    assert "--source" in cli("verify", release, "--json").json["not_checked"]
    assert "that the release was built from" in cli("verify", release, "--source", right["faint lora"][0], code=1).err
    flip_last_byte(shutil.copytree(release, "copy") + "/model.safetensors")
    assert "model.safetensors does not match" in cli("verify", "copy", "--source", source, code=1).err


@pytest.mark.parametrize("file", ["modeling_t5_bert4keras.py", "tokenization_t5_pegasus.py"])
def test_edited_code_runs_only_on_request(file, right, cli, tmp_path):
    source, release = right["t5"]
    with (foreign_copy(release) / file).open("a") as code:
        code.write(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    assert "--trust-remote-code" in cli("verify", "foreign", "--source", source, code=2).err
    assert not (tmp_path / "ran").exists()
    cli("verify", "foreign", "--source", source, "--trust-remote-code")
    assert (tmp_path / "ran").exists()


def test_too_little_memory_names_the_load_level(adapter, cli, monkeypatch):
    monkeypatch.setenv("HUBTOOL_MEMORY", "1GB")
    result = cli("convert", adapter, code=2)
    assert "--verify load" in result.err and "Writing" not in result.err
    cli("convert", adapter, "--verify", "load", "--out", "out")
    changing("model.norm.weight", lambda w: w[:-1])(folder := foreign_copy("out"), adapter)
    assert "model.norm.weight" in cli("verify", folder, "--source", adapter, "--verify", "load", code=1).err


def test_inspect_and_diff_read_every_format(right, cli):
    listed = cli("inspect", DATA / "tf" / "mt5", "--json").json
    assert {"name": "decoder/logits/kernel", "shape": [32, 300], "dtype": "float32"} in listed["tensors"]
    assert cli("inspect", right["t5 sharded"][1], "--json").json["parameters"] == listed["parameters"]
    source, release = right["resnet"]
    assert cli("diff", source, release).out == "No differences in 122 tensors\n"
    found = cli("diff", DATA / "tf" / "mt5", DATA / "tf" / "t5_1_1", "--json", code=1).json
    assert "encoder/rms_norm/scale" in found["removed"] and "shared/embedding" in [c["name"] for c in found["changed"]]


@pytest.mark.parametrize(
    ("processor", "trained", "released", "code"),
    [
        ("ViT", {"height": 8, "width": 16}, {"height": 16, "width": 8}, 1),
        ("CLIP", {"shortest_edge": 8}, {"height": 8, "width": 8}, 1),
        ("CLIP", {"shortest_edge": 8}, {"shortest_edge": 8, "longest_edge": 8}, 1),
        ("CLIP", 8, {"height": 8, "width": 8}, 1),
        ("CLIP", 8, {"shortest_edge": 8}, 0),
        ("ViT", 8, {"height": 8, "width": 8}, 0),
    ],
)
def test_picture_sizes_are_compared_side_by_side(processor, trained, released, code, cli):
    save_base(Path("source"), "vit")
    shutil.copytree("source", "foreign")
    for folder, size in (("source", trained), ("foreign", released)):
        stated = {"image_processor_type": f"{processor}ImageProcessor", "size": size}
        write_json(Path(folder, "preprocessor_config.json"), **stated)
    assert ("preprocessing: size" in cli("verify", "foreign", "--source", "source", code=code).err) == bool(code)
