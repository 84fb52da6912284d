"""Asks a private Ollama server, on loopback and with its own model folder, how it prompts a release."""

import json
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
from packaging.version import Version

from hubtool.common.cores import core_count
from hubtool.common.errors import CheckFailed, InputError, first_few, summary_of
from hubtool.common.files import sha256_of
from hubtool.common.progress import step
from hubtool.formats.gguf.go_template import Chat
from hubtool.formats.gguf.llama_programs import output_of, started
from hubtool.formats.gguf.llama_server import CONTEXT_TOKENS

OLLAMA = "ollama"
LEAVE_OUT_OLLAMA = "To publish for llama.cpp alone, pass --set ollama=false."
# From this version, Ollama runs every model in llama-server, and copies a model's file twice to create it.
WITH_LLAMA_SERVER = "0.30"
_FIRST_TO_SHOW_PROMPTS = "0.11.5"
_MODEL = "hubtool-check"
_POLL_SECONDS = 0.05
_COUNTED_CHATS = 2


@dataclass(frozen=True)
class ExpectedPrompts:
    chats: Mapping[str, Chat]
    prompts: dict[str, str]
    """By the name of the chat, for those that the chat template accepts."""
    token_counts: dict[str, int]
    stops: set[str]


def installed_version() -> Version | None:
    """Returns None if there is no Ollama that can show its prompts."""
    found = re.match(r"\d+(\.\d+)+", version_of_ollama()) if shutil.which(OLLAMA) else None
    return Version(found[0]) if found and Version(found[0]) >= Version(_FIRST_TO_SHOW_PROMPTS) else None


def uses_llama_server(version: Version) -> bool:
    return version >= Version(WITH_LLAMA_SERVER)


def copies_made() -> int:
    """Returns how many copies of a model's file the check may need in the scratch folder."""
    version = installed_version()
    return 0 if version is None else 2 if uses_llama_server(version) else 1


def version_of_ollama() -> str:
    if not shutil.which(OLLAMA):
        raise InputError(
            "not on PATH. It is optional: with it, a GGUF release is also run in Ollama. Get it from https://ollama.com."
        )
    # With no server at that address, it tells its own version, and no running one's.
    found = re.search(r"version is (\S+)", output_of(OLLAMA, "--version", OLLAMA_HOST="127.0.0.1:0"))
    return found[1] if found else "unknown version"


def require_prompting(wanted: ExpectedPrompts, folder: Path, model_file: str, scratch: Path) -> None:
    """Creates a model from the folder's Modelfile, and raises unless Ollama prompts and stops it as `wanted`."""
    counted = sorted(wanted.prompts, key=lambda name: ("tool" in name, -len(name)))[:_COUNTED_CHATS]
    with step("Running the converted model in Ollama"), _serving(folder, model_file, scratch) as ask:
        stops = set(map(json.loads, re.findall(r"(?m)^stop +(.*)$", ask("/api/show").get("parameters", ""))))
        if missing := sorted(wanted.stops - stops):
            raise _differs(f"it does not stop at {first_few(missing)}")
        for name, prompt in wanted.prompts.items():
            options = {
                "num_predict": 1,
                "num_ctx": CONTEXT_TOKENS,
                "num_thread": core_count(),
                "num_gpu": 0,
                "use_mmap": True,
            }
            chat = {"messages": wanted.chats[name], "stream": False, "options": options}
            rendered = ask("/api/chat", **chat, _debug_render_only=True)["_debug_info"]["rendered_template"]
            if rendered != prompt:
                raise _differs(f"its prompt is {rendered!r}, not {prompt!r}")
            if name not in counted:  # which takes a run of the model
                continue
            # A first token that is half a character is held back, and the count with it.
            count = ask("/api/chat", **chat).get("prompt_eval_count", wanted.token_counts[name])
            if count != wanted.token_counts[name]:
                raise _differs(f"it makes {count} tokens of {prompt!r}, not {wanted.token_counts[name]}")


def _differs(how: str) -> CheckFailed:
    return CheckFailed(f"Verification failed. In Ollama, {how}. {LEAVE_OUT_OLLAMA}")


@contextmanager
def _serving(folder: Path, model_file: str, scratch: Path) -> Iterator[Callable[..., Any]]:
    """Yields a function that posts a request about the model."""
    home = Path(tempfile.mkdtemp(dir=scratch))
    private = {
        **dict.fromkeys(("HOME", "USERPROFILE", "TMPDIR", "TMP"), str(home)),
        "OLLAMA_MODELS": str(home / "models"),
        "OLLAMA_NO_CLOUD": "1",
    }
    with (
        started(OLLAMA, "serve", settings=private | {"OLLAMA_HOST": "127.0.0.1:0"}) as server,
        httpx2.Client(timeout=None, trust_env=False) as client,
    ):
        while not (address := server.address()):
            if server.process.poll() is not None:
                raise InputError(f"Ollama did not start: {server.failure()}. {LEAVE_OUT_OLLAMA}")
            time.sleep(_POLL_SECONDS)

        def ask(path: str, **body: object) -> Any:
            try:
                response = client.post(f"http://{address}{path}", json={"model": _MODEL, **body})
            except httpx2.TransportError as error:
                raise _differs(f"the server stopped ({summary_of(error)})") from None
            if response.is_error:
                raise _differs(f"the model does not run ({summary_of(ValueError(response.text))})")
            return response.json()

        client.get(f"http://{address}/api/version")  # it answers once it has cleared its folder of unused files
        blob = home / "models" / "blobs" / f"sha256-{sha256_of(folder / model_file)}"
        blob.parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # the link only saves a copy, for which there is room
            blob.hardlink_to((folder / model_file).resolve())
        modelfile = (folder / "Modelfile").absolute()
        with started(
            OLLAMA, "create", _MODEL, "--file", modelfile, settings=private | {"OLLAMA_HOST": address}
        ) as creating:
            if creating.process.wait():
                raise _differs(f"the Modelfile is refused ({creating.failure()})")
        yield ask
