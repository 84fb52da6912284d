"""Every test talks to a Hub on loopback, through the real client, and keeps its caches in a temporary folder."""

import gc
import json
import os
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.support.loopback_hub import LoopbackHub

# The client reads its environment on import, so the Hub starts before any test module loads.
_HOME = Path(tempfile.mkdtemp(prefix="hubtool-tests-"))
_HUB = LoopbackHub(_HOME / "server", token="hf_" + "w" * 34, read_token="hf_" + "r" * 34).__enter__()
_REAL_CACHE = Path(os.environ.get("HF_HOME") or Path.home() / ".cache" / "huggingface") / "hub"
os.environ.setdefault("TESTS_REAL_ENDPOINT", os.environ.get("HF_ENDPOINT", "https://huggingface.co"))
os.environ.setdefault("TESTS_REAL_CACHE", os.environ.get("HF_HUB_CACHE", str(_REAL_CACHE)))
os.environ.update(
    _HUB.env,
    HF_HOME=str(_HOME / "hf"),
    HF_HUB_CACHE=str(_HOME / "hf" / "hub"),
    HUBTOOL_CACHE=str(_HOME / "cache"),
    HUBTOOL_LLAMA_CPP=str(Path(__file__).parents[1] / ".tools" / "converter"),  # so that no test asks GitHub for it
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    TRANSFORMERS_VERBOSITY="error",
    TORCHDYNAMO_DISABLE="1",  # or bitsandbytes would call a C++ compiler
)
if "PYTEST_XDIST_WORKER" in os.environ:
    for library in ("OMP", "OPENBLAS", "RAYON"):
        os.environ[f"{library}_NUM_THREADS"] = "1"
    os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["TF_NUM_INTEROP_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each new process would compile hubtool again
gc.set_threshold(200_000)  # the frameworks make millions of objects, which each full collection would visit


def pytest_collection_finish():
    gc.freeze()  # bert4torch and others call gc.collect() in loops, which need not visit the imported frameworks


def pytest_unconfigure():
    shutil.rmtree(_HOME, ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def _shared_workers():
    """Saves importing the frameworks for each command."""
    from hubtool.common.workers import worker_scope

    with worker_scope():
        yield


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hubtool.hub.retry.FIRST_WAIT_SECONDS", 0.01)


@pytest.fixture
def hub():
    _HUB.log.clear()
    yield _HUB
    _HUB.faults.clear()


@pytest.fixture(params=["lfs", "xet"])
def transport(request, hub):
    from tests.support.hubs import through

    with through(request.param, hub):
        yield request.param


@pytest.fixture
def repo():
    return f"tester/m{uuid.uuid4().hex[:10]}"


class Result:
    def __init__(self, code, out, err):
        self.code, self.out, self.err = code, out, err

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capfd):
    """Runs the command line in this process, and checks its exit code."""
    from hubtool.cli.main import invoke

    def run(*arguments, code=0):
        capfd.readouterr()
        result = Result(invoke([str(argument) for argument in arguments]), *capfd.readouterr())
        assert code in (None, result.code), result.err
        return result

    return run


@pytest.fixture
def adapter(tmp_path):
    """A LoRA and its base that take no framework to make or to merge."""
    from tests.support.plain import write_adapter

    return write_adapter(tmp_path / "sources")


@pytest.fixture
def release(adapter, cli, tmp_path):
    cli("convert", adapter, "--out", "release", "--verify", "none")
    return tmp_path / "release"


@pytest.fixture
def with_ollama(monkeypatch):
    """Puts Ollama on PATH. It has an environment of its own, since its runner crashes in llama.cpp's."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{Path(__file__).parents[1] / '.tools/ollama/bin'}")
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not installed")


@pytest.fixture
def with_whisper_cpp(monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{Path(__file__).parents[1] / '.tools/whisper/bin'}")
    if not shutil.which("whisper-cli"):
        pytest.skip("whisper.cpp is not installed")


@pytest.fixture
def without_ollama(monkeypatch):
    """For a test of llama.cpp alone: hubtool would also verify in an Ollama that the machine happens to have."""
    monkeypatch.setattr("hubtool.formats.gguf.ollama.OLLAMA", "no-such-program")
