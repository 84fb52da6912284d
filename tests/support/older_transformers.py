"""Runs code in an older transformers, which is installed beside this environment's torch."""

import os
import subprocess
import sys

from filelock import FileLock

from tests.support.plain import ROOT


def older_transformers(version):
    """Returns the folder to put first on the import path."""
    folder = ROOT / ".tools" / f"transformers-{version}"
    folder.parent.mkdir(exist_ok=True)
    tokenizers = "tokenizers<0.21" if version == "4.45" else "tokenizers<=0.23.0"
    peft = "peft==0.13.*" if version == "4.45" else "peft==0.17.*"
    with FileLock(f"{folder}.lock"):
        if not (folder / "installed").exists():
            wanted = [f"transformers=={version}.*", "huggingface_hub<1", tokenizers, peft, "accelerate==1.10.*"]
            wanted += ["sentence-transformers==5.2.*", "datasets==4.0.*"]
            subprocess.run(
                [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade", "--target", folder, *wanted],
                check=True,
            )
            (folder / "installed").touch()
    return folder


def run_in_transformers(version, code, *arguments):
    path = os.pathsep.join(map(str, [older_transformers(version), ROOT / "recorder"]))
    hidden = "import sys; sys.modules.update(kernels=None)\n"  # it needs today's Hub client
    check = f"{hidden}import transformers; assert transformers.__version__.startswith({version!r})\n"
    environment = os.environ | {"PYTHONPATH": path, "USE_TF": "0"}
    done = subprocess.run(
        [sys.executable, "-c", check + code, *map(str, arguments)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
