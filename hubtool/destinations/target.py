"""Where the user asked a release to go, and how. Opening it gives the destination."""

import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from hubtool.common.errors import InputError
from hubtool.destinations.base import Destination
from hubtool.destinations.folder import folder_destination
from hubtool.hub.names import is_repo_id, spelled_as_path, split_revision, without_hub_address
from hubtool.release.formats import place_of

_BAD_REF = re.compile(r"[\s~^:?*\[\\\x00-\x1f]|\.\.|@\{|//|^[-./]|[./]$|\.lock$|^$")


@dataclass(frozen=True, kw_only=True)
class Target:
    to: str | Path | None
    revision: str | None = None
    tag: str | None = None
    private: bool = False
    public: bool = False
    create_pr: bool = False
    force: bool = False
    dry_run: bool = False
    endpoint: str | None = None
    offline: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.to, str) and (named := without_hub_address(self.to, self.endpoint)) != self.to:
            repo, branch = split_revision(named)
            object.__setattr__(self, "to", repo)
            object.__setattr__(self, "revision", self.revision or (None if branch == "main" else branch))
        for flag, name in (("--tag", self.tag), ("--revision", self.revision)):
            if name is not None and _BAD_REF.search(name):
                raise InputError(f"{flag} {name!r} is not a valid git name. Use letters, digits, '.', '-' and '/'.")
        if self.tag and self.create_pr:
            raise InputError("--tag and --create-pr do not go together. Tag the release once it is merged.")
        if self.private and self.public:
            raise InputError("--private and --public do not go together. Leave one out.")
        if self._folder and (self.private or self.public or self.tag or self.revision or self.create_pr):
            raise InputError(
                "--private, --public, --tag, --revision and --create-pr apply to the Hub, not to a folder."
            )
        if not self._folder and self.to is not None and not is_repo_id(str(self.to)):
            raise InputError(
                f"--to {self.to} is not a repo. Write NAMESPACE/NAME for the Hub, or ./{self.to} for a folder."
            )

    @property
    def limits_disk_by_default(self) -> bool:
        """Whether the release is written in hubtool's cache, and so shares the free disk with the downloads."""
        return self._folder is None

    def for_format(self, format: str, formats: Sequence[str]) -> "Target":
        """Returns the target of one of a build's releases."""
        if self.to is None or len(formats) == 1:
            return self
        to = folder_of(self._folder, format, formats) if self._folder else place_of(str(self.to), format, formats)
        return replace(self, to=to)

    def open(self, name: str, default_repo: str | None, *, is_finished: bool) -> AbstractContextManager[Destination]:
        """Opens the destination. `is_finished` means that the release exists, so earlier builds are ignored."""
        if self._folder:
            return folder_destination(self._folder, force=self.force, dry_run=self.dry_run)
        from hubtool.destinations.hub_repo import hub_destination

        return hub_destination(self, name, str(self.to) if self.to else default_repo, is_finished=is_finished)

    @property
    def _folder(self) -> Path | None:
        is_path = isinstance(self.to, Path) or (self.to is not None and spelled_as_path(self.to))
        return Path(str(self.to)).expanduser() if is_path else None


def folder_of(named: Path, format: str, formats: Sequence[str]) -> Path:
    """Returns the folder of one of a build's releases. The others are beside it."""
    folder = named.resolve() if named.name in ("", "..") else named
    return folder.parent / place_of(folder.name, format, formats)
