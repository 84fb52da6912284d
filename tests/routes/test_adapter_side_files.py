"""What was saved beside an adapter wins over the base's, whichever version of transformers saved each."""

from pathlib import Path

import pytest
import transformers as T
from tokenizers import Tokenizer, models

from tests.support.peft_cases import lora, make_case
from tests.support.plain import UNVERIFIED, edit_json, read_json, write_json


@pytest.fixture
def chat_tune():
    case = make_case("case", "llama", lora())
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["<unk>", "</s>", "<end>", "a"])}, "<unk>"))
    tokenizer = T.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", chat_template="the base's")
    tokenizer.save_pretrained(case.base)
    write_json(case.base / "special_tokens_map.json", eos_token={"content": "</s>"})
    tokenizer.chat_template = None
    tokenizer.save_pretrained(case.adapter)
    return case


def test_base_files_that_agree_are_kept(chat_tune, cli):
    cli("convert", chat_tune.adapter, "--out", "out")
    assert Path("out/special_tokens_map.json").exists() and Path("out/chat_template.jinja").exists()


def test_base_files_do_not_overrule_the_adapters_tokenizer(chat_tune, cli, monkeypatch):
    edit_json(chat_tune.adapter / "tokenizer_config.json", eos_token="<end>", chat_template="trained")
    cli("convert", chat_tune.adapter, "--out", "out")
    tokenizer = T.AutoTokenizer.from_pretrained("out")
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<end>", "trained")
    monkeypatch.setattr("hubtool.models.side_files._conflicting_base_files", lambda *folders: ())
    assert "special tokens" in cli("convert", chat_tune.adapter, code=1).err


def test_labels_and_problem_type(cli):
    head = {"num_labels": 5, "ignore_mismatched_sizes": True, "problem_type": "multi_label_classification"}
    case = make_case("case", "bert-cls", lora("query", task_type="SEQ_CLS"), **head)
    case.model.config.save_pretrained(case.adapter)
    cli("convert", case.adapter, "--out", "out")
    assert read_json("out/config.json")["problem_type"] == "multi_label_classification"


def test_language_model_takes_no_labels(adapter, cli):
    assert "has no labels" in cli("convert", adapter, "--set", "labels=a,b", *UNVERIFIED, code=2).err
