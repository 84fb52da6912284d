"""The README's install, beside a training environment that has transformers 4.57."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.support.plain import ROOT, clone_of_the_source

TRAIN = """
import peft, torch, transformers as T
from hubtool_record import RecordOutputs
sizes = dict(vocab_size=64, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2)
T.LlamaForCausalLM(T.LlamaConfig(**sizes, rope_theta=123.0, initializer_range=0.3)).save_pretrained("base")
model = peft.get_peft_model(T.LlamaForCausalLM.from_pretrained("base"), peft.LoraConfig(task_type="CAUSAL_LM"))
arguments = T.TrainingArguments("output", max_steps=2, learning_rate=0.1, use_cpu=True, report_to="none")
data = [{"input_ids": [5, 6, 7], "labels": [5, 6, 7]}] * 8
trainer = T.Trainer(model, arguments, train_dataset=data, callbacks=[RecordOutputs()])
trainer.train()
trainer.save_model()
torch.save(model.eval()(input_ids=torch.arange(20)[None]).logits.detach(), "logits.pt")
"""
LOAD = """
import sys, torch, transformers as T
assert T.__version__.startswith("4.57")
logits = T.AutoModelForCausalLM.from_pretrained(sys.argv[1])(torch.arange(20)[None]).logits
assert torch.allclose(logits, torch.load("logits.pt"), atol=1e-4)
"""
UV = Path(sys.executable).with_name("uv")


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def torch_for_a_cpu():
    """uv's flag where torch's index answers, or else a CPU build among pip's own files, or else the default build."""
    flag = ["--torch-backend", "cpu"]
    if not subprocess.run(
        [UV, "pip", "install", "--dry-run", "--reinstall", "--python", sys.executable, *flag, "torch"],
        capture_output=True,
    ).returncode:
        return flag, []
    return [], [
        wheel
        for folder in os.environ.get("PIP_FIND_LINKS", "").split()
        for wheel in Path(folder).glob("torch-*+cpu-*.whl")
    ][:1]


def test_train_publish_and_load_back(hub, repo, monkeypatch, tmp_path):
    for name, folder in (("UV_TOOL_DIR", "tools"), ("UV_TOOL_BIN_DIR", "bin")):
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setenv("UV_PYTHON", sys.executable)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    backend, wheels = torch_for_a_cpu()
    python = tmp_path / "training/bin/python"
    run(UV, "venv", "training")
    run(UV, "pip", "install", "--python", python, *backend, *wheels, "transformers==4.57.*", "peft", ROOT / "recorder")
    packages = run(UV, "pip", "freeze", "--python", python)
    run(python, "-c", TRAIN)

    clone_of_the_source("clone")
    run(UV, "build", "--wheel", "--out-dir", ".", "clone")
    readme = shlex.split(re.search(r"^uv .*", (ROOT / "README.md").read_text("utf-8"), re.M)[0], comments=True)
    assert readme[:5] == ["uv", "tool", "install", "--torch-backend", "cpu"] and len(readme) == 6
    activated = os.environ | {
        "VIRTUAL_ENV": str(python.parents[1]),
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
    }
    Path("excluded.txt").write_text("torchvision\n")  # the default build does not run on a CPU build of torch
    local_torch = ["--with", *wheels, "--excludes", "excluded.txt"] if wheels else []
    for number, place in enumerate(
        (next(tmp_path.glob("hubtool-*.whl")).as_uri(), f"git+{(tmp_path / 'clone').as_uri()}")
    ):
        run(UV, "tool", "install", *backend, *local_torch, f"hubtool[llm] @ {place}", env=activated)
        published = json.loads(
            run("bin/hubtool", "publish", "output", "--to", f"{repo}-{number}", "--json", env=activated)
        )
        assert published["verification"]["verdict"] == "recorded"
        run("bin/hubtool", "pull", f"{repo}-{number}", "--out", f"pulled-{number}", env=activated)
        run(python, "-c", LOAD, f"pulled-{number}")
        findings = json.loads(run("bin/hubtool", "doctor", "--json", env=activated))["findings"]
        assert (
            f'uv tool install --torch-backend cpu "hubtool[llm,vision] @ {place}' in findings[2]["remedy"]
            and findings[0]["works"]
        )
    assert run(UV, "pip", "freeze", "--python", python) == packages
