"""The templates that people train with, in the real Ollama."""

import itertools
from datetime import date
from pathlib import Path

import psutil
import pytest
import transformers
import trl
from packaging.version import Version

from hubtool.formats.gguf import go_template, ollama
from hubtool.formats.gguf.llama_server import serving
from tests.support.chat_models import write_chat_model
from tests.support.gguf_files import CONVERTER, needs_converter, needs_llama_cpp, settings_of
from tests.support.ollama import ollama_with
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
    assert not Path("out/system").exists()
    needs_new_ollama = name in ("qwen3", "llama3_2", "mistral_v2")
    assert ("Ollama 0.30 or later" in Path("out/README.md").read_text("utf-8")) == needs_new_ollama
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
    monkeypatch.setattr("hubtool.formats.gguf.ollama.OLLAMA", "no-such-program")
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
    monkeypatch.setattr(go_template, "_literal", lambda text: text.strip())
    error = cli("convert", *GGUF, code=1).err
    assert "In Ollama, its prompt is" in error
    cli("convert", *GGUF, *advised(error, "--set ollama"))


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_2"])
def test_every_order_of_roles_is_rendered_as_in_transformers_or_refused(name, cli, tmp_path):
    write_chat_model(tmp_path, "llama", "smollm", template=TEMPLATES[name].replace('strftime_now("%d %b %Y")', '"now"'))
    cli("convert", *GGUF, "--verify", "none")
    tokenizer, refused = transformers.AutoTokenizer.from_pretrained("base"), set()
    orders = itertools.product(("system", "user", "assistant", "tool"), repeat=4)
    with ollama_with("ollama create out -f out/Modelfile", tmp_path) as chat:
        for roles in orders:
            if roles[-1] == "assistant" or any(a == b != "tool" for a, b in itertools.pairwise(roles)):
                continue
            messages = [{"role": role, "content": f'Say "{place}".'} for place, role in enumerate(roles)]
            reply = chat("out", messages, _debug_render_only=True)
            if "order of roles" in reply.get("error", ""):
                refused.add(roles)
            else:
                wanted = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
                assert reply["_debug_info"]["rendered_template"] == wanted, roles
    # Llama 3 writes a tool's result as JSON, which a Go template cannot.
    assert all(name == "llama3_2" and "tool" in roles for roles in refused)


def test_a_long_chat_is_shortened_though_the_template_wants_a_question_first(cli, tmp_path):
    write_chat_model(tmp_path, "llama", "smollm", template=TEMPLATES["gemma3"])
    cli("convert", *GGUF, "--verify", "none")
    messages = [{"role": role, "content": f"{role} " * 10} for role in ["user", "assistant"] * 20 + ["user"]]
    with ollama_with("ollama create out -f out/Modelfile", tmp_path) as chat:
        prompt = chat("out", messages, _debug_render_only=True, options={"num_ctx": 512})["_debug_info"]
    assert 0 < prompt["rendered_template"].count("<start_of_turn>model") < 20
    assert prompt["rendered_template"].startswith("<|start|><start_of_turn>user")


@needs_converter
@pytest.mark.parametrize("name", ["meta-llama-Llama-3.1-8B-Instruct", "HuggingFaceTB-SmolLM3-3B", "Qwen-Qwen3-0.6B"])
def test_what_a_new_ollama_asks_of_llama_server_is_what_hubtool_expects(name, cli, tmp_path, monkeypatch):
    """By its source, 0.30 passes the messages on as they are, for a template with tools or thinking."""
    template = (CONVERTER / "models" / "templates" / f"{name}.jinja").read_text("utf-8")
    write_chat_model(tmp_path, "llama", "llama-bpe", template=template)
    asked = []
    monkeypatch.setattr(ollama, "installed_version", lambda: Version("0.30.0"))
    monkeypatch.setattr(ollama, "require_prompting", lambda wanted, *others: asked.append(wanted))
    assert "0.30 or later" in cli("convert", *GGUF).out
    (wanted,) = asked
    with serving(Path("out/model-Q8_0.gguf")) as server:
        for chat in ("user", "system, user", "system, user, assistant, user"):
            assert server.render({"messages": wanted.chats[chat]}) == wanted.prompts[chat]
    assert ("Llama" in name) == (date.today().strftime("%d %b") in wanted.prompts["user"])


def test_a_template_whose_tools_llama_server_renders_otherwise_is_caught(cli, tmp_path):
    template = "{% if tools %}{{ tools[0].function.keys() }}{% endif %}" + TEMPLATES["smollm2"]
    write_chat_model(tmp_path, "llama", "smollm", template=template)
    assert "chat template: tools" in cli("convert", *GGUF, code=1).err


def test_an_ollama_that_cannot_show_its_prompts_is_not_run(cli, tmp_path, monkeypatch):
    write_chat_model(tmp_path, "llama", "smollm")
    monkeypatch.setattr(ollama, "version_of_ollama", lambda: "0.9.6")
    result = cli("convert", *GGUF, "--json")
    assert result.json["verification"]["loaders"] == ["llama.cpp"] and "too old" in result.err


def test_no_link_is_needed(cli, tmp_path, monkeypatch):
    def denied(*arguments):
        raise PermissionError

    write_chat_model(tmp_path, "llama", "smollm")
    for method in ("symlink_to", "hardlink_to"):
        monkeypatch.setattr(Path, method, denied)
    assert "ollama" in cli("convert", *GGUF, "--json").json["verification"]["loaders"]


def test_gemmas_whitespace_tokens_stay_ordinary(cli, tmp_path):
    write_chat_model(tmp_path, "gemma3_text", "gemma", head_dim=16, num_hidden_layers=6, template=TEMPLATES["gemma3"])
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    tokenizer.add_tokens([transformers.AddedToken(text, normalized=False) for text in ("\n", "\n\n")])
    tokenizer.save_pretrained("base")
    assert "ollama" in cli("convert", *GGUF, "--json").json["verification"]["loaders"]
    assert settings_of("out/model-Q8_0.gguf")["tokenizer.ggml.token_type"][tokenizer.vocab["\n\n"]] == 1


def test_a_bos_token_that_is_not_the_token_put_first(cli, tmp_path):
    write_chat_model(tmp_path, "llama", "llama-bpe", template="{{ bos_token }}" + TEMPLATES["smollm2"])
    transformers.AutoTokenizer.from_pretrained("base", bos_token="<|im_start|>").save_pretrained("base")
    first = transformers.AutoTokenizer.from_pretrained("base")("Hello").input_ids[0]
    assert "ollama" in cli("convert", *GGUF, "--json").json["verification"]["loaders"]
    assert settings_of("out/model-Q8_0.gguf")["tokenizer.ggml.bos_token_id"] == first == 0


def test_a_private_repos_commands_start_with_the_key(cli, tmp_path, hub, repo):
    write_chat_model(tmp_path, "llama", "smollm")
    command = ("publish", "base", "--format", "gguf", "--verify", "none", "--json", "--to")
    assert "settings/keys" in cli(*command, repo, "--private").json["commands"][0]
    assert "settings/keys" in cli(*command, repo).json["commands"][0]
    assert cli(*command, f"{repo}-open").json["commands"][0].startswith("ollama run")
