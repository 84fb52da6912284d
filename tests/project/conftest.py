import os
import shutil
import subprocess
import sys

import pytest
from filelock import FileLock

from tests.support.plain import ROOT


@pytest.fixture(scope="session")
def core_environment(tmp_path_factory):
    """hubtool with no extras, as the workflows install it. The test processes share it, so no test may change it."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "core-environment"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "bin" / "hubtool").exists():
            script = ROOT / ".github" / "scripts" / "install"
            subprocess.run([script, ROOT, folder], env=os.environ | {"PYTHON": sys.executable}, check=True)
    return folder


@pytest.fixture
def own_environment(core_environment, tmp_path):
    """A copy of the core install, to install into."""
    folder = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    shutil.copytree(core_environment / "lib", folder / "lib", dirs_exist_ok=True, copy_function=os.link)
    return folder
