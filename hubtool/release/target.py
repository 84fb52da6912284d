"""Where on the Hub a release should go, and how."""

import re
from dataclasses import dataclass

from hubtool.runtime.errors import InputError

_BAD_REF = re.compile(r"[\s~^:?*\[\\\x00-\x1f]|\.\.|@\{|//|^[-./]|[./]$|\.lock$|^$")


@dataclass(frozen=True)
class Target:
    repo: str
    revision: str | None = None
    tag: str | None = None
    private: bool = False
    create_pr: bool = False
    force: bool = False

    def __post_init__(self) -> None:
        for flag, name in (("--tag", self.tag), ("--revision", self.revision)):
            if name is not None and _BAD_REF.search(name):
                raise InputError(f"{flag} {name!r} is not a valid git name. Use letters, digits, '.', '-' and '/'.")
        if self.tag and self.create_pr:
            raise InputError("--tag and --create-pr do not go together. Tag the release once it is merged.")
