import os
import subprocess
import sys

import pytest

from tests.support.plain import ROOT


@pytest.fixture(scope="session")
def core_environment(tmp_path_factory):
    """hubtool with no extras, as the workflows install it."""
    folder = tmp_path_factory.mktemp("core") / "environment"
    script = ROOT / ".github" / "scripts" / "install"
    subprocess.run([script, ROOT, folder], env=os.environ | {"PYTHON": sys.executable}, check=True)
    return folder
