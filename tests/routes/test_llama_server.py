"""The server that verification starts is private, and ends with hubtool."""

import subprocess
import sys

import httpx2
import psutil
import pytest

import hubtool
from hubtool.formats.gguf.llama_server import serving
from tests.support.chat_models import write_chat_model
from tests.support.gguf_files import needs_llama_cpp, servers_of
from tests.support.plain import ROOT

pytestmark = needs_llama_cpp


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    adapter = write_chat_model(tmp_path_factory.mktemp("chat"), "llama", "smollm")
    options = hubtool.Options(format="gguf", verify="none")
    return next(hubtool.convert(adapter, adapter.parent / "out", options=options).path.glob("*.gguf"))


def test_it_listens_on_loopback_with_a_key_that_is_shown_nowhere(model, monkeypatch, caplog):
    monkeypatch.setenv("LLAMA_ARG_ROPE_FREQ_BASE", "7")
    caplog.set_level("DEBUG")
    with serving(model):
        [process] = servers_of()
        [socket] = [each.laddr for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
        assert socket.ip == "127.0.0.1"
        answer = httpx2.post(f"http://127.0.0.1:{socket.port}/tokenize", json={"content": "a"}, trust_env=False)
        environment = process.environ()
        assert answer.status_code == 401 and environment["LLAMA_API_KEY"] not in str(process.cmdline()) + caplog.text
        assert not environment.keys() & {"LLAMA_ARG_ROPE_FREQ_BASE", "HF_TOKEN"}
    assert not process.is_running()


def test_it_ends_when_hubtool_is_killed(model):
    script = (
        "import pathlib, sys; from hubtool.formats.gguf.llama_server import serving\n"
        "with serving(pathlib.Path(sys.argv[1])): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, model], cwd=ROOT, **pipes) as parent:
        parent.stdout.readline()
        [server] = servers_of(parent.pid)
        parent.kill()
    for _ in range(100):
        if psutil.wait_procs([server], timeout=0.1)[0] or server.status() == psutil.STATUS_ZOMBIE:
            return
    server.kill()
    pytest.fail("the server outlived its parent")
