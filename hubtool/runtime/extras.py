"""Tells which extra to install, without importing anything."""

import json
import re
from importlib.util import find_spec

from hubtool.runtime.errors import InputError, first_few


def require(extra: str, modules: tuple[str, ...], purpose: str, alternative: str = "") -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise InputError(
            f"{purpose} needs {first_few(missing)}. Install the '{extra}' extra: {_install_command(extra)}"
            + (f"\n{alternative}" if alternative else "")
        )


def _install_command(extra: str) -> str:
    """Returns the pip command for an extra. hubtool is not on PyPI, so it names where this copy came from."""
    from importlib import metadata
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    recorded = next((d.read_text("direct_url.json") for d in metadata.distributions(name="hubtool")), None)
    if not recorded:
        return f'pip install ".[{extra}]" (in a clone of hubtool)'
    origin = json.loads(recorded)
    url = re.sub(r"(?<=://)[^/@]*:[^/@]*@", "", origin["url"])
    if origin.get("dir_info", {}).get("editable"):
        return f'pip install --editable "{url2pathname(urlsplit(url).path)}[{extra}]"'
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    return f'pip install "hubtool[{extra}] @ {url}"'
