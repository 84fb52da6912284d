"""The templates that people train with, in the real Ollama."""

from pathlib import Path

import psutil
import pytest
import trl

from hubtool.formats.gguf import ollama_files
from tests.support.chat_models import write_chat_model
from tests.support.gguf_files import needs_llama_cpp
from tests.support.plain import read_json
from tests.support.qlora import advised

pytestmark = [needs_llama_cpp, pytest.mark.usefixtures("with_ollama")]
GGUF = ("base", "--format", "gguf", "--quantize", "q8_0", "--out", "out")
OF_TRL = ("smollm2", "qwen3", "llama3_2", "gemma", "gemma3", "phi3", "mistral", "mistral_v2")
TEMPLATES = {name: (Path(trl.__file__).parent / f"chat_templates/{name}.jinja").read_text("utf-8") for name in OF_TRL}
GO_AND_QUOTES = '{{ \'{{ .System }} """\' }}'
TEMPLATES["ones own"] = (
    "{% for m in messages %}## {{ m.role }} " + GO_AND_QUOTES + ": {{ m.content }}\n{% endfor %}## assistant:"
)
TEMPLATES["none"] = None
NUMBERED = "{% for m in messages %}{{ loop.index }}. {{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_prompts_as_transformers_does(name, cli, tmp_path):
    write_chat_model(tmp_path, "llama", "llama-bpe", template=TEMPLATES[name])
    result = cli("convert", *GGUF, "--json").json
    assert result["verification"]["loaders"] == ["llama.cpp", "ollama"] and result["commands"][0].startswith(
        "ollama create"
    )
    assert Path("out/template").read_text("utf-8") in Path("out/Modelfile").read_text("utf-8")
    assert read_json("out/params") == {"stop": ["<|im_end|>", "<|done|>"], "temperature": 0.5, "repeat_penalty": 1.0}
    assert Path("out/system").exists() == (name == "smollm2")
    assert not [child for child in psutil.Process().children(recursive=True) if "ollama" in child.name()]


@pytest.mark.parametrize(
    ("model_type", "style", "config"),
    [
        ("gemma3_text", "gemma", {"head_dim": 16, "num_hidden_layers": 6}),
        ("qwen3", "qwen2", {}),
        ("phi3", "phi3", {}),
        ("mistral", "llama2", {}),
    ],
)
def test_other_architectures_and_tokenizers(model_type, style, config, cli, tmp_path):
    write_chat_model(tmp_path, model_type, style, **config)
    assert "ollama" in cli("convert", *GGUF, "--json").json["verification"]["loaders"]


def test_the_bytes_do_not_depend_on_whether_it_is_installed(cli, tmp_path, monkeypatch):
    write_chat_model(tmp_path, "llama", "smollm")
    first = cli("convert", *GGUF, "--json").json
    monkeypatch.setattr("hubtool.formats.gguf.release.OLLAMA", "no-such-program")
    second = cli("convert", *GGUF, "--force", "--json").json
    assert first["files"] == second["files"] and second["verification"]["loaders"] == ["llama.cpp"]


def test_a_template_that_has_no_equal_is_said(cli, tmp_path):
    write_chat_model(tmp_path, "llama", "smollm", template=NUMBERED)
    result = cli("convert", *GGUF)
    assert (
        "llama.cpp alone" in result.err
        and "ollama " not in result.out + Path("out/README.md").read_text("utf-8").lower()
    )
    assert not Path("out/Modelfile").exists()


def test_a_wrong_go_template_is_caught(cli, tmp_path, monkeypatch):
    write_chat_model(tmp_path, "llama", "smollm")
    monkeypatch.setattr(ollama_files, "_literal", lambda text: text.strip())
    error = cli("convert", *GGUF, code=1).err
    assert "In Ollama, its prompt is" in error
    cli("convert", *GGUF, *advised(error, "--set ollama"))
