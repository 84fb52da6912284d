"""TensorFlow checkpoints as people really have them."""

import shutil
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import sentencepiece
import torch
import transformers as T
from bert4torch.models import build_transformer_model
from safetensors.torch import load_file

import hubtool
from tests.support.plain import DATA, UNVERIFIED, edit_json, flip_last_byte, hashes, read_json, run_snippets, tf_case
from tests.support.tf_files import case_variables, save_checkpoint, t5_variables

DATA_FILE = "model.ckpt.data-00000-of-00001"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 5\n"


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return hubtool.convert(
        DATA / "tf" / "mt5", tmp_path_factory.mktemp("clean") / "out", options=hubtool.Options(verify="none")
    ).files


def zipped(folder, inner):
    with zipfile.ZipFile("download.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in folder.iterdir():
            archive.write(path, inner + path.name)
            archive.writestr(f"__MACOSX/{inner}._{path.name}", b"litter")
        archive.writestr(".DS_Store", b"litter")
    return "download.zip"


def with_stale_state(folder):
    (folder / "checkpoint").write_text('model_checkpoint_path: "/gone/model.ckpt-5"\n')
    return folder


SPELLINGS = {
    "trailing slash": lambda folder: f"{folder}/",
    "prefix": lambda folder: folder / "model.ckpt",
    "index": lambda folder: folder / "model.ckpt.index",
    "data file": lambda folder: folder / DATA_FILE,
    "flat zip": lambda folder: zipped(folder, ""),
    "zip with a folder": lambda folder: zipped(folder, "chinese_t5/"),
    "stale state file": with_stale_state,
    "no state file": lambda folder: (folder / "checkpoint").unlink() or folder,
    "brackets, spaces and Chinese": lambda folder: folder.rename("我的 模型 [v2]"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_way_to_name_it_gives_one_release(spelling, cli, clean):
    result = cli("convert", SPELLINGS[spelling](tf_case("mt5")), "--out", "out", *UNVERIFIED)
    assert hashes("out") == clean
    assert "Inferred trained_with=bert4keras" in result.err


def same_model(clean):
    return all(sha == clean[name] for name, sha in hashes("out").items() if name != "hubtool.json")


def test_files_saved_by_notepad(cli, clean):
    source = tf_case("mt5")
    for name in ("config.json", "vocab.txt"):
        (source / name).write_bytes(b"\xef\xbb\xbf" + (source / name).read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    (source / "config.json").rename(source / "bert_config.json")
    cli("convert", source, "--out", "out", *UNVERIFIED)
    assert same_model(clean)


@pytest.mark.parametrize("case", ["mt5", "bert"])
def test_unicode_line_separators_are_tokens(case, cli):
    vocab = tf_case(case) / "vocab.txt"
    odd = vocab.read_text(encoding="utf-8").replace("[unused1]", "\u2028").replace("[unused2]", "##\u2028")
    vocab.write_text(odd.replace("[unused3]", "\x85"), encoding="utf-8")
    cli("convert", vocab.parent, "--out", "out")
    tokenizer = T.AutoTokenizer.from_pretrained("out", trust_remote_code=True)
    assert tokenizer.convert_tokens_to_ids(["\u2028", "\x85", "[CLS]"]) == [1, 3, 11]


def test_training_folder_with_slots_steps_and_data_files(cli, clean):
    source, variables = tf_case("mt5"), case_variables("mt5")
    slots = {f"{name}{slot}": value for name, value in variables.items() for slot in ("/adam_m", "/Adam_1", "_slot_vr")}
    save_checkpoint(source / "model.ckpt-1000000", variables | slots | {"global_step": np.int64(7)}, data_files=3)
    for path in source.glob("model.ckpt.*"):
        path.rename(path.with_name(path.name.replace("ckpt", "ckpt-999")))
    assert "Taking model.ckpt-1000000" in cli("convert", source, "--out", "out", *UNVERIFIED).err
    assert same_model(clean)
    assert read_json("out/hubtool.json")["skipped"] == {"optimizer slots": len(slots), "training counters": 1}
    (source / "checkpoint").write_text('model_checkpoint_path: "/training/machine/model.ckpt-999"\n')
    assert "Taking model.ckpt-999" in cli("convert", source, "--out", "out", *UNVERIFIED).err


def test_bfloat16_variables(cli):
    source = tf_case("mt5")
    save_checkpoint(source / "model.ckpt", {n: v.astype(ml_dtypes.bfloat16) for n, v in case_variables("mt5").items()})
    cli("convert", source, "--out", "out")
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.bfloat16}


def writing(name, content):
    return lambda source: (source / name).write_bytes(content)


def truncating(name):
    return lambda source: (source / name).write_bytes((source / name).read_bytes()[:900])


def stating(**changes):
    return lambda source: edit_json(source / "config.json", **changes)


def resaving(change):
    return lambda source: save_checkpoint(source / "model.ckpt", change(case_variables("mt5")))


BROKEN = {
    "truncated data": (truncating(DATA_FILE), DATA_FILE),
    "corrupt data": (lambda source: flip_last_byte(source / DATA_FILE), DATA_FILE),
    "truncated index": (truncating("model.ckpt.index"), "model.ckpt.index"),
    "no data": (lambda source: (source / DATA_FILE).unlink(), DATA_FILE),
    "LFS pointer": (writing(DATA_FILE, LFS_POINTER), "git lfs pull"),
    "unknown family": (resaving(lambda v: {"conv/kernel": v["shared/embedding"]}), "conv/kernel"),
    "a variable left over": (
        resaving(lambda v: v | {"encoder/adapter/kernel": np.ones(3, "f4")}),
        "encoder/adapter/kernel",
    ),
    "the head missing": (
        resaving(lambda v: {n: x for n, x in v.items() if "logits" not in n}),
        "decoder/logits/kernel",
    ),
    "another size": (stating(hidden_size=64), "hidden_size is 64"),
    "another depth": (stating(num_hidden_layers=3), "num_hidden_layers is 3"),
    "NaN in the config": (stating(hidden_dropout_prob=float("nan")), "hidden_dropout_prob is nan"),
    "not gated": (stating(hidden_act="relu"), "gated"),
    "unknown activation": (stating(hidden_act=["mish", "linear"]), "mish"),
    "UTF-16 config": (writing("config.json", "{}".encode("utf-16")), "UTF-8"),
    "bad JSON": (writing("config.json", b"{,}"), "config.json is not valid JSON"),
    "no sign of the library": (lambda source: (source / "config.json").unlink(), "--set trained_with"),
    "signs of both": (writing("operative_config.gin", b""), "--set trained_with"),
    "short vocabulary": (writing("vocab.txt", b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n"), "4 tokens"),
    "no vocabulary": (lambda source: (source / "vocab.txt").unlink(), "vocab.txt"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_source_is_named(fault, cli):
    spoil, expected = BROKEN[fault]
    spoil(source := tf_case("mt5"))
    assert expected in cli("convert", source, *UNVERIFIED, code=2).err
    assert not Path("dist").exists()


def test_built_in_recipe_refuses_other_shapes(cli):
    assert "expects" in cli("convert", "t5-pegasus-small", "--source", tf_case("mt5"), code=2).err


@pytest.mark.parametrize(("projection", "decoder_layers"), [("gated-gelu", 2), ("relu", 2), ("gated-gelu", 1)])
def test_googles_own_t5_with_sentencepiece(projection, decoder_layers, cli, tmp_path):
    tied = projection == "relu"
    torch.manual_seed(0)
    sizes = {"vocab_size": 160, "d_model": 24, "d_kv": 4, "d_ff": 40, "num_heads": 5, "num_layers": 2}
    config = T.T5Config(
        **sizes, num_decoder_layers=decoder_layers, feed_forward_proj=projection, tie_word_embeddings=tied
    )
    original = T.T5ForConditionalGeneration(config).eval()
    if not tied:
        original.lm_head.weight = torch.nn.Parameter(torch.randn(160, 24) / 5)
    state = {name: value.numpy() for name, value in original.state_dict().items() if not (tied and "lm_head" in name)}
    source = tmp_path / "t5"
    save_checkpoint(source / "model.ckpt-10", t5_variables(state))
    (source / "operative_config.gin").write_text(
        f"DenseReluDense.activation = {'relu' if tied else ['gelu', 'linear']!r}\n"
    )
    sentences = iter(["The quick brown fox jumps over the lazy dog today, 1949 times."] * 20)
    with (source / "sentencepiece.model").open("wb") as file:
        numbering = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=file, vocab_size=50, hard_vocab_limit=False, **numbering
        )

    assert "trained_with=mesh-tensorflow" in cli("convert", source, "--out", "out").err
    assert not list(Path("out").glob("*.py"))
    snippet, *_ = run_snippets("out/README.md", "out")
    pieces = sentencepiece.SentencePieceProcessor(str(source / "sentencepiece.model"))
    assert snippet["tokenizer"]("the lazy fox")["input_ids"] == [*pieces.encode("the lazy fox"), 1]
    ids = torch.arange(2, 160)[None]
    with torch.no_grad():
        expected = original(ids, decoder_input_ids=ids).logits
        assert torch.equal(snippet["model"](ids, decoder_input_ids=ids).logits, expected)
        assert Path("out/bert4torch_config.json").exists() == (decoder_layers == 2)
        if decoder_layers == 2:
            model = build_transformer_model(config_path="out/bert4torch_config.json", checkpoint_path="out").eval()
            assert (model([[ids], [ids]])[-1] - expected).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("dropped", "architecture"),
    [(("cls/",), "BertModel"), (("cls/", "bert/pooler"), "BertModel"), (("cls/seq", "bert/pooler"), "BertForMaskedLM")],
)
def test_bert_with_fewer_heads(dropped, architecture, cli):
    source = tf_case("bert")
    variables = {name: value for name, value in case_variables("bert").items() if not name.startswith(dropped)}
    save_checkpoint(source / "bert_model.ckpt", variables)
    cli("convert", source, "--out", "out")
    assert read_json("out/config.json")["architectures"] == [architecture]
    run_snippets("out/README.md", "out")


def test_bert_without_a_config_asks_for_its_heads(cli):
    (tf_case("bert") / "bert_config.json").unlink()
    assert "shapes.num_attention_heads" in cli("convert", "checkpoint", code=2).err
    cli("convert", "checkpoint", "--out", "out", "--set", "shapes.num_attention_heads=4")
    assert read_json("out/config.json")["num_attention_heads"] == 4


def test_init_writes_a_recipe_that_builds(cli, clean):
    shutil.make_archive("my model", "zip", tf_case("mt5"))
    assert cli("init", "my model.zip", "--json").json["name"] == "my-model"
    cli("convert", "my-model", *UNVERIFIED)
    assert hashes("dist/my-model")["model.safetensors"] == clean["model.safetensors"]


@pytest.mark.parametrize("binding", ["{}/DenseReluDense.activation = ", "{}/DenseReluDense.activation = \\\n    "])
def test_scoped_activation_in_a_gin_file(binding, cli):
    (source := tf_case("t5_1_1")).joinpath("config.json").unlink()
    text = "".join(f"{binding.format(scope)}['swish', 'linear']\n" for scope in ("decoder", "encoder"))
    (source / "operative_config.gin").write_text(text)
    cli("convert", source, "--out", "out")
    assert read_json("out/config.json")["dense_act_fn"] == "silu"
    cli("reproduce", "out", "--source", source)
    (source / "operative_config.gin").write_text(text.replace("swish", "gelu", 1))
    assert "different activations" in cli("convert", source, code=2).err
