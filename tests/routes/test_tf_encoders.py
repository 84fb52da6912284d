"""BERT's relatives against the outputs of the libraries that trained them, in each loader that a card names."""

import functools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as T
from bert4torch.models import build_transformer_model
from safetensors.numpy import load_file

import hubtool
from hubtool.common.workers import TENSORFLOW
from hubtool.routes.tensorflow.encoder.reference import run_encoder
from tests.support.plain import DATA, ROOT, UNVERIFIED, edit_json, editing_tensors, read_json, run_snippets, tf_case
from tests.support.tf_files import case_variables, save_checkpoint

TOLERANCE = 1e-4
HIDDEN, POOLED, MLM, NSP = "last_hidden_state", "pooler_output", "mlm_logits", "nsp_probs"
# Each case: its family, and the outputs of each loader on its card.
CASES = {
    "bert": ("bert", {"transformers": {HIDDEN, POOLED, MLM, NSP}, "bert4torch": {HIDDEN, POOLED, MLM, NSP}}),
    "albert": ("albert", {"transformers": {HIDDEN, POOLED, MLM, NSP}, "bert4torch": {HIDDEN, POOLED, MLM}}),
    "electra": ("electra", {"transformers": {HIDDEN, "discriminator_logits"}}),
    "electra_no_config": ("electra", {"transformers": {HIDDEN, "discriminator_logits"}}),
    "roformer": ("roformer", {"transformers": {HIDDEN, MLM}, "bert4torch": {HIDDEN, MLM}}),
    "roformer_v2": ("roformer_v2", {"bert4torch": {HIDDEN, MLM}}),
    "simbert": ("simbert", {"transformers": {HIDDEN, MLM}, "bert4torch": {HIDDEN, POOLED, MLM}}),
}
SETTINGS = {"simbert": {"family": "simbert"}, "bert_classifier": {"labels": "bad,fair,good"}}


def source_of(case):
    return DATA / "tf" / case if case in CASES else DATA / "tf_heads" / case / "ckpt"


@pytest.fixture(scope="module")
def release_of(tmp_path_factory):
    @functools.cache
    def convert(case):
        options = hubtool.Options(set=SETTINGS.get(case, {}))
        return hubtool.convert(source_of(case), tmp_path_factory.mktemp(case) / "release", options=options).path

    return convert


def inputs_of(case):
    arrays = np.load(DATA / "tf" / case / "expected.npz")
    ids, segments = (torch.from_numpy(arrays[name]).long() for name in ("input_ids", "token_type_ids"))
    return {"input_ids": ids, "token_type_ids": segments, "attention_mask": (ids != 0).long()}


def assert_as_bert4keras(case, outputs, **changed):
    arrays = {**np.load(DATA / "tf" / case / "expected.npz"), **changed}
    real, positions = arrays["input_ids"] != 0, arrays["mlm_positions"]
    for name, values in outputs.items():
        values = np.asarray(values)
        gap = np.abs((values[:, positions] if name == MLM else values) - arrays[name])
        gap = gap if name in (POOLED, NSP) else gap[real[:, positions] if name == MLM else real]
        assert gap.max() < TOLERANCE, name


def with_probabilities(outputs):
    if "nsp_logits" in outputs:
        outputs[NSP] = torch.as_tensor(outputs.pop("nsp_logits")).softmax(-1)
    return outputs


@torch.no_grad()
def outputs_by_loader(folder, inputs):
    """Follows the card."""
    found = {}
    for snippet in run_snippets(Path(folder, "README.md"), folder):
        model = snippet["model"]
        if "build_transformer_model" in snippet:
            names = [name for name in (HIDDEN, POOLED, MLM, "nsp_logits") if name in snippet]
            results = model([inputs["input_ids"], inputs["token_type_ids"]])
            found["bert4torch"] = dict(zip(names, results if len(names) > 1 else [results], strict=True))
            continue
        outputs = found["transformers"] = dict(T.AutoModel.from_pretrained(folder)(**inputs))
        if type(model).__name__.endswith(("MaskedLM", "PreTraining")):
            outputs[MLM if "MaskedLM" in type(model).__name__ else "discriminator_logits"] = model(**inputs).logits
        if MLM in outputs and model.config.architectures[0].endswith("PreTraining"):
            outputs["nsp_logits"] = T.AutoModelForPreTraining.from_pretrained(folder)(**inputs)[1]
    return {loader: with_probabilities(outputs) for loader, outputs in found.items()}


