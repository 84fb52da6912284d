"""A private Ollama server on loopback."""

import os
import subprocess
import time
from contextlib import contextmanager

import httpx2

from hubtool.formats.gguf.llama_programs import started


@contextmanager
def ollama_with(command, home):
    """Runs a shell command that creates a model, and yields a function that posts a chat."""
    private = {"HOME": str(home), "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    with started("ollama", "serve", settings=private | {"OLLAMA_HOST": "127.0.0.1:0"}) as server:
        while not (address := server.address()):
            assert server.process.poll() is None
            time.sleep(0.1)
        environment = os.environ | private | {"OLLAMA_HOST": address}
        subprocess.run(command, shell=True, env=environment, input=b"", capture_output=True, check=True, timeout=120)

        def chat(model, messages, **others):
            request = {"model": model, "messages": messages, "stream": False, "options": {"temperature": 0}} | others
            return httpx2.post(f"http://{address}/api/chat", json=request, timeout=120, trust_env=False).json()

        yield chat
