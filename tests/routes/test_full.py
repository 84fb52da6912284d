"""Full checkpoints, made by the libraries that train them. The oracle is the model that was saved."""

import copy
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import lightning
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

from tests.routes.test_readers import ZERO
from tests.support.hubs import remote_hashes
from tests.support.peft_cases import BASES, outputs
from tests.support.plain import UNVERIFIED, edit_json, editing_tensors, hashes, in_new_process, read_json
from tests.support.two_ranks import run_on_two_ranks


def made(kind, folder=None):
    torch.manual_seed(0)
    model = BASES[kind]().eval()
    if folder:
        model.save_pretrained(folder)
    return model


def as_base(model):
    """Without weights, as none may be read."""
    model.save_pretrained("base")
    Path("base/model.safetensors").unlink()


def assert_is(release, model):
    loaded, report = type(model).from_pretrained(release, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert read_json(f"{release}/config.json")["architectures"] == [type(model).__name__]
    torch.testing.assert_close(outputs(loaded, model), outputs(model.eval(), model))


def advice_in(result):
    return shlex.split(re.search(r"--set .*", " ".join(result.err.split()))[0])


def card(folder="out"):
    return Path(folder, "README.md").read_text(encoding="utf-8")


def test_a_trainer_run_is_published_loaded_by_id_and_reproduced(cli, hub, repo):
    model, tokenizer = made("llama-tied"), T.AutoTokenizer.from_pretrained(ZERO / "zero2/base")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(4, 64, (8, 10))]
    arguments = T.TrainingArguments("my-llama", max_steps=3, save_steps=3, learning_rate=0.01, use_cpu=True)
    T.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer).train()

    assert "my-llama/checkpoint-3" in cli("convert", "my-llama", code=2).err
    result = cli("publish", "my-llama/checkpoint-3", "--to", repo, "--json")
    assert result.json["verification"]["level"] == "forward"
    assert not [name for name in remote_hashes(hub, repo) if name.endswith((".pt", ".pth", ".bin", "state.json"))]
    loaded = T.AutoModelForCausalLM.from_pretrained(repo)
    torch.testing.assert_close(outputs(loaded, model), outputs(model.eval(), model))
    assert loaded.config.use_cache and T.AutoTokenizer.from_pretrained(repo).vocab == tokenizer.vocab
    cli("reproduce", repo, "--source", "my-llama/checkpoint-3")
    cli("verify", repo, "--source", "my-llama/checkpoint-3")
    cli("diff", repo, "my-llama/checkpoint-3/model.safetensors")
    cli("init", "my-llama/checkpoint-3")
    cli("convert", "my-llama", "--out", "by-recipe", *UNVERIFIED)
    assert hashes("by-recipe")["model.safetensors"] == remote_hashes(hub, repo)["model.safetensors"]


@pytest.mark.parametrize("case", ["zero2", "zero3", "zero3_frozen"])
@torch.no_grad()
def test_zero_gives_the_training_processes_logits(case, cli):
    cli("convert", ZERO / case / "ckpt", "--base", ZERO / case / "base", "--out", "out")
    expected = load_file(ZERO / case / "expected.safetensors")
    inputs = {name.removeprefix("input."): value for name, value in expected.items() if name != "logits"}
    logits = T.AutoModelForCausalLM.from_pretrained("out")(**inputs).logits
    torch.testing.assert_close(logits, expected["logits"], atol=1e-5, rtol=0)
    assert ("could not be checked" in card()) == (case != "zero2")
    assert ("lm_head.weight" in load_file("out/model.safetensors")) == (case != "zero3_frozen")


