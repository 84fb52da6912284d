"""bert4torch_config.json for PyTorch sources. The card's snippet in bert4torch must give what transformers gives."""

import shutil
from pathlib import Path

import pytest
import torch
import transformers as T

from tests.routes.test_gguf import LLAMA3_ROPE
from tests.support.chat_models import make_tokenizer, merged, write_chat_model
from tests.support.peft_cases import BASES
from tests.support.plain import advised_setting, edit_json, read_json, run_snippets
from tests.support.tf_files import save_checkpoint, t5_variables

ASKED = ("--set", "bert4torch=true", "--out", "out")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 640, "initializer_range": 0.3, "max_position_embeddings": 64}
T5 = {
    "vocab_size": 640,
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 48,
    "num_layers": 2,
    "num_heads": 2,
    "decoder_start_token_id": 0,
}


def gated_t5():
    model = T.T5ForConditionalGeneration(T.T5Config(**T5, feed_forward_proj="gated-gelu"))
    model.config.scale_decoder_outputs, model.lm_head.weight = False, torch.nn.Parameter(torch.randn(640, 32))
    return model


MODELS = {
    "bert": lambda: T.BertForPreTraining(T.BertConfig(**TEXT)),
    "bare bert": lambda: T.BertModel(T.BertConfig(**TEXT)),
    "roberta": lambda: T.RobertaForMaskedLM(T.RobertaConfig(**TEXT)),
    "roberta as published": lambda: T.RobertaModel(T.RobertaConfig(**TEXT, layer_norm_eps=1e-5, type_vocab_size=1)),
    "t5": lambda: T.T5ForConditionalGeneration(T.T5Config(**T5)),
    "gated t5": gated_t5,
    "gpt2": lambda: T.GPT2LMHeadModel(
        T.GPT2Config(vocab_size=640, n_embd=32, n_layer=2, n_head=2, initializer_range=0.3)
    ),
}


def save(model, folder="model"):
    model.save_pretrained(folder)
    make_tokenizer("gpt-2").save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def assert_snippet_matches(model):
    card = Path("out/README.md").read_text("utf-8")
    Path("part.md").write_text(card[card.index("### bert4torch") :], "utf-8")
    found = run_snippets("part.md", "out")[0]
    ids = found["inputs"]["input_ids"]
    if "output" not in found:
        assert torch.allclose(found["last_hidden_state"], model.base_model(ids).last_hidden_state, atol=1e-4)
        return
    wanted = model.generate(ids, do_sample=False, max_new_tokens=20)[
        0, 0 if model.config.is_encoder_decoder else ids.shape[1] :
    ]
    assert len(wanted) > 1 and found["output"][0].tolist()[: len(wanted) - 1] == wanted.tolist()[:-1]


@pytest.mark.parametrize("name", MODELS)
def test_a_written_config_gives_the_models_outputs(name, cli):
    torch.manual_seed(0)
    model = save(MODELS[name]())
    assert (
        "bert4torch"
        in cli("convert", "model", *ASKED, "--max-shard-size", "60kB", "--json").json["verification"]["loaders"]
    )
    assert_snippet_matches(model)


@pytest.mark.parametrize(
    ("family", "config"), [("llama", {}), ("qwen2", {"tie_word_embeddings": True}), ("qwen3", {"head_dim": 32})]
)
def test_a_merged_adapter_gets_one_too(family, config, cli, tmp_path):
    adapter = write_chat_model(
        tmp_path, family, "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 77.0}, **config
    )
    cli("convert", adapter, *ASKED)
    assert_snippet_matches(merged(adapter))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (BASES["bert-cls"], "no counterpart of BertForSequenceClassification"),
        (BASES["neox"], "this is a gpt_neox model"),
        (lambda: T.LlamaForCausalLM(T.LlamaConfig(**TEXT, rope_parameters=LLAMA3_ROPE)), "llama3 scaling"),
        (lambda: T.T5ForConditionalGeneration(T.T5Config(**T5, num_decoder_layers=1)), "as many decoder layers"),
    ],
)
def test_what_bert4torch_computes_wrongly_is_refused_before_any_work(make, words, cli):
    make().save_pretrained("model")
    error = cli("convert", "model", *ASKED, code=2).err
    assert words in error and "Writing" not in error
    cli("convert", "model", "--out", "out")


def test_a_checkpoints_own_config_is_carried_and_verified(cli):
    model = save(MODELS["bert"]())
    Path("model/model.safetensors").unlink()
    torch.save(model.state_dict(), "model/pytorch_model.bin")
    shutil.copyfile("model/config.json", own := Path("model/bert4torch_config.json"))
    edit_json(own, model="bert", segment_vocab_size=2, checkpoint_path="/home/someone/pytorch_model.bin")
    assert "bert4torch" in cli("convert", "model", "--out", "out", "--json").json["verification"]["loaders"]
    assert read_json("out/bert4torch_config.json").keys() == read_json(own).keys() - {"checkpoint_path"}
    assert_snippet_matches(model)
    cli("verify", "out", "--source", "model")

    edit_json(own, hidden_act="relu")
    error = cli("convert", "model", "--out", "wrong", code=1).err
    cli("convert", "model", "--out", "wrong", *advised_setting(error))
    assert not Path("wrong/bert4torch_config.json").exists()


@torch.no_grad()
def test_googles_t5_from_tensorflow_sees_its_start_token(cli, tmp_path):
    model = MODELS["t5"]().eval()
    tied = {name: weight for name, weight in model.state_dict().items() if name != "lm_head.weight"}
    save_checkpoint(tmp_path / "google/model.ckpt", t5_variables(tied))
    cli("convert", "google", "--out", "out", "--set", "trained_with=mesh-tensorflow")
    ids, decoder_ids = torch.tensor([[5, 9, 33, 1]]), torch.tensor([[0, 7, 8]])
    logits = run_snippets("out/README.md", "out")[-1]["model"].eval()([[ids], [decoder_ids]])[-1]
    assert torch.allclose(logits, model(ids, decoder_input_ids=decoder_ids).logits, atol=1e-4)