@pytest.mark.parametrize("case", CASES)
def test_every_loader_on_the_card_matches_bert4keras(case, release_of):
    (family, expected), folder = CASES[case], release_of(case)
    assert read_json(folder / "hubtool.json")["family"] == family
    found = outputs_by_loader(folder, inputs_of(case))
    assert {loader: set(outputs) for loader, outputs in found.items()} == expected
    for outputs in found.values():
        assert_as_bert4keras(case, outputs)
    assert (folder / "config.json").exists() == ("transformers" in expected)
    assert (folder / "bert4torch_config.json").exists() == ("bert4torch" in expected)


@pytest.mark.parametrize("case", CASES)
def test_reference_matches_bert4keras(case):
    source, facts = source_of(case), read_json(source_of(case) / "expected.json")
    config = next((read_json(path) for path in source.glob("*config.json")), {})
    inputs = {name: values.numpy() for name, values in inputs_of(case).items()}
    run = TENSORFLOW.call(run_encoder, source / facts["checkpoint_prefix"], config, CASES[case][0], None, inputs)
    assert with_probabilities(run.outputs).keys() == set().union(*CASES[case][1].values())
    assert_as_bert4keras(case, run.outputs)


@pytest.mark.parametrize("case", CASES)
def test_tokenizer_gives_the_ids_of_bert4keras(case, release_of):
    tokenizer = T.AutoTokenizer.from_pretrained(release_of(case), trust_remote_code=case == "roformer")
    for example in read_json(source_of(case) / "expected.json")["tokenizer_cases"]:
        # bert4keras reads "[MASK]" in a text as plain text. transformers' users need it to be the mask.
        assert (
            tokenizer(example["text"], split_special_tokens="[MASK]" in example["text"])["input_ids"] == example["ids"]
        )
    assert tokenizer("你", "好")["token_type_ids"] == [0, 0, 0, 1, 1]


def test_word_tokenizer_never_falls_back_to_a_stock_one(release_of):
    with pytest.raises(ValueError, match=r"instantiate the backend tokenizer|T5PegasusTokenizer"):
        T.AutoTokenizer.from_pretrained(release_of("roformer"), trust_remote_code=False)


def test_fill_mask_pipeline(release_of):
    assert len(T.pipeline("fill-mask", model=str(release_of("bert")))("你[MASK]")) == 5


@pytest.mark.parametrize("case", ["bert_classifier", "bert_squad"])
@torch.no_grad()
def test_fine_tuned_head_is_the_stock_task_class(case, release_of):
    expected = load_file(DATA / "tf_heads" / case / "expected.safetensors")
    [snippet] = run_snippets(release_of(case) / "README.md", release_of(case))
    model, report = getattr(T, read_json(DATA / "tf_heads" / case / "case.json")["auto_class"]).from_pretrained(
        release_of(case), output_loading_info=True
    )
    assert type(snippet["model"]) is type(model)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    result = model(torch.from_numpy(expected["input.input_ids"]))
    logits = result.logits if "logits" in result else torch.stack([result.start_logits, result.end_logits], -1)
    assert np.abs(logits.numpy() - expected["logits"]).max() < TOLERANCE
    if case == "bert_classifier":
        assert model.config.id2label == {0: "bad", 1: "fair", 2: "good"}


def transposing(name):
    def plant(folder):
        with editing_tensors(folder / "model.safetensors") as tensors:
            tensors[name] = tensors[name].T if len(set(tensors[name].shape)) == 1 else tensors[name][::-1]

    return plant


def stating(file, **changes):
    return lambda folder: edit_json(folder / file, **changes)


def keeping_case(folder):
    normalizer = read_json(folder / "tokenizer.json")["normalizer"]
    edit_json(folder / "tokenizer.json", normalizer=normalizer | {"lowercase": False})