def test_zero_in_a_trainers_folder_is_held_to_the_gathered_copy(cli):
    shutil.copytree(ZERO / "zero3/ckpt", "step")
    shutil.copytree(ZERO / "zero3/base", "step", dirs_exist_ok=True)
    edit_json("step/config.json", dtype="bfloat16")
    cli("convert", "step", "--out", "joined", *UNVERIFIED)
    gathered = load_file("joined/model.safetensors")
    assert {tensor.dtype for tensor in gathered.values()} == {torch.bfloat16}
    gathered["model.norm.weight"] *= 2
    save_file(gathered, "step/model.safetensors")
    message = cli("convert", "step", "--out", "out", code=1).err
    assert "model.norm.weight" in message and "pass the path of its file" in message
    next(Path("step").glob("*/bf16*rank_1*")).unlink()
    assert "step/model.safetensors" in cli("convert", "step", code=2).err
    cli("convert", "step/model.safetensors", "--out", "out", *UNVERIFIED)
    torch.testing.assert_close(load_file("out/model.safetensors"), gathered)


def test_fsdp(cli):
    model = made("llama-tied")
    as_base(model)
    edit_json("base/config.json", architectures=["FSDPLlamaForCausalLM"])
    torch.save(model.state_dict(), "state.pt")
    run_on_two_ranks("save", "state.pt", "step")
    cli("convert", "step", "--base", "base", "--out", "out")
    assert_is("out", model)
    assert "lm_head.weight" not in load_file("out/model.safetensors") and "own reader" in card()
    cli("reproduce", "out", "--source", "step", "--base", "base")


