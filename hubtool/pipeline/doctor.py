"""`doctor`: what works on this machine, and the remedy for each thing that does not."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from hubtool.common import extras
from hubtool.common.cache import cache_folder
from hubtool.common.errors import HubError, InputError
from hubtool.common.resources import available_memory
from hubtool.common.text import format_size
from hubtool.common.version import __version__
from hubtool.formats.base import exporter_for
from hubtool.hub.client import connect
from hubtool.release.formats import FORMATS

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
    of_formats = [finding for name in FORMATS for finding in _format(name)]
    findings = [*map(_extra, extras.EXTRAS), *of_formats, _login(endpoint, offline=offline), *_resources()]
    return Diagnosis(__version__, findings)


def _extra(name: str) -> Finding:
    if absent := extras.missing(extras.EXTRAS[name]):
        return Finding(f"{name} extra", False, f"lacks {', '.join(absent)}", extras.install_command(name))
    return Finding(f"{name} extra", True, "installed")


def _format(name: str) -> Iterator[Finding]:
    spec = FORMATS[name]
    absent = extras.missing((*spec.modules, *spec.runtime_modules))
    if absent and spec.extra:
        yield Finding(f"{name} format", False, f"lacks {', '.join(absent)}", extras.install_command(spec.extra))
    else:
        yield Finding(f"{name} format", True, f"for {spec.runtime}")
    for program in spec.programs:
        try:
            yield Finding(program, True, exporter_for(name).version_of(program))
        except InputError as error:
            found, _, remedy = str(error).partition(". ")
            yield Finding(program, False, found, remedy)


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
