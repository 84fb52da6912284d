"""Tells which extra to install, and how, without importing anything."""

import json
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError, first_few

# Each extra's modules, by the names that they are imported under. `release.formats` has the formats' extras.
EXTRAS = {
    "llm": ("torch", "transformers", "peft", "bitsandbytes", "gguf"),
    "sentence-transformers": ("sentence_transformers",),
    "vision": ("torchvision", "timm"),
    "tf": ("tensorflow", "bert4torch"),
    "bert4torch": ("bert4torch",),
    "samples": ("torch", "transformers", "datasets", "jiwer", "av", "PIL"),
}
_TRAINERS = ("trl", "unsloth", "axolotl", "llamafactory", "lightning", "deepspeed", "hubtool_record")


def missing(modules: Iterable[str]) -> list[str]:
    return [module for module in modules if find_spec(module) is None]


def installed_version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def require(extra: str, modules: tuple[str, ...], purpose: str, alternative: str = "") -> None:
    if absent := missing(modules):
        raise InputError(
            f"{purpose} needs {first_few(absent)}. Install the '{extra}' extra: {install_command(extra)}"
            + (f"\n{alternative}" if alternative else "")
        )


def install_command(extra: str) -> str:
    """Returns the command that adds an extra to this copy of hubtool, with the tool that installed it."""
    from importlib import metadata

    prefix, installed = Path(sys.prefix), next(iter(metadata.distributions(name="hubtool")), None)
    origin = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    if (receipt := prefix / "uv-receipt.toml").is_file():  # uv replaces the whole environment, so name every extra
        import tomllib

        wanted = tomllib.loads(receipt.read_text("utf-8"))["tool"]["requirements"][0].get("extras", [])
        return f"uv tool install --torch-backend cpu {_requirement(origin, sorted({*wanted, extra}))}"
    requirement, python = _requirement(origin, [extra]), shlex.quote(sys.executable)
    if (prefix / "pipx_metadata.json").is_file():
        return f"pipx runpip {prefix.name} install {requirement}"
    is_from_uv = installed and (installed.read_text("INSTALLER") or "").strip() == "uv"
    command = f"uv pip install --python {python} --torch-backend cpu" if is_from_uv else f"{python} -m pip install"
    if len(missing(_TRAINERS)) == len(_TRAINERS) or origin.get("dir_info", {}).get("editable"):
        return f"{command} {requirement}"
    return (
        f"uv tool install --torch-backend cpu {requirement}\nThat keeps it apart from this environment, which seems to "
        f"be for training. To upgrade torch and transformers here instead: {command} {requirement}"
    )


def _requirement(origin: Mapping[str, Any], extras: list[str]) -> str:
    """Returns hubtool as an installer's argument. It is not on PyPI, so this names where the copy came from."""
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    wanted = f"[{','.join(extras)}]"
    if not origin:
        return f'".{wanted}" (in a clone of hubtool)'
    url = re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", origin["url"])
    if origin.get("dir_info", {}).get("editable"):
        return f'--editable "{url2pathname(urlsplit(url).path)}{wanted}"'
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f'"hubtool{wanted} @ {url}"'
