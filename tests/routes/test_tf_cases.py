"""T5 releases against the outputs of bert4keras itself, in each loader."""

import numpy as np
import pytest
import torch
import transformers as T
from bert4torch.models import build_transformer_model

import hubtool
from hubtool.common.workers import TENSORFLOW
from hubtool.routes.tensorflow.t5.reference import run_t5
from tests.support.plain import DATA, read_json, run_snippets

T5_CASES = ["mt5", "t5_1_1", "t5_1_0"]
TOLERANCE = 1e-4


class Case:
    def __init__(self, name, folder):
        self.source, self.folder = DATA / "tf" / name, folder
        self.arrays, self.facts = np.load(self.source / "expected.npz"), read_json(self.source / "expected.json")
        hubtool.convert(self.source, folder, options=hubtool.Options(max_shard_size="40KB"))
        assert len(list(folder.glob("*.safetensors"))) > 2

    def tensor(self, name):
        return torch.from_numpy(self.arrays[name]).long()

    def bert4torch(self):
        config = str(self.folder / "bert4torch_config.json")
        return build_transformer_model(config_path=config, checkpoint_path=str(self.folder)).eval()

    def assert_logits(self, run, variant):
        """`run` takes the encoder's and the decoder's ids."""
        ids, decoder_ids = self.tensor("input_ids"), self.tensor("decoder_input_ids")
        with torch.no_grad():
            short, long = run(ids, decoder_ids), run(ids[:1], self.tensor("long_decoder_input_ids"))
        gap = np.abs(np.asarray(short) - self.arrays[f"logits_{variant}"])
        assert gap[decoder_ids != 0].max() < TOLERANCE
        gap = np.abs(np.asarray(long)[:, self.arrays["long_positions"]] - self.arrays[f"long_logits_{variant}"])
        assert gap.max() < TOLERANCE


@pytest.fixture(scope="module", params=T5_CASES)
def t5(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp("t5") / "release")


def logits_of(model):
    return lambda ids, decoder_ids: model(ids, attention_mask=ids != 0, decoder_input_ids=decoder_ids).logits


def padded(prompts):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0}


@pytest.mark.parametrize(("trust", "variant"), [(False, "no_cross_bias"), (True, "upstream")])
def test_t5_in_transformers(t5, trust, variant):
    model = T.AutoModelForSeq2SeqLM.from_pretrained(t5.folder, trust_remote_code=trust)
    t5.assert_logits(logits_of(model), variant)
    for use_cache in (True, False):
        rows = model.generate(**padded(t5.facts["prompts"]), max_new_tokens=16, use_cache=use_cache).tolist()
        assert [row[: len(e)] for row, e in zip(rows, t5.facts[f"greedy_{variant}"], strict=True)] == t5.facts[
            f"greedy_{variant}"
        ]


def test_t5_in_bert4torch(t5):
    model = t5.bert4torch()
    t5.assert_logits(lambda ids, decoder_ids: model([[ids], [decoder_ids]])[-1], "no_cross_bias")
    for prompt, expected in zip(t5.facts["prompts"], t5.facts["greedy_no_cross_bias"], strict=True):
        row = expected[:1]
        while len(row) < len(expected):
            row.append(int(model([[torch.tensor([prompt])], [torch.tensor([row])]])[-1][0, -1].argmax()))
        assert row == expected


def test_exact_t5_in_beam_search_and_after_saving(t5, tmp_path):
    model = T.AutoModelForSeq2SeqLM.from_pretrained(t5.folder, trust_remote_code=True)
    cached, plain = (
        model.generate(**padded(t5.facts["prompts"]), num_beams=3, max_new_tokens=10, use_cache=use_cache)
        for use_cache in (True, False)
    )
    assert torch.equal(cached, plain)
    model.save_pretrained(tmp_path / "saved")
    t5.assert_logits(
        logits_of(T.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved", trust_remote_code=True)), "upstream"
    )


@pytest.mark.parametrize(("cross_bias", "variant"), [(False, "no_cross_bias"), (True, "upstream")])
def test_t5_reference_against_bert4keras(t5, cross_bias, variant):
    def run(ids, decoder_ids):
        inputs = {
            "input_ids": ids.numpy(),
            "attention_mask": ids.numpy() != 0,
            "decoder_input_ids": decoder_ids.numpy(),
        }
        runs = TENSORFLOW.call(
            run_t5, t5.source / "model.ckpt", read_json(t5.source / "config.json"), None, "bert4keras", inputs
        )
        return (runs.with_cross_bias if cross_bias else runs.plain).outputs["logits"]

    t5.assert_logits(run, variant)


def test_t5_card_shows_the_exact_way_first(t5):
    exact, stock, in_bert4torch = run_snippets(t5.folder / "README.md", t5.folder)
    t5.assert_logits(logits_of(exact["model"]), "upstream")
    t5.assert_logits(logits_of(stock["model"]), "no_cross_bias")
    t5.assert_logits(
        lambda ids, decoder_ids: in_bert4torch["model"].eval()([[ids], [decoder_ids]])[-1], "no_cross_bias"
    )


def test_t5_tokenizer_gives_upstream_ids_and_text(t5, tmp_path):
    tokenizer = T.AutoTokenizer.from_pretrained(t5.folder, trust_remote_code=True)
    tokenizer.save_pretrained(tmp_path / "saved")
    for loaded in (tokenizer, T.AutoTokenizer.from_pretrained(tmp_path / "saved", trust_remote_code=True)):
        for case in read_json(DATA / "tf" / "tokenizer" / "expected.json")["cases"]:
            assert loaded.tokenize(case["text"]) == case["tokens"][1:-1]
            assert loaded(case["text"])["input_ids"] == case["ids"]
            assert loaded.decode(case["ids"]) == loaded.decode(case["ids"], skip_special_tokens=True) == case["decoded"]
    batch = tokenizer(["今天", "南京市长江大桥你好"], padding=True, truncation=True, max_length=4)
    assert dict(batch) == {
        "input_ids": [[11, 144, 12, 0], [11, 160, 164, 12]],
        "attention_mask": [[1, 1, 1, 0], [1] * 4],
    }
    tokenizer.add_tokens(["<New>"])
    assert tokenizer("今天<New>")["input_ids"] == [11, 144, 300, 12]


def test_t5_tokenizer_fails_without_trust(t5):
    with pytest.raises(ValueError, match=r"instantiate the backend tokenizer|T5PegasusTokenizer"):
        T.AutoTokenizer.from_pretrained(t5.folder, trust_remote_code=False)
    assert not any("hubtool" in path.read_text(encoding="utf-8") for path in t5.folder.glob("*.py"))
