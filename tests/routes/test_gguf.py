"""GGUF releases of tiny random models, in the real llama.cpp."""

import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from hubtool.formats.gguf import model as gguf_model
from hubtool.formats.gguf.architectures import ARCHITECTURES
from tests.support.chat_models import CHATML, DATED, DONE, END, VOCAB_SIZE, write_chat_model
from tests.support.gguf_files import needs_converter, needs_llama_cpp, quantized, servers_of, settings_of, tensors_of
from tests.support.hubs import commits, remote_hashes
from tests.support.plain import DATA

pytestmark = needs_llama_cpp

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE["original_max_position_embeddings"] = 256
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "rope_theta": 1e6, "factor": 4.0}
MODELS = {
    "llama-bpe": (
        "llama",
        {"rope_parameters": LLAMA3_ROPE, "template": DATED, "attention_bias": True, "mlp_bias": True},
    ),
    "qwen2": ("qwen2", {"rope_parameters": YARN, "tie_word_embeddings": True}),
    "smaug-bpe": ("qwen3", {"rope_parameters": LINEAR, "head_dim": 32, "dtype": "bfloat16"}),
    "gpt-2": ("mistral", {"sliding_window": None, "template": None, "dtype": "float16"}),
}
GGUF = ("--format", "gguf")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Its rows are long enough for Q4_K, but for those of one matrix."""
    folder = tmp_path_factory.mktemp("chat")
    write_chat_model(folder, "llama", "smollm", hidden_size=256, intermediate_size=96, num_hidden_layers=1)
    return folder


@pytest.fixture
def lora(made):
    """A copy to change."""
    shutil.copytree(made, "source")
    return ("source/adapter", "--base", "source/base")


def edit(name, **changes):
    path = Path("source/base") / name
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def only_file(folder):
    [path] = Path(folder).glob("*.gguf")
    return path


def card_command(folder):
    [command] = re.findall(r"```sh\n(llama-.*)\n```", Path(folder, "README.md").read_text("utf-8"))
    return command


@pytest.mark.parametrize("style", MODELS)
def test_each_architecture_passes_by_a_wide_margin(cli, tmp_path, style, without_ollama):
    model_type, config = MODELS[style]
    adapter = write_chat_model(tmp_path, model_type, style, **config)
    report = cli("convert", adapter, *GGUF, "--out", "out", "--json").json["verification"]
    assert report["loaders"] == ["llama.cpp"] and report["measures"][0]["error"] < report["tolerance"] / 10
    assert only_file("out").stem.endswith({"bfloat16": "-BF16", "float16": "-F16"}.get(config.get("dtype"), "-F32"))
    assert settings_of(only_file("out"))["tokenizer.ggml.pre"] == style
    assert ("output.weight" in tensors_of(only_file("out"))) != config.get("tie_word_embeddings", False)
    assert ("Unicode NFC" in Path("out/README.md").read_text("utf-8")) == (style == "qwen2")
    if style == "gpt-2":  # it has no chat template
        subprocess.run(card_command("out"), shell=True, cwd="out", check=True, capture_output=True, input=b"")
    assert servers_of() == []


def test_publish_pull_verify_and_reproduce(cli, lora, hub, repo):
    report = cli("publish", *lora, *GGUF, "--quantize", "q8_0", "--to", repo, "--json").json["verification"]
    [drift] = report["drifts"].values()
    assert 0 < drift["kl_divergence"] < 0.01 and drift["top_token_agreement"] > 0.7
    name = f"{repo.partition('/')[2]}-Q8_0.gguf"
    assert commits(hub, repo) == 1 and remote_hashes(hub, repo).keys() == {
        name,
        "README.md",
        "hubtool.json",
        "template",
        "params",
        "Modelfile",
    }
    cli("pull", repo, "--out", "pulled")
    card = Path("pulled/README.md").read_text("utf-8")
    assert (
        "before quantizing, its outputs match" in card
        and f"llama-cli -hf {repo}:Q8_0 " in card
        and "library_name: gguf" in card
    )
    assert "drift" not in Path("pulled/hubtool.json").read_text("utf-8")
    where = ("--source", lora[0], *lora[1:])
    assert "KL divergence" in cli("verify", "pulled", *where).out
    cli("reproduce", repo, *where)


def test_a_finished_release_on_the_hub_is_the_base_of_its_gguf(cli, lora, repo):
    cli("publish", *lora, "--to", repo, "--verify", "none")
    folder = Path(cli("convert", repo, *GGUF, "--dtype", "float16", "--json").json["path"])
    assert folder.name == f"{repo.partition('/')[2]}-GGUF" and only_file(folder).stem.endswith("-F16")
    card = (folder / "README.md").read_text("utf-8")
    assert (
        f"base_model: {repo}\n" in card and "base_model_relation: quantized" in card and "from_pretrained" not in card
    )
    cli("reproduce", folder)


def test_a_full_checkpoint_is_a_source_too(cli, lora):
    cli("convert", "source/base", *GGUF, "--out", "out")
    assert "blk.0.attn_q.weight" in cli("verify", only_file("out"), "--source", *lora, code=1).err


def test_q8_0_has_the_bytes_of_llama_quantize_and_q4_k_m_records_its_build(cli, lora):
    for out, more in (("f32", ()), ("q8", ("--quantize", "Q8_0"))):
        cli("convert", *lora, *GGUF, *more, "--verify", "none", "--out", out)
    assert "verified file" not in Path("q8/README.md").read_text("utf-8")
    cli("convert", *lora, *GGUF, "--quantize", "q4_k_m", "--dtype", "float32", "--set", "imatrix=false", "--out", "q4")
    for out, kind in (("q8", "Q8_0"), ("q4", "Q4_K_M")):
        ours, theirs = tensors_of(only_file(out)), tensors_of(quantized(only_file("f32"), kind))
        assert kind[:4] in {encoding for encoding, _ in ours.values()} and ours.keys() == theirs.keys()
        assert all(ours[name][1].tobytes() == values.tobytes() for name, (_, values) in theirs.items())
    build = json.loads(Path("q4/hubtool.json").read_bytes())["tools"]["llama-quantize"]
    assert build in subprocess.run(["llama-server", "--version"], capture_output=True, text=True).stderr
    cli("reproduce", "q4", "--source", lora[0], *lora[1:])


def test_header_holds_what_transformers_would_use(cli, lora):
    edit("tokenizer_config.json", chat_template="an old template")
    for name in ("tool_use", "rag"):
        Path("source/base/additional_chat_templates").mkdir(exist_ok=True)
        Path(f"source/base/additional_chat_templates/{name}.jinja").write_text(name)
    Path("source/base/LICENSE").write_text("Terms")
    cli("convert", *lora, *GGUF, "--verify", "none", "--out", "out")
    header = settings_of(only_file("out"))
    assert header["tokenizer.chat_template"] == CHATML and header["tokenizer.chat_templates"] == ["rag", "tool_use"]
    assert (header["tokenizer.ggml.eos_token_id"], header["tokenizer.ggml.eot_token_id"]) == (END, DONE)
    assert len(header["tokenizer.ggml.tokens"]) == VOCAB_SIZE and header["general.sampling.temp"] == 0.5
    assert Path("out/LICENSE").read_text() == "Terms"


def test_a_fault_in_the_conversion_is_never_published(cli, lora, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "llama", replace(ARCHITECTURES["llama"], rotates_neighbours=False))
    assert "llama.cpp logits" in cli("convert", *lora, *GGUF, "--quantize", "q8_0", "--out", "out", code=1).err
    assert not Path("out").exists() and servers_of() == []


def test_a_published_tensor_must_be_the_float32_one_to_the_byte(cli, lora, monkeypatch):
    from hubtool.tensors.ops import scaled

    honest = gguf_model.encoded
    monkeypatch.setattr(
        gguf_model, "encoded", lambda each, *rest: honest(replace(each, content=scaled(each.content, 1.0001)), *rest)
    )
    assert (
        "same rounding or quantization"
        in cli("convert", *lora, *GGUF, "--quantize", "q8_0", "--out", "out", code=1).err
    )


@pytest.mark.parametrize(
    ("file", "changes", "reason"),
    [
        ("config.json", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ("config.json", {"rope_parameters": YARN | {"attention_factor": 2.0}}, "attention_factor"),
        ("config.json", {"hidden_act": "gelu"}, "'gelu'"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}, "neither byte-level BPE"),
        pytest.param(
            "tokenizer.json",
            {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}},
            "pre-tokenizer",
            marks=needs_converter,
        ),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}, "Lowercase"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused(cli, lora, file, changes, reason):
    edit(file, **changes)
    error = cli("convert", *lora, *GGUF, "--verify", "none", "--out", "out", code=2).err
    assert reason in error and "gguf from --format" in error and not Path("out").exists()


def test_defaults_are_those_of_transformers():
    import transformers

    for model_type, row in ARCHITECTURES.items():
        config = transformers.AutoConfig.for_model(model_type, use_sliding_window=True).to_dict()
        config |= config["rope_parameters"].get("full_attention", config["rope_parameters"]) | {
            "use_sliding_window": False
        }
        assert row.defaults == {key: config[key] for key in row.defaults}


def test_config_of_transformers_4_gives_the_same_file(cli, lora):
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    for out, rope in (("new", {"rope_parameters": LLAMA3_ROPE}), ("old", {"rope_theta": 5e5, "rope_scaling": scaling})):
        edit("config.json", **{"rope_parameters": None} | rope)
        cli("convert", *lora, *GGUF, "--verify", "none", "--out", out)
    assert only_file("new").read_bytes() == only_file("old").read_bytes()


def test_more_stop_tokens_than_a_file_can_name(cli, lora):
    edit("generation_config.json", eos_token_id=[0, 1, END, DONE])
    assert "[generation]" in cli("convert", *lora, *GGUF, "--verify", "none", "--out", "out", code=2).err
    cli(
        "convert", *lora, *GGUF, "--verify", "none", "--out", "out", "--set", f"generation.eos_token_id=[{END}, {DONE}]"
    )


def test_source_without_a_tokenizer(cli, lora):
    for path in Path("source/base").glob("tokenizer*"):
        path.unlink()
    assert "Save the tokenizer" in cli("convert", *lora, *GGUF, "--verify", "none", "--out", "out", code=2).err


def test_bad_types(cli, lora):
    assert "does not quantize to 'iq2_xs'" in cli("convert", *lora, *GGUF, "--quantize", "iq2_xs", code=2).err


def test_missing_llama_cpp_is_named_before_any_work(cli, lora, monkeypatch):
    monkeypatch.setenv("PATH", os.devnull)
    error = cli("convert", *lora, *GGUF, "--out", "out", code=2).err
    assert "llama-server" in error and "conda install" in error and "Writing" not in error
    assert "llama-quantize" in cli("convert", *lora, *GGUF, "--quantize", "q4_k_m", "--verify", "none", code=2).err
    cli("convert", *lora, *GGUF, "--quantize", "q8_0", "--verify", "none", "--out", "out")


def test_room_for_the_float32_file_is_checked_first(cli, lora, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1_500_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    error = cli("convert", *lora, *GGUF, "--quantize", "q8_0", "--out", "out", code=2).err
    assert "temporary files" in error and "Writing" not in error
    cli("convert", *lora, *GGUF, "--quantize", "q8_0", "--out", "out", "--verify", "none")


@pytest.mark.parametrize("name", ["other-Q4_0.gguf", "more/other.GGUF"])
def test_another_gguf_file_is_neither_included_nor_called_verified(name, cli):
    source = DATA / "chat" / "adapter"
    shutil.copytree(DATA / "made-by-0.2.0" / "gguf", "release")
    for folder in (Path(), Path("release")):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"another model")
    assert name in cli("convert", source, *GGUF, "--set", f"include={name}", "--out", "out", code=2).err
    assert name in cli("verify", "release", "--source", source, code=1).err
    assert name in cli("pull", "release", "--out", "pulled").err and not Path("pulled", name).exists()
