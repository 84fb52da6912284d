"""Runs the commands of the guide from a QLoRA to Ollama, as the page has them."""

import os
import re
import shlex
import shutil
import subprocess
import sys

from tests.support.gguf_files import needs_llama_cpp
from tests.support.hubs import public_model, use_real_sources
from tests.support.ollama import ollama_with
from tests.support.plain import ROOT

PAGE = (ROOT / "docs/guides/qlora-to-ollama.md").read_text("utf-8")


@needs_llama_cpp
def test_from_a_qlora_to_ollama(cli, hub, repo, with_ollama, monkeypatch, tmp_path, record_property):
    shutil.copytree(ROOT / "examples/qlora", tmp_path, dirs_exist_ok=True)
    use_real_sources(monkeypatch)
    commands = [shlex.split(line) for line in re.findall(r"^\$ (.*)", PAGE.replace("\\\n", ""), re.M)]
    assert [command[0] for command in commands] == ["python", "hubtool", "ollama", "ollama", "hubtool"]
    train, convert, create, run, publish = commands

    public_model("HuggingFaceTB/SmolLM2-135M-Instruct")  # skips the test if the Hub is out of reach
    # In its own process, because transformers keeps a client of the first Hub that it used.
    real_hub = {"HF_ENDPOINT": os.environ["TESTS_REAL_ENDPOINT"], "HF_HUB_CACHE": os.environ["TESTS_REAL_CACHE"]}
    environment = os.environ | real_hub | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1", "PYTHONPATH": str(ROOT / "recorder")}
    subprocess.run([sys.executable, *train[1:]], env=environment, check=True)
    output = cli(*convert[1:]).out
    record_property("output", output)
    assert "matches the outputs recorded in training" in output
    with ollama_with(shlex.join(create), tmp_path) as chat:
        answer = chat(run[2], [{"role": "user", "content": run[3]}])["message"]["content"]
    record_property("answer", answer)
    assert answer.startswith("Ahoy")
    result = cli(*(word.replace("me/captain", repo) for word in publish[1:]), "--endpoint", hub.url, "--json").json
    assert result["changed"] and result["commands"][0].startswith("ollama run")