def without_word_tokenizer(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer", auto_map={})


CONFIG, B4T = "config.json", "bert4torch_config.json"
FAULTS = {
    "ALBERT a layer short": ("albert", stating(CONFIG, num_hidden_layers=2), "transformers"),
    "ALBERT's order head": ("albert", transposing("sop_classifier.classifier.weight"), "nsp_logits"),
    "ELECTRA's head": ("electra", transposing("discriminator_predictions.dense.weight"), "discriminator_logits"),
    "ELECTRA's heads guessed": ("electra_no_config", stating(CONFIG, num_attention_heads=4), "transformers"),
    "RoFormer turning its values": ("roformer", stating(CONFIG, rotary_value=True), "transformers"),
    "RoFormer by characters": ("roformer", without_word_tokenizer, "token ids"),
    "RoFormer v2 with a layer norm": ("roformer_v2", stating(B4T, layer_norm_mode="default"), "bert4torch"),
    "RoFormer v2 keeping case": ("roformer_v2", keeping_case, "token ids"),
    "RoFormer v2 with no config": ("roformer_v2", lambda folder: (folder / B4T).unlink(), B4T),
    "SimBERT's pooler": ("simbert", transposing("electra.pooler.dense.weight"), "bert4torch pooler_output"),
    "SimBERT's names unmapped": ("simbert", stating(B4T, mapping=None), "bert4torch needs"),
    "BERT as a decoder": ("bert", stating(CONFIG, is_decoder=True), "is_decoder"),
    "BERT's positions": ("bert", stating(CONFIG, position_embedding_type="relative_key"), "position_embedding_type"),
    "labels reversed": ("bert_classifier", stating(CONFIG, id2label={0: "good", 1: "fair", 2: "bad"}), "labels"),
    "a sigmoid": ("bert_classifier", stating(CONFIG, problem_type="multi_label_classification"), "is_multi_label"),
    "a small vocabulary keeping case": ("bert_classifier", keeping_case, "token ids"),
    "start and end swapped": ("bert_squad", transposing("qa_outputs.weight"), "span_logits"),
}


def verify_as_another_tools(cli, case, code):
    Path("copy/hubtool.json").unlink(missing_ok=True)
    settings = [word for key, value in SETTINGS.get(case, {}).items() for word in ("--set", f"{key}={value}")]
    return cli("verify", "copy", "--source", source_of(case), *settings, code=code)


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_rejected(fault, release_of, cli):
    case, plant, expected = FAULTS[fault]
    plant(Path(shutil.copytree(release_of(case), "copy")))
    assert expected in verify_as_another_tools(cli, case, code=1).err


@pytest.mark.parametrize("auto_class", [T.AutoModel, T.AutoModelForMaskedLM])
def test_right_conversion_by_transformers_passes(auto_class, release_of, cli):
    auto_class.from_pretrained(release_of("albert")).save_pretrained("copy")
    T.BertTokenizer(str(source_of("albert") / "vocab.txt")).save_pretrained("copy")
    assert "nsp_logits" in verify_as_another_tools(cli, "albert", code=0).err


def test_verification_runs_bert4torch_on_sharded_and_rounded_weights(cli):
    """It fails if bert4torch changes the private method that `loaders/bert4torch.py` replaces."""
    flags = ("--dtype", "bfloat16", "--max-shard-size", "20KB")
    cli("convert", source_of("roformer_v2"), "--out", "out", *flags)
    assert read_json("out/hubtool.json")["verification"]["loaders"] == ["bert4torch"]
    assert "did not run bert4torch" not in Path("out/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("case", "name"), [("nezha", "NEZHA"), ("gau_alpha", "GAU")])
@pytest.mark.parametrize("flags", [(), ("--set", "family=roformer")])
def test_refused_by_name(case, name, flags, cli):
    assert f"No stock loader computes {name}" in cli("convert", DATA / "tf" / case, *flags, *UNVERIFIED, code=2).err


def test_two_families_fit_and_the_user_chooses(cli):
    asked = cli("convert", source_of("simbert"), code=2).err
    assert "--set family=small_roberta or --set family=simbert" in asked
    cli("convert", source_of("simbert"), "--out", "out", "--set", "family=small_roberta")
    with_tanh = np.tanh(np.load(source_of("simbert") / "expected.npz")[POOLED])
    assert_as_bert4keras(
        "simbert", outputs_by_loader("out", inputs_of("simbert"))["bert4torch"], pooler_output=with_tanh
    )
    assert "is a bert or simbert checkpoint" in cli("convert", source_of("bert"), "--set", "family=albert", code=2).err


@torch.no_grad()
def test_simbert_as_a_generator_in_bert4torch(release_of):
    folder, inputs = release_of("simbert"), inputs_of("simbert")
    paths = {"config_path": str(folder / B4T), "checkpoint_path": str(folder)}
    model = build_transformer_model(**paths, application="unilm", with_mlm=True).eval()
    expected = np.load(source_of("simbert") / "expected.npz")["mlm_logits_unilm"]
    logits = model([inputs["input_ids"], inputs["token_type_ids"]])[-1]
    assert_as_bert4keras("simbert", {MLM: logits}, mlm_logits=expected)


def test_simbert_base_looks_like_bert(cli):
    assert "--set family=simbert" in cli("convert", source_of("bert"), *UNVERIFIED).err
    cli("convert", source_of("bert"), "--out", "out", "--set", "family=simbert")
    found = outputs_by_loader("out", inputs_of("bert"))
    assert POOLED not in found["transformers"]
    assert_as_bert4keras("bert", found["transformers"])
    assert_as_bert4keras("bert", {POOLED: found["bert4torch"][POOLED].tanh()})


def test_roformer_without_a_config_could_be_nezha(cli):
    (tf_case("roformer") / "bert_config.json").unlink()
    assert "nezha" in cli("convert", "checkpoint", code=2).err
    settings = ("--set", "family=roformer", "--set", "shapes.num_attention_heads=4", "--set", "cut_words=false")
    cli("convert", "checkpoint", "--out", "out", *settings)
    by_characters = read_json(source_of("bert") / "expected.json")["tokenizer_cases"][0]
    assert T.AutoTokenizer.from_pretrained("out")(by_characters["text"])["input_ids"] == by_characters["ids"]


def test_roformer_with_a_pooler_could_be_roformer_sim(cli):
    pooler = {name: value for name, value in case_variables("bert").items() if "pooler" in name}
    save_checkpoint(tf_case("roformer") / "bert_model.ckpt", case_variables("roformer") | pooler)
    assert "--set family=roformer_sim" in cli("convert", "checkpoint", code=2).err
    cli("convert", "checkpoint", "--out", "out", "--set", "family=roformer_sim")
    first = np.load(source_of("roformer") / "expected.npz")[HIDDEN][:, 0]
    linear = first @ pooler["bert/pooler/dense/kernel"] + pooler["bert/pooler/dense/bias"]
    assert_as_bert4keras(
        "roformer", outputs_by_loader("out", inputs_of("roformer"))["bert4torch"], pooler_output=linear
    )


@pytest.mark.parametrize(("trainer", "activation"), [("google", "gelu_new"), ("bert4keras", "gelu")])
def test_trained_with_decides_alberts_gelu(trainer, activation, cli):
    edit_json(tf_case("albert") / "albert_config.json", hidden_act="gelu")
    assert f"--set trained_with={trainer}" in cli("convert", "checkpoint", code=2).err
    cli("convert", "checkpoint", "--out", "out", "--set", f"trained_with={trainer}")
    assert read_json("out/config.json")["hidden_act"] == read_json(f"out/{B4T}")["hidden_act"] == activation


def test_guide_quotes_the_code_as_it_is():
    files = [*(ROOT / "hubtool/routes/tensorflow/encoder").glob("*.py"), Path(__file__)]
    code = " ".join("".join(path.read_text(encoding="utf-8") for path in files).split())
    quoted = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/reference/adding-a-family.md").read_text(encoding="utf-8"), re.S
    )
    assert quoted and [block for block in quoted if " ".join(block.split()) not in code] == []
