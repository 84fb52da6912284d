"""Every setting beside a TensorFlow checkpoint is used, known to be harmless, or refused."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import transformers as T

from tests.support.plain import DATA, UNVERIFIED, edit_json, read_json, tf_case, write_json
from tests.support.tf_files import case_variables, save_checkpoint

CLASSIFIER = DATA / "tf_heads" / "bert_classifier" / "ckpt"
CONFIGS = {"bert": "bert_config.json", "roformer": "bert_config.json", "albert": "albert_config.json"}


def with_config(case, **changes):
    edit_json(tf_case(case) / CONFIGS.get(case, "config.json"), **changes)
    return "checkpoint"


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("bert", "is_decoder", True),
        ("bert", "position_embedding_type", "relative_key"),
        ("bert", "model_type", "roberta"),
        ("bert", "use_relative_position", True),
        ("bert", "directionality", "unidi"),
        ("bert", "strip_accents", False),
        ("bert", "residual_attention_scores", True),
        ("roformer", "model_type", "bert"),
        ("roformer", "rotary_value", True),
        ("albert", "inner_group_num", 2),
        ("mt5", "model_type", "umt5"),
        ("mt5", "dense_act_fn", "gelu_new"),
        ("mt5", "eos_token_id", 1),
        ("mt5", "residual_attention_scores", True),
        ("t5_1_0", "tie_word_embeddings", False),
    ],
)
def test_key_that_may_change_the_model_is_refused_until_it_is_ignored(case, key, value, cli):
    source, way_out = with_config(case, **{key: value}), f"ignore={CONFIGS.get(case, 'config.json')}:{key}"
    assert f"--set {way_out}" in cli("convert", source, *UNVERIFIED, code=2).err
    assert not Path("dist").exists()
    cli("convert", source, "--set", way_out, *UNVERIFIED)


@pytest.mark.parametrize(
    ("case", "file"), [("bert", "bert_config.json"), ("bert", "tokenizer_config.json"), ("mt5", "config.json")]
)
def test_do_lower_case_reaches_the_tokenizer(case, file, cli):
    path = tf_case(case) / file
    write_json(path, **(read_json(path) if path.exists() else {}), do_lower_case=False)
    cli("convert", "checkpoint", "--out", "out")
    tokenizer = T.AutoTokenizer.from_pretrained("out", trust_remote_code=True)
    assert tokenizer("hello Hello")["input_ids"] == [11, 223, 10, 12]


def test_config_that_transformers_saved_lies_beside_googles(cli):
    source = tf_case("bert")
    T.BertConfig(**read_json(source / "bert_config.json")).save_pretrained(source)
    cli("convert", source, *UNVERIFIED)
    edit_json(source / "config.json", hidden_act="relu")
    assert "--set ignore=config.json" in cli("convert", source, *UNVERIFIED, code=2).err
    cli("convert", source, "--out", "out", "--set", "ignore=config.json", *UNVERIFIED)
    assert read_json("out/config.json")["hidden_act"] == "gelu"


def test_recipes_config_reaches_the_release_and_the_reference(cli):
    settings = ("--set", "config.hidden_act=relu", "--set", "config.layer_norm_eps=0.001")
    cli("convert", DATA / "tf" / "bert", "--out", "out", *settings)
    config = read_json("out/config.json")
    assert (config["hidden_act"], config["layer_norm_eps"]) == ("relu", 0.001)
    assert "with_mlm" not in Path("out/README.md").read_text(encoding="utf-8")  # bert4torch's head keeps 1e-12


@pytest.mark.parametrize(
    ("source", "setting", "expected"),
    [
        (CLASSIFIER, "labels=no,yes", "has 3 classes"),
        (CLASSIFIER, "labels=no,yes,no", "entry 3 repeats"),
        (DATA / "tf" / "bert", "labels=no,yes", "has none"),
        (DATA / "tf" / "mt5", "labels=no,yes", "not to T5"),
        (DATA / "tf" / "bert", "trained_with=mesh-tensorflow", "bert4keras or google"),
        (DATA / "tf" / "mt5", "trained_with=google", "bert4keras or mesh-tensorflow"),
    ],
)
def test_recipe_key_that_does_not_fit(source, setting, expected, cli):
    assert expected in cli("convert", source, "--set", setting, *UNVERIFIED, code=2).err


def test_labels_from_the_config(cli):
    assert "--set labels=" in cli("convert", CLASSIFIER, *UNVERIFIED).err
    edit_json(shutil.copytree(CLASSIFIER, Path("ckpt")) / "bert_config.json", id2label={0: "a", 1: "b", 2: "c"})
    cli("convert", "ckpt", "--out", "out", *UNVERIFIED)
    assert read_json("out/config.json")["label2id"] == {"a": 0, "b": 1, "c": 2}
    assert "id2label" in cli("convert", "ckpt", "--set", "labels=c,b,a", *UNVERIFIED, code=2).err


def test_head_that_never_used_the_pooler_is_not_run_classifiers(cli):
    variables = {name: value for name, value in case_variables("bert").items() if not name.startswith("cls/")}
    head = {"output_weights": np.ones((5, 32), "f4"), "output_bias": np.ones(5, "f4")}
    slots = {f"{name}/adam_m": value for name, value in variables.items() if "pooler" not in name}
    save_checkpoint(tf_case("bert") / "bert_model.ckpt", variables | slots | head)
    assert "tags each token" in cli("convert", "checkpoint", *UNVERIFIED, code=2).err
    save_checkpoint("checkpoint/bert_model.ckpt", variables | slots)
    cli("convert", "checkpoint", *UNVERIFIED)


def test_bert_that_was_trained_on_words(cli):
    assert "--set cut_words=true" in cli("convert", DATA / "tf" / "bert", *UNVERIFIED).err
    cli("convert", DATA / "tf" / "bert", "--out", "out", "--set", "cut_words=true", "--set", "trained_with=google")
    by_words = read_json(DATA / "tf" / "roformer" / "expected.json")["tokenizer_cases"][0]
    assert (
        T.AutoTokenizer.from_pretrained("out", trust_remote_code=True)(by_words["text"])["input_ids"] == by_words["ids"]
    )
    assert read_json("out/config.json")["hidden_act"] == "gelu_new"


GIN = """
import mesh_tensorflow.transformer.transformer
epsilon = 1e-06
AdafactorOptimizer.beta1 = 0.0
Bitransformer.decode.beam_size = 4
decoder/DenseReluDense.activation = ['gelu', 'linear']  # gated
decoder/EncDecAttention.relative_attention_type = None
encoder/LayerStack.sublayers_final = \\
    [@transformer.sublayer_rms_norm,
     @transformer.sublayer_dropout]
