"""Where a release goes: a folder or a Hub repo. Files are put there, and then one commit makes them the release."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from hubtool.release.finished import Release
from hubtool.release.holdings import Change, Holdings
from hubtool.release.manifest import FileRecord
from hubtool.release.verification import Verification

DIST = Path("dist")
"""Where `convert` builds by default."""


@dataclass(frozen=True)
class Landing:
    changes: list[Change] = field(default_factory=list)
    is_new: bool = False
    """False when the destination, or an open pull request, already held the release, and for a dry run."""
    commit: str | None = None
    pull_request: str | None = None


class Destination(ABC):
    """Opening one takes its lock. Until `commit`, it is unchanged."""

    holdings: Holdings
    """What it holds now."""
    name: str
    """The repo's id, or the folder."""
    url: str
    may_overwrite = False
    """Whether the user asked to replace other people's work, or only proposes to."""
    guards_its_manifest = False
    """Whether only the release's owners can have written its manifest. A folder may have come from anywhere."""

    @abstractmethod
    def refuse_to_lose_work(self) -> None:
        """Raises if any release would replace somebody's work. Asked before a source is fetched."""

    @abstractmethod
    def begin(self, size: int) -> Path:
        """An empty folder to write a release of about `size` bytes in."""

    def put(self, name: str, record: FileRecord) -> None:  # noqa: B027
        """Takes a file in that folder, which is finished."""

    @abstractmethod
    def commit(self, release: Release, verification: Verification) -> Landing:
        """`release` is the one that was put, or a finished one that lies elsewhere."""

    def leave_as_it_is(self) -> Landing:
        """For a destination that already holds the release."""
        return Landing()

    def earlier_builds(self, name: str) -> list[Path]:
        """Folders that may hold a release of this name that never landed."""
        return []

    def refuse_to_hold(self, sources: list[Path]) -> None:  # noqa: B027
        """Raises if a commit would replace one of these."""
