"""The settings of training reach the release, and its tokenizer, config and generation config agree."""

from pathlib import Path

import pytest
import torch
import transformers as T

from tests.support.hubs import remote_hashes
from tests.support.peft_cases import lora, make_case
from tests.support.plain import UNVERIFIED, advised_setting, edit_json, hashes, read_json, write_json
from tests.support.tokenizers import CHAT_TEMPLATE, word_tokenizer

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 10000.0}


def test_config_beside_the_adapter_is_the_one_that_was_trained(cli):
    case = make_case("case", "llama", lora(), rope_parameters=dict(YARN), max_position_embeddings=256, use_cache=False)
    cli("convert", case.adapter, "--out", "unsaved")
    flags = [f"--set=config.rope_parameters.{key}={value}" for key, value in YARN.items()]
    cli("convert", case.adapter, "--out", "stated", *flags, "--set", "config.max_position_embeddings=256")
    case.model.config.save_pretrained(case.adapter)
    edit_json(case.adapter / "config.json", quantization_config={"load_in_4bit": True}, _name_or_path="/home/me/base")
    cli("convert", case.adapter, "--out", "out", "--base-quantization", "none")
    assert max(case.error_of("out"), case.error_of("stated")) < 2e-5 < 1e-3 < case.error_of("unsaved")
    config = read_json("out/config.json")
    assert (config["max_position_embeddings"], config["use_cache"]) == (256, True)
    assert not config.keys() & {"quantization_config", "_name_or_path"}
    cli("reproduce", "out", "--source", case.adapter)


def test_config_of_another_model_is_refused(adapter, cli):
    write_json(adapter / "config.json", model_type="gpt2")
    assert "--base" in cli("convert", adapter, *UNVERIFIED, code=2).err


@pytest.fixture
def chat():
    case = make_case("case", "llama", lora())
    word_tokenizer().save_pretrained(case.base)
    return case


@pytest.mark.parametrize("has_generation_config", [True, False])
def test_new_end_token_stops_generation(has_generation_config, chat, cli):
    if not has_generation_config:
        (chat.base / "generation_config.json").unlink()
    word_tokenizer(eos_token="<end>").save_pretrained(chat.adapter)
    cli("convert", chat.adapter, "--out", "out")
    model = T.AutoModelForCausalLM.from_pretrained("out")
    assert (model.generation_config.eos_token_id, model.config.eos_token_id) == ([3, 2], 3)
    assert model.generate(torch.tensor([[5]]), max_new_tokens=4, sequence_bias={(3,): 99.0}).tolist() == [[5, 3]]


def test_template_whose_end_does_not_stop_generation(chat, cli):
    word_tokenizer(chat_template=CHAT_TEMPLATE).save_pretrained(chat.adapter)
    assert "will also stop" in cli("convert", chat.adapter, "--out", "out").err
    assert T.GenerationConfig.from_pretrained("out").eos_token_id == [2, 3]


def test_tokens_beyond_the_embedding(chat, cli):
    word_tokenizer(size=66).save_pretrained(chat.adapter)
    error = cli("convert", chat.adapter, *UNVERIFIED, code=2).err
    assert "w60, w61" in error
    cli("convert", chat.adapter, "--out", "ignored", *advised_setting(error))
    assert len(T.AutoTokenizer.from_pretrained("ignored")) == 64
    word_tokenizer(size=66).save_pretrained(chat.base)
    assert "beyond the model's 64 tokens" in cli("convert", chat.adapter, "--out", "out").err


@torch.no_grad()
def test_pad_id_reaches_a_decoder_classifier(cli):
    head = {"load_as": T.LlamaForSequenceClassification, "pad_token_id": 2}
    case = make_case("case", "llama", lora(task_type="SEQ_CLS"), **head)
    (tokenizer := word_tokenizer(pad_token="</s>")).save_pretrained(case.adapter)
    assert "LABEL_0" in cli("convert", case.adapter, "--out", "out").err
    batch = tokenizer(["w1 w2 w3", "w4"], padding=True, return_tensors="pt")
    torch.testing.assert_close(type(case.model).from_pretrained("out")(**batch).logits, case.model(**batch).logits)
    assert "LABEL_0" not in cli("convert", case.adapter, "--out", "out", "--set", "labels=no,yes", *UNVERIFIED).err


