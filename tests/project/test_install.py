"""Installed outside the checkout, with no extras."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.hubs import commits
from tests.support.plain import ROOT, UNVERIFIED, clone_of_the_source


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_core_install(origin, own_environment, adapter, hub, repo):
    clone_of_the_source("clone")
    pip, place = (
        [own_environment / "bin" / "python", "-m", "pip", "--quiet"],
        f"git+{Path('clone').absolute().as_uri()}",
    )
    if origin == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "./clone"], check=True)
        place = next(Path().glob("hubtool-*.whl")).absolute().as_uri()
    subprocess.run([*pip, "install", "--force-reinstall", "--no-deps", place], check=True)
    shutil.rmtree("clone")

    def hubtool(*arguments):
        done = subprocess.run([own_environment / "bin" / "hubtool", *arguments, "--json"], capture_output=True)
        return json.loads(done.stdout)

    assert [recipe["title"] for recipe in hubtool("list")["recipes"]][-1] == "T5-PEGASUS small"
    assert f'pip install "hubtool[adapter] @ {place}' in hubtool("publish", adapter, "--to", repo)["error"]
    assert "hubtool[tf]" in hubtool("convert", "t5-pegasus-small", "--offline")["error"]
    assert hubtool("publish", adapter, "--to", repo, *UNVERIFIED)["changed"] and commits(hub, repo) == 1


def test_the_core_job_of_ci_passes_in_a_core_install(own_environment, tmp_path):
    """It collects every core test, and runs a few. All of them run in the development environment too."""
    steps = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_bytes())["jobs"]["core"]["steps"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["PATH"] = f"{own_environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment["PYTEST_ADDOPTS"] = (
        f"-k 'test_cli or test_arithmetic' -p no:cacheprovider --basetemp {tmp_path / 'inner'}"
    )
    for command in [*(step["run"] for step in steps if "run" in step), "! python -c 'import torch'"]:
        subprocess.run(command, shell=True, cwd=ROOT, env=environment, check=True)
