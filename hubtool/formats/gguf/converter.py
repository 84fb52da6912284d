"""Finds llama.cpp's convert_hf_to_gguf.py, in the version that fits the installed programs, and runs it."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hubtool.common.cache import cache_folder, cache_key, exclusive
from hubtool.common.errors import HubError, InputError, summary_of
from hubtool.common.progress import step
from hubtool.formats.gguf.llama_programs import SERVER, installed_build, started
from hubtool.hub.names import public_url

SCRIPT = "convert_hf_to_gguf.py"
VARIABLE = "HUBTOOL_LLAMA_CPP"
_REPOSITORY = "https://github.com/ggml-org/llama.cpp"
# The script, the package that later builds split it into, and the version of the gguf library that it needs.
_SOURCES = (SCRIPT, "conversion/**/*.py", "gguf-py/gguf/*.py")


@dataclass(frozen=True)
class Converter:
    checkout: Path

    @cached_property
    def _sources(self) -> dict[str, bytes]:
        paths = sorted(path for pattern in _SOURCES for path in self.checkout.glob(pattern))
        return {path.relative_to(self.checkout).as_posix(): path.read_bytes().replace(b"\r\n", b"\n") for path in paths}

    @cached_property
    def sha256(self) -> str:
        """Identifies its code, whether that came from git, from an archive or from a folder."""
        digest = hashlib.sha256()
        for name, content in sorted(self._sources.items()):
            digest.update(name.encode() + hashlib.sha256(content).digest())
        return digest.hexdigest()

    @property
    def version(self) -> str:
        return f"sha256:{self.sha256}"

    def knows(self, class_name: str) -> bool:
        return any(f'"{class_name}"'.encode() in content for content in self._sources.values())

    def run(self, folder: Path, output: Path, request: Mapping[str, object]) -> dict[str, str]:
        """Writes `folder` as a float32 file. Returns the type that each tensor would have in an F16 file.

        `request` is for `converter_child`. Raises ConversionFailed.
        """
        exchange = folder.with_suffix(".json")
        paths = {"script": self.checkout / SCRIPT, "folder": folder, "output": output}
        exchange.write_text(json.dumps({**request, **{key: str(path.absolute()) for key, path in paths.items()}}))
        arguments = ("-P", "-B", "-m", f"{__package__}.converter_child", exchange.absolute())
        # The Hub's client finds no stored login in an empty home.
        private = {"HF_HOME": str(folder.with_suffix(".home").absolute()), "HF_HUB_OFFLINE": "1", "PYTHONUTF8": "1"}
        with started(sys.executable, *arguments, settings=private) as running:
            if running.process.wait():
                last_line = running.output().strip().rpartition("\n")[2]
                raise ConversionFailed(summary_of(ValueError(last_line.replace(str(folder), "the model"))))
        return dict(json.loads(exchange.read_text()))


class ConversionFailed(InputError):
    pass


def installed_converter() -> Converter | None:
    """Returns the converter if it is on this machine already. Nothing is fetched."""
    stated = os.environ.get(VARIABLE, "")
    if stated and not _is_url(stated):
        return _in_folder(Path(stated).expanduser())
    server = shutil.which(SERVER)
    for folder in Path(server).resolve().parents if server and not stated else ():
        if (folder / SCRIPT).is_file():  # the checkout that the programs were built in
            return Converter(folder)
    build = installed_build()
    cached = _cached_checkout(build) if build else None
    return Converter(cached) if cached and cached.exists() else None


def describe_converter() -> str:
    converter = installed_converter()
    if converter is None:
        build = installed_build()
        if build:
            raise InputError(f"not on this machine. hubtool fetches build {build}'s with git when a model needs it.")
        raise InputError(f"not on this machine. Install llama.cpp first, or set {VARIABLE} to a clone of its source.")
    return f"{converter.checkout} ({converter.version[:19]})"


def require_converter(*, offline: bool) -> Converter:
    """Returns the converter, fetching the installed build's tag into the cache if need be."""
    converter = installed_converter()
    if converter:
        return converter
    build = installed_build()
    if build is None:
        raise InputError(
            f"This model needs llama.cpp's {SCRIPT}, and hubtool cannot tell which build of llama.cpp is installed. "
            f"Set {VARIABLE} to a checkout of {_REPOSITORY} that matches your {SERVER}."
        )
    by_hand = f"git clone --depth 1 --branch b{build} {public_url(_url())} llama.cpp, and set {VARIABLE} to that folder"
    if offline or not shutil.which("git"):
        cause = "offline mode is on" if offline else "git is not installed"
        raise InputError(f"This model needs llama.cpp's {SCRIPT}, and {cause}. Where you can, run {by_hand}.")
    checkout = _cached_checkout(build)
    with exclusive(str(checkout)), step(f"Fetching llama.cpp's converter, build {build}"):
        if not checkout.exists():
            _clone(build, checkout, by_hand)
    return Converter(checkout)


def _clone(build: int, checkout: Path, by_hand: str) -> None:
    partial = checkout.with_suffix(".part")
    shutil.rmtree(partial, ignore_errors=True)
    command = ["git", "clone", "--quiet", "--depth", "1", "--branch", f"b{build}", "--", _url(), str(partial)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GIT_TERMINAL_PROMPT": "0"})
    if done.returncode or not (partial / SCRIPT).is_file():
        shutil.rmtree(partial, ignore_errors=True)
        cause = done.stderr.replace(_url(), public_url(_url())) if done.returncode else f"it has no {SCRIPT}"
        raise HubError(f"Could not fetch llama.cpp's converter ({summary_of(ValueError(cause))}). Run {by_hand}.")
    partial.rename(checkout)


def _in_folder(folder: Path) -> Converter:
    if not (folder / SCRIPT).is_file():
        raise InputError(f"{VARIABLE} is {folder}, which has no {SCRIPT}. Set it to a checkout of {_REPOSITORY}.")
    build, tags = installed_build(), _build_tags(folder)
    if build and tags and f"b{build}" not in tags:
        raise InputError(
            f"{VARIABLE} is llama.cpp {tags[0]}, and the installed programs are build {build}. A file from another "
            f"build's converter may not load. Check out the tag b{build} there, or unset {VARIABLE}."
        )
    return Converter(folder)


def _build_tags(folder: Path) -> list[str]:
    if not (folder / ".git").exists() or not shutil.which("git"):
        return []
    listed = subprocess.run(["git", "tag", "--points-at", "HEAD"], cwd=folder, capture_output=True, text=True)
    return re.findall(r"(?m)^b\d+$", listed.stdout)


def _is_url(text: str) -> bool:
    return "://" in text or text.startswith("git@")


def _url() -> str:
    return os.environ.get(VARIABLE) or _REPOSITORY


def _cached_checkout(build: int) -> Path:
    return cache_folder("llama.cpp") / f"b{build}-{cache_key(_url())}"