def test_new_ctc_alphabet_and_its_blank(cli):
    head = {"load_as": T.Wav2Vec2ForCTC, "vocab_size": 40, "save": {"save_embedding_layers": False}}
    case = make_case("case", "wav2vec2-pretraining", lora(modules_to_save=["lm_head"]), **head)
    write_json(Path("vocab.json"), **{f"l{number}": number for number in range(38)}, **{"[UNK]": 38, "[PAD]": 39})
    T.Wav2Vec2CTCTokenizer("vocab.json", unk_token="[UNK]", pad_token="[PAD]").save_pretrained(case.adapter)
    edit_json(case.adapter / "adapter_config.json", auto_mapping=None)
    cli("convert", case.adapter, "--out", "out")
    assert case.error_of("out") < 2e-5
    assert [read_json("out/config.json")[key] for key in ("vocab_size", "pad_token_id")] == [40, 39]


def test_whisper_language_that_only_the_tokenizer_knows(cli):
    case = make_case("case", "whisper", lora())
    prompts = [f"<|{name}|>" for name in ("en", "yue", "transcribe", "translate", "notimestamps")]
    tokenizer = word_tokenizer(language="Cantonese", extra_special_tokens=prompts)
    tokenizer.save_pretrained(case.adapter)
    cli("convert", case.adapter, "--out", "out")  # its base's generation config is too old to list the languages
    generation = T.GenerationConfig.from_pretrained("out")
    assert generation.lang_to_id[f"<|{generation.language}|>"] == tokenizer.convert_tokens_to_ids("<|yue|>")
    T.GenerationConfig(language="english").save_pretrained(case.adapter)
    cli("convert", case.adapter, "--out", "out", *advised_setting(cli("convert", case.adapter, code=2).err))
    assert T.GenerationConfig.from_pretrained("out").language == "yue"


def test_own_code_of_a_stock_type_is_refused_until_the_user_says_which(adapter, cli):
    base = adapter.parent / "base"
    (base / "own.py").write_text("import transformers\nclass Model(transformers.LlamaForCausalLM):\n    pass\n")
    edit_json(base / "config.json", auto_map={"AutoModelForCausalLM": "own.Model"})
    assert "--trust-remote-code" in cli("convert", adapter, "--out", "out", code=2).err
    cli("convert", adapter, "--out", "out", "--set", "config.architectures=LlamaForCausalLM")
    assert not Path("out/own.py").exists() and "auto_map" not in read_json("out/config.json")
    trusted = cli("convert", adapter, "--out", "out", "--trust-remote-code", "--json").json
    assert trusted["built"] and "trust_remote_code=True" in trusted["load"]


def test_a_folder_that_only_claims_to_be_the_build_is_not_published(adapter, repo, hub, cli):
    folder = Path(cli("convert", adapter, "--set", f"repo={repo}", *UNVERIFIED, "--json").json["path"])
    honest, files = hashes(folder), read_json(folder / "hubtool.json")["files"]
    (folder / "model.safetensors").write_bytes(b"other")
    files["model.safetensors"] = {"size": 5, "sha256": hashes(folder)["model.safetensors"]}
    edit_json(folder / "hubtool.json", files=files)
    assert cli("publish", adapter, "--to", repo, *UNVERIFIED, "--json").json["built"]
    assert remote_hashes(hub, repo) == honest


def test_a_folder_that_only_claims_to_be_verified_is_built_again(adapter, cli):
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    assert not cli("convert", adapter, "--out", "out", *UNVERIFIED, "--json").json["built"]
    edit_json("out/hubtool.json", verification=read_json("out/hubtool.json")["verification"] | {"checks": ["All."]})
    assert cli("convert", adapter, "--out", "out", *UNVERIFIED, "--json").json["built"]


def test_card_says_that_a_tokenizer_which_does_not_load_is_unverified(cli):
    case = make_case("case", "llama", lora())
    word_tokenizer().save_pretrained(case.adapter)
    tokenizer = case.adapter / "tokenizer.json"
    edit_json(tokenizer, normalizer={"type": "FromALaterVersion"})
    assert "The tokenizer was not checked" in cli("convert", case.adapter, "--out", "out").err
    assert "it did not load, so it is unverified" in Path("out/README.md").read_text("utf-8")
