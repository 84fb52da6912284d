"""`doctor`, the opening help, and the advice for a missing extra."""

import os
import subprocess
import sys

import psutil
import pytest

from hubtool.common import extras


def findings(cli):
    return {finding["subject"]: finding for finding in cli("doctor", "--json").json["findings"]}


def test_each_thing_that_does_not_work_has_a_remedy(cli, hub, monkeypatch):
    assert findings(cli)["login"]["found"] == "tester, may write"
    monkeypatch.setenv("PATH", os.devnull)
    monkeypatch.setenv("HF_TOKEN", "hf_" + "r" * 34)
    monkeypatch.setenv("HUBTOOL_MEMORY", "1GB")
    found = findings(cli)
    assert {"login", "llama.cpp", "Ollama", "memory"} <= {
        name for name, finding in found.items() if not finding["works"]
    }
    assert all(finding["works"] or finding["remedy"] for finding in found.values())
    assert "conda install" in found["llama.cpp"]["remedy"] and "may only read" in found["login"]["found"]
    monkeypatch.setenv("HF_TOKEN", "hf_" + "x" * 34)
    shown = cli("doctor").out
    assert "401" in shown and "hf_x" not in shown and len(shown.splitlines()) <= 24


def test_the_help_opens_with_the_kinds_of_model_and_examples(cli):
    opening = cli("--help").out.partition("Options")[0]
    assert "QLoRA" in opening and opening.count("hubtool publish") == 3


def test_a_missing_extra_is_installed_by_pipx_if_hubtool_was(tmp_path, monkeypatch):
    (tmp_path / "pipx_metadata.json").write_text("{}")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert extras.install_command("llm").startswith(f"pipx runpip {tmp_path.name} install ")


@pytest.mark.slow
def test_workers_serve_the_next_call_and_end_at_exit():
    code = """
import os, hubtool
from hubtool.pipeline.job import workspace
from hubtool.common.workers import TORCH
for _ in range(2):
    with workspace(hubtool.Options()):
        print(TORCH.call(os.getpid))
"""
    first, second = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, check=True, timeout=60
    ).stdout.split()
    assert first == second and not psutil.pid_exists(int(first))
