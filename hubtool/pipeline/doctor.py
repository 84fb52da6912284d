"""`doctor`: what works on this machine, and the remedy for each thing that does not."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from hubtool.hub.client import connect
from hubtool.loaders.llama_programs import QUANTIZER, SERVER, output_of, require_program, version_of_server
from hubtool.loaders.ollama import OLLAMA
from hubtool.runtime import extras
from hubtool.runtime.cache import cache_folder
from hubtool.runtime.errors import HubError, InputError
from hubtool.runtime.resources import available_memory
from hubtool.runtime.text import format_size
from hubtool.runtime.version import __version__

_ENOUGH_DISK, _ENOUGH_MEMORY = 20_000_000_000, 3_000_000_000  # to merge and verify a 7B model


@dataclass(frozen=True)
class Finding:
    subject: str
    works: bool
    found: str
    remedy: str = ""


@dataclass(frozen=True)
class Diagnosis:
    version: str
    findings: list[Finding]


def doctor(endpoint: str | None, *, offline: bool) -> Diagnosis:
    findings = [*map(_extra, extras.EXTRAS), _llama_cpp(), _ollama(), _login(endpoint, offline=offline), *_resources()]
    return Diagnosis(__version__, findings)


def _extra(name: str) -> Finding:
    if absent := extras.missing(extras.EXTRAS[name]):
        return Finding(f"{name} extra", False, f"lacks {', '.join(absent)}", extras.install_command(name))
    return Finding(f"{name} extra", True, "installed")


def _llama_cpp() -> Finding:
    try:
        for program in (SERVER, QUANTIZER):
            require_program(program, "GGUF")
        return Finding("llama.cpp", True, version_of_server())
    except InputError as error:
        found, _, remedy = str(error).partition(". ")
        return Finding("llama.cpp", False, found, remedy)


def _ollama() -> Finding:
    if not shutil.which(OLLAMA):
        remedy = "It is optional: with it, a GGUF release is also run in Ollama. Get it from https://ollama.com."
        return Finding("Ollama", False, "not on PATH", remedy)
    # With no server at that address, it tells its own version, and no running one's.
    found = re.search(r"version is (\S+)", output_of(OLLAMA, "--version", OLLAMA_HOST="127.0.0.1:0"))
    return Finding("Ollama", True, found[1] if found else "unknown version")


def _login(endpoint: str | None, *, offline: bool) -> Finding:
    hub = connect(endpoint, offline=offline, to_write=True)
    if not hub.has_token():
        return Finding("login", False, f"no token for {hub.endpoint}", f"To publish to the Hub, {hub.how_to_log_in}.")
    if hub.offline:
        return Finding(
            "login", False, "not checked, as the network is switched off", "Drop --offline and HF_HUB_OFFLINE."
        )
    try:
        account = hub.call("check the token", hub.api.whoami, 1)
    except HubError as error:
        found, _, remedy = str(error).partition(". ")
        return Finding("login", False, found, remedy)
    token = account.get("auth", {}).get("accessToken", {})
    may_write = (
        "repo.write" in str(token.get("fineGrained"))
        if token.get("role") == "fineGrained"
        else token.get("role") != "read"
    )
    if not may_write:
        return Finding(
            "login", False, f"{account['name']}, may only read", f"Get a token that may write, and {hub.how_to_log_in}."
        )
    return Finding("login", True, f"{account['name']}, may write")


def _resources() -> Iterator[Finding]:
    for subject, free, enough, remedy in (
        (
            "disk",
            shutil.disk_usage(cache_folder("builds")).free,
            _ENOUGH_DISK,
            "Large models are streamed. HUBTOOL_CACHE moves the builds.",
        ),
        (
            "memory",
            available_memory(),
            _ENOUGH_MEMORY,
            "Free some, or use --verify none, which needs a few hundred MB.",
        ),
    ):
        yield Finding(subject, free >= enough, f"{format_size(free)} free", "" if free >= enough else remedy)