encoder/SelfAttention.dropout_rate = %dropout_rate
encoder/SelfAttention.relative_attention_type = 'bias_shared'
sublayer_rms_norm.epsilon = %epsilon
run.sequence_length = {'inputs': 512, 'targets': 128}
"""


@pytest.mark.parametrize(
    ("text", "binding"),
    [
        (GIN, None),
        (GIN.replace("1e-06", "1e-05"), "sublayer_rms_norm.epsilon"),
        (GIN + "decoder/Unitransformer.sinusoid_positional_embedding = True", "sinusoid_positional_embedding"),
        (GIN + "encoder/transformer_layers.LocalSelfAttention.radius = 128", "LocalSelfAttention.radius"),
    ],
    ids=["as Google's", "epsilon", "positions", "unknown"],
)
def test_gin_bindings_of_the_model(text, binding, cli):
    (tf_case("t5_1_1") / "config.json").unlink()
    Path("checkpoint/operative_config.gin").write_text(text)
    assert (binding or "mesh-tensorflow") in cli("convert", "checkpoint", *UNVERIFIED, code=2 if binding else 0).err


def with_files(*names):
    for name in names:
        (path := Path("checkpoint", name)).parent.mkdir(exist_ok=True, parents=True)
        path.write_text("{}")


@pytest.mark.parametrize(
    "name",
    ["best_model.weights", "pytorch_model.bin", "best.model", "added_tokens.json", "output/model.ckpt-5.index"],
)
@pytest.mark.parametrize("is_zipped", [False, True])
def test_file_that_may_be_part_of_the_model_stops_the_build(name, is_zipped, cli):
    source = tf_case("bert")
    with_files(name)
    if is_zipped:
        source = shutil.make_archive("download", "zip", base_dir=source)
    refusal, way_out = cli("convert", source, *UNVERIFIED, code=2).err, f"ignore={name.partition('/')[0]}"
    assert name in refusal and f"--set {way_out}" in refusal
    cli("convert", source, "--set", way_out, *UNVERIFIED)


def test_what_run_classifier_leaves_behind_is_harmless(cli):
    shutil.copytree(CLASSIFIER, "checkpoint")
    with_files("graph.pbtxt", "model.ckpt-100.meta", "model.ckpt-0.index", "train.tf_record", "eval_results.txt")
    with_files("test_results.tsv", "events.out.tfevents.1.host", "eval/events.out.tfevents.2.host")
    with_files("export/saved_model.pb", "export/variables/variables.index")
    cli("convert", "checkpoint", "--out", "out", *UNVERIFIED)
    assert len(read_json("out/hubtool.json")["sources"]["source"]["files"]) == 4


def test_release_whose_pins_lack_a_further_config_still_verifies(cli):
    """As every release of hubtool 0.1.0, which read neither that file nor the others."""
    cli("convert", tf_case("bert"), "--out", "out", *UNVERIFIED)
    with_files("tokenizer_config.json", "pytorch_model.bin")
    assert "tokenizer_config.json is not pinned" in cli("verify", "out", "--source", "checkpoint").err
