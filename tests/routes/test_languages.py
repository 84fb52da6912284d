"""A release stops where its chat template ends an answer, and writes the language that it was trained for."""

from pathlib import Path

import pytest
import torch
import transformers as T
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from hubtool.models.whisper_languages import CODES_BY_NAME
from hubtool.recipes.settings import GENERATION_KINDS
from tests.support.chat_models import write_chat_model
from tests.support.peft_cases import lora, make_case
from tests.support.plain import UNVERIFIED, at_a_terminal, edit_json, hashes, read_json
from tests.support.trained_runs import word_tokenizer


def test_the_tables_are_those_of_transformers():
    assert CODES_BY_NAME == TO_LANGUAGE_CODE
    keys = T.GenerationConfig().to_dict().keys() - {"_from_model_config", "transformers_version"}
    assert keys <= GENERATION_KINDS.keys()


@pytest.mark.parametrize("source", ["adapter", "base"])
def test_the_templates_end_token_becomes_a_stop_token(source, cli):
    write_chat_model(Path(), "llama", "gpt-2")
    tokenizer = T.AutoTokenizer.from_pretrained("base")
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(0)
    tokenizer.save_pretrained("base")
    for name in ("config.json", "generation_config.json"):
        edit_json(Path("base", name), eos_token_id=0)
    assert "will also stop at <|im_end|>" in cli("convert", source, "--out", "out").err
    assert T.GenerationConfig.from_pretrained("out").eos_token_id == [0, tokenizer.convert_tokens_to_ids("<|im_end|>")]
    cli("convert", source, "--out", "unverified", *UNVERIFIED)
    assert hashes("unverified")["generation_config.json"] == hashes("out")["generation_config.json"]
    cli("convert", source, "--out", "stated", "--set", "generation.eos_token_id=0")
    assert read_json("stated/generation_config.json")["eos_token_id"] == 0


def translator():
    tokenizer = word_tokenizer(extra_special_tokens=["eng_Latn", "fra_Latn", "deu_Latn"])
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    T.M2M100ForConditionalGeneration(T.M2M100Config(vocab_size=64, d_model=16, **sizes)).save_pretrained("base")
    tokenizer.save_pretrained("base")
    make_case(".", Path("base"), lora(task_type="SEQ_2_SEQ_LM"), load_as=T.M2M100ForConditionalGeneration)
    return tokenizer


@pytest.mark.parametrize("sign", ["tokenizer", "recipe"])
def test_a_translator_starts_with_its_target_language(sign, cli):
    tokenizer, flags = translator(), ("--set", "language=fra_Latn") if sign == "recipe" else ()
    if sign == "tokenizer":
        tokenizer.save_pretrained("adapter")
        edit_json("adapter/tokenizer_config.json", tgt_lang="fra_Latn")
    assert "target language" not in cli("convert", "adapter", "--out", "out", *flags).out
    written = T.AutoModelForSeq2SeqLM.from_pretrained("out").generate(torch.tensor([[5, 6]]), max_new_tokens=2)
    assert tokenizer.convert_ids_to_tokens(int(written[0, 1])) == "fra_Latn"


@pytest.mark.slow
def test_with_no_sign_of_a_language_a_terminal_is_asked_and_a_script_assumes(cli):
    translator()
    build = ("convert", "adapter", "--base-quantization", "none")
    code, shown = at_a_terminal(b"n\n", *build)
    assert code == 2 and "--set language=CODE" in shown
    assert "not trained for one target language" in cli(*build, "--out", "out").out
    assert "assuming" not in cli(*build, "--set", "generation.forced_bos_token_id=null", "--out", "open").out