def test_old_sharded_pickles_lose_their_copies_and_stale_buffers(cli):
    model = made("bert-mlm")
    model.config.architectures = ["BertForMaskedLM"]
    model.config.save_pretrained("old")
    state = model.state_dict() | {"bert.embeddings.position_ids": torch.arange(64)[None]}
    files = {name: f"pytorch_model-0000{index % 2 + 1}-of-00002.bin" for index, name in enumerate(state)}
    for file in set(files.values()):
        torch.save({name: state[name] for name in state if files[name] == file}, f"old/{file}")
    Path("old/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    cli("convert", "old", "--out", "out")
    model.save_pretrained("stock")
    assert load_file("out/model.safetensors").keys() == load_file("stock/model.safetensors").keys()
    assert_is("out", model)
    os.truncate("old/pytorch_model-00002-of-00002.bin", 3000)
    assert "00002-of-00002.bin is truncated" in cli("convert", "old", code=2).err


@pytest.mark.parametrize("kind", ["gpt2", "t5", "mixtral", "whisper", "vit", "resnet"])
def test_a_bare_state_dict_under_compile_and_ddp(kind, cli):
    model = made(kind)
    as_base(model)
    torch.save({f"_orig_mod.module.{name}": tensor for name, tensor in model.state_dict().items()}, "model.pt")
    assert "--base" in cli("convert", "model.pt", code=2).err
    cli("convert", "model.pt", "--base", "base", "--out", "out")
    assert_is("out", model)


class Module(lightning.LightningModule):
    def __init__(self, learning_rate=0.1, **children):
        super().__init__()
        self.save_hyperparameters("learning_rate")
        for name, child in children.items():
            self.add_module(name, child)
        self.loss = torch.nn.CrossEntropyLoss(torch.ones(3))

    def save(self):
        trainer = lightning.Trainer(accelerator="cpu", logger=False)
        trainer.strategy.connect(self)
        trainer.save_checkpoint("model.ckpt")


def classifier(kind=T.BertForSequenceClassification):
    base = made("bert-mlm")
    as_base(base)
    config = copy.deepcopy(base.config)
    config.num_labels = 3
    return kind(config)


@pytest.mark.parametrize("kind", [T.BertForSequenceClassification, T.BertForTokenClassification])
def test_lightning_and_the_class_follows_from_the_tensors(kind, cli):
    model = classifier(kind)
    Module(model=model).save()
    cli("convert", "model.ckpt", "--base", "base", "--set", "labels=a,b,c", "--out", "out")
    assert_is("out", model)
    assert (
        read_json("out/config.json")["label2id"]["c"] == 2 and f"trained as {kind.__name__}, which was chosen" in card()
    )


def test_lightning_attribute_whose_name_recurs(cli):
    model = made("gpt2")
    as_base(model)
    Module(transformer=model).save()
    cli("convert", "model.ckpt", "--base", "base", "--out", "out", *UNVERIFIED)
    assert "transformer.wte.weight" in load_file("out/model.safetensors")
    assert_is("out", model)


def test_a_head_that_lightning_code_runs_needs_the_users_word(cli):
    model = classifier()
    Module(bert=model.bert, classifier=model.classifier).save()
    convert = ("convert", "model.ckpt", "--base", "base", "--out", "out", *UNVERIFIED)
    cli(*convert, *advice_in(cli(*convert, code=2)))
    assert_is("out", model)


def test_classes_with_the_same_tensors_need_the_users_word(cli):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = T.ModernBertConfig(vocab_size=64, pad_token_id=0, **sizes)
    config.save_pretrained("base")
    model = T.ModernBertForSequenceClassification(config)
    torch.save(model.state_dict(), "model.pt")
    convert = ("convert", "model.pt", "--base", "base", "--out", "out", *UNVERIFIED)
    refusal = cli(*convert, code=2)
    assert "ModernBertForTokenClassification" in refusal.err
    cli(*convert, *(word.replace("CLASS", type(model).__name__) for word in advice_in(refusal)))
    assert_is("out", model)


def test_weights_that_the_class_has_no_place_for(cli):
    model = made("llama", "saved")
    state, head = model.state_dict(), {"summary.weight": torch.ones(1, 16)}
    torch.save(state | {"v_head.summary.weight": torch.ones(1, 16)}, "inside.pt")
    torch.save({"model": state, "value_head": head}, "under.pt")
    shutil.copytree("saved", "beside")
    torch.save(head, "beside/value_head.bin")
    for source, culprit in (("inside.pt", "v_head"), ("under.pt", "value_head"), ("beside", "value_head.bin")):
        convert = ("convert", source, "--base", "saved", "--out", f"{source}-out", *UNVERIFIED)
        refusal = cli(*convert, code=2)
        assert culprit in refusal.err
        cli(*convert, *advice_in(refusal))
        assert_is(f"{source}-out", model)


def test_biases_that_the_bases_config_does_not_have_are_not_verified(cli):
    made("llama", "base")
    model = T.LlamaForCausalLM(T.AutoConfig.from_pretrained("base", attention_bias=True))
    torch.save(model.state_dict(), "model.pt")
    assert "q_proj.bias" in cli("convert", "model.pt", "--base", "base", "--out", "out", code=2).err
    cli("convert", "model.pt", "--base", "base", "--out", "out", "--set", "config.attention_bias=true")
    assert_is("out", model)


def test_labels_saved_beside_the_weights(cli):
    beside = {"class_to_idx": {"no": 0, "yes": 2, "maybe": 1}, "scores": {"accuracy": torch.tensor(0.9)}}
    torch.save({"model": classifier().state_dict(), **beside}, "model.pt")
    convert = ("convert", "model.pt", "--base", "base", "--out", "out", *UNVERIFIED)
    assert "contradicts" in cli(*convert, "--set", "labels=no,yes,maybe", code=2).err
    cli(*convert)
    assert read_json("out/config.json")["id2label"] == {"0": "no", "1": "maybe", "2": "yes"}


def test_a_bare_encoder_keeps_its_bases_pooling_and_a_classifier_does_not(cli):
    encoder = T.BertModel(made("bert").config)
    encoder.save_pretrained("plain")
    T.AutoTokenizer.from_pretrained(ZERO / "zero2/base").save_pretrained("plain")
    trained = SentenceTransformer(modules=[Transformer("plain"), Pooling(16, "max")], device="cpu")
    trained.save("base")
    torch.save(trained.state_dict(), "whole.pt")
    cli("convert", "whole.pt", "--base", "base", "--out", "out")
    assert SentenceTransformer("out", device="cpu").encode("w5 w9").tolist() == trained.encode("w5 w9").tolist()
    torch.save(T.BertForSequenceClassification(encoder.config).state_dict(), "classifier.pt")
    cli("convert", "classifier.pt", "--base", "base", "--out", "classifier", *UNVERIFIED)
    assert not Path("classifier/modules.json").exists()


OWN_CODE = """
import transformers

class Doubled(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, **options):
        result = super().forward(input_ids, **options)
        result.logits = 2 * result.logits
        return result
"""


def test_a_models_own_code_runs_only_on_request(cli):
    made("llama", "saved")
    Path("saved/modeling_own.py").write_text(OWN_CODE + f"open({str(Path('ran').absolute())!r}, 'w').close()")
    edit_json("saved/config.json", architectures=["Doubled"], auto_map={"AutoModelForCausalLM": "modeling_own.Doubled"})
    assert "--trust-remote-code" in cli("convert", "saved", "--out", "stock", code=2).err
    assert not Path("ran").exists()
    cli("convert", "saved", "--out", "out", "--trust-remote-code")
    assert Path("ran").exists() and Path("out/modeling_own.py").exists() and "trust_remote_code=True" in card()


def test_an_encoder_without_its_pooler(cli):
    T.BertModel(made("bert").config, add_pooling_layer=False).save_pretrained("saved")
    cli("convert", "saved", "--out", "out")
    assert "has no pooler" in card()


def test_a_head_that_was_trained_apart_is_untied(cli):
    model = made("llama")
    as_base(model)
    edit_json("base/config.json", tie_word_embeddings=True)
    torch.save(model.state_dict(), "model.pt")
    cli("convert", "model.pt", "--base", "base", "--out", "out")
    assert read_json("out/config.json")["tie_word_embeddings"] is False
    assert_is("out", model)


def test_verls_ranks_with_their_huggingface_folder(cli):
    model = made("llama-tied")
    torch.save(model.state_dict(), "state.pt")
    run_on_two_ranks("variants", "state.pt", ".")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained("ranks/huggingface")
    cli("convert", "ranks", "--out", "out")
    assert_is("out", model)
    cli("reproduce", "out", "--source", "ranks")
    cli("convert", "huggingface", "--base", "ranks/huggingface", "--out", "from-shards")
    assert hashes("from-shards")["model.safetensors"] == hashes("out")["model.safetensors"]


def test_incomplete_or_misfitting_weights(cli):
    state = made("llama", "base").state_dict()
    for content, expected in [
        ({name: t for name, t in state.items() if name != "lm_head.weight"}, "lacks lm_head.weight"),
        ({name: t for name, t in state.items() if "1.mlp.up" not in name}, "lacks model.layers.1.mlp.up_proj"),
        (state | {"model.layers.1.mlp.up_proj.weight": torch.ones(8, 16)}, "is [8, 16], not [24, 16]"),
        (state | {"lm_head.weight": torch.ones(64, 16, dtype=torch.int8)}, "quantized"),
        ({name: torch.ones(0) for name in state}, "without gathering"),
    ]:
        torch.save(content, "model.pt")
        assert expected in " ".join(cli("convert", "model.pt", "--base", "base", *UNVERIFIED, code=2).err.split())


@pytest.mark.parametrize("level", ["none", "forward"])
def test_a_run_that_diverged(level, cli):
    made("llama", "saved")
    with editing_tensors("saved/model.safetensors") as tensors:
        tensors["model.norm.weight"] = tensors["model.norm.weight"] * float("nan")
    assert (
        "NaN or infinity in model.norm.weight" in cli("convert", "saved", "--out", "out", "--verify", level, code=1).err
    )
    assert not Path("out").exists()


def test_a_plain_decoder_needs_no_framework():
    Path("absent").mkdir()
    for module in ("torch", "transformers"):
        Path(f"absent/{module}.py").write_text("raise ImportError")
    path = os.pathsep.join([str(Path("absent").absolute()), str(Path(__file__).parents[2])])
    in_new_process("convert", ZERO / "zero3/ckpt", "--base", ZERO / "zero3/base", *UNVERIFIED, PYTHONPATH=path)
