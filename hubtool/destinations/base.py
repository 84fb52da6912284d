"""The interface of a destination: `begin` gives a folder, `put` takes each file, and `commit` makes the release."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from hubtool.cards.edits import NewCard, SentCard, card_of_release, remember_sent, with_converted_edits, with_edits_of
from hubtool.common.cache import scratch_folder
from hubtool.common.errors import InputError
from hubtool.common.files import read_text
from hubtool.common.progress import log
from hubtool.common.resources import require_disk
from hubtool.destinations.listing import Change, FileListing, Release, is_release_folder, list_folder, with_reasons
from hubtool.release.checks import Verification
from hubtool.release.manifest import CARD_NAME, FileRecord, LoaderRecord
from hubtool.streaming.disk_plan import DiskPlan

if TYPE_CHECKING:
    from hubtool.hub.client import Hub

DIST = Path("dist")
"""Where `convert` builds by default."""


@dataclass(frozen=True)
class CommitResult:
    changes: list[Change] = field(default_factory=list)
    is_new: bool = False
    """False when the destination, or an open pull request, already held the release, and for a dry run."""
    commit: str | None = None
    pull_request: str | None = None


class Destination(ABC):
    """A place that a release goes to. Opening one takes its lock, and its files are unchanged until `commit`."""

    listing: FileListing
    """The files that the destination holds now."""
    name: str
    """The repo's id, or the folder."""
    url: str
    repo: str | None = None
    """The repo that the card's snippets should name."""
    dry_run = False
    can_stream = False
    """Whether a file can be sent and deleted locally before the release is complete."""
    may_overwrite = False
    """Whether other people's work may be replaced: with `--force`, or in a pull request."""
    is_forced = False
    """Whether `--force` was given."""
    has_trusted_manifest = False
    """Whether only the release's owners can have written the manifest. A folder may have come from anywhere."""
    earlier_builds: tuple[Path, ...] = ()
    """Folders that may hold this release from an earlier run, which never sent it."""
    convert_folder: Path | None = None
    """The folder in which `convert` would have built this release. Edits to its card go with the release."""

    def refuse_to_lose_work(self) -> None:  # noqa: B027
        """Raises if any release would replace somebody's work. It is called before a source is fetched."""

    def refuse_other_format(self, format: str) -> None:
        old = self.listing.manifest
        if old and old.release_format != format and not self.may_overwrite:
            raise InputError(
                f"{self.name} holds a {old.release_format} release, which the {format} release would delete. "
                "Give each format its own repo or folder, or replace it with --force."
            )

    def choose_visibility(self, stated: bool | None, private_relative: "Callable[[Hub], str | None]") -> None:  # noqa: B027
        """Decides whether a new repo is private, from the recipe's `private` or else from a relative that is."""

    @property
    def is_private(self) -> bool:
        return False

    def replaces_head_of(self, repo: str | None) -> bool:
        """Whether the release would become what people get when they name this repo."""
        return False

    def confirm(self, sizes: Mapping[str, int]) -> None:  # noqa: B027
        """Raises if these files would become public for the first time, and the user at a terminal declines."""

    def refuse_to_overwrite_sources(self, sources: list[Path]) -> None:  # noqa: B027
        """Raises if a commit would replace one of these files."""

    def prepare(self, card: NewCard) -> None:
        """Raises, before any weight is written, if the commit would be refused, given a draft of its card."""
        self.card_with_edits(card)

    @abstractmethod
    def begin(self, disk: DiskPlan) -> AbstractContextManager[Path]:
        """Yields an empty folder to write the release in."""

    def put(self, name: str, record: FileRecord) -> None:  # noqa: B027
        """Accepts a finished file in `begin`'s folder, and deletes it if the disk plan drops it."""

    def check_commit(self, release: Release) -> None:
        """Raises if `commit` would refuse the release, so that a build can ask each destination before it uses any."""
        release.refuse_access_tokens()
        self.refuse_to_lose_work()
        if not self.may_overwrite:
            self.listing.refuse_to_lose_work(release.files, "--force")
        self.check_tag(will_commit=bool(self.listing.changes(release.files, may_leave_stale=self.is_forced)))
        self.card_with_edits(card_of_release(release.manifest, release.path(CARD_NAME)))
        self.confirm({name: record.size for name, record in release.files.items()})

    def check_tag(self, *, will_commit: bool) -> None:  # noqa: B027
        """Raises if the tag that the user asked for already marks another commit."""

    def commit(self, release: Release, verification: Verification) -> CommitResult:
        """Commits the release, keeping people's edits to the card. The release may have been built elsewhere."""
        result = self._commit_with_edits(release, verification)
        if result.is_new and (deleted := [change.path for change in result.changes if change.action == "delete"]):
            log.info(f"{'The pull request deletes' if result.pull_request else 'Deleted'} {', '.join(deleted)}")
        return replace(
            result, changes=with_reasons(result.changes, release.manifest.included, release.manifest.release_format)
        )

    def _commit_with_edits(self, release: Release, verification: Verification) -> CommitResult:
        if CARD_NAME not in release.manifest.files:
            release.refuse_access_tokens()
            return self._commit(release, verification)
        self.refuse_to_lose_work()  # a folder may have been edited during the build
        sent = self._with_converted_edits(card_of_release(release.manifest, release.path(CARD_NAME)))
        merged = with_edits_of(self.listing.edited_card(), sent, force=self.may_overwrite)
        for warning in merged.warnings:
            log.warning(warning)
        if merged.text != sent.text:
            log.info(f"Keeping what was written by hand in the card of {self.name}")
        with ExitStack() as cleanup:
            if merged.text != read_text(release.path(CARD_NAME)):
                scratch = cleanup.enter_context(scratch_folder())
                (scratch / CARD_NAME).write_bytes(merged.text.encode())
                release = replace(release, edited_card=scratch / CARD_NAME)
            release.refuse_access_tokens()
            result = self._commit(release, verification)
        holds_release = (result.is_new or not result.changes) and not result.pull_request
        if holds_release and sent.edited_in:
            remember_sent(sent.edited_in, self.name, SentCard(sent.built, sent.text))
        return result

    def commit_nothing(self) -> CommitResult:
        """Returns the result for a destination that already holds the release. It is called instead of `commit`."""
        return CommitResult()

    def card_with_edits(self, card: NewCard) -> str:
        """Returns the text that a commit would give the card. Raises if it conflicts with an edit."""
        sent = self._with_converted_edits(card)
        return with_edits_of(self.listing.edited_card(), sent, force=self.may_overwrite).text

    def load_line(self, loader: LoaderRecord, result: CommitResult) -> str:
        """Returns the line of Python that loads the release from here."""
        return loader.line(self.name)

    @abstractmethod
    def _commit(self, release: Release, verification: Verification) -> CommitResult: ...

    def has_converted_release(self) -> bool:
        """Whether `convert` left a release under the same name, whose card may have been edited."""
        return bool(self.convert_folder and is_release_folder(self.convert_folder))

    def _with_converted_edits(self, card: NewCard) -> NewCard:
        if not self.convert_folder or not self.has_converted_release():
            return card
        edited = list_folder(self.convert_folder).edited_card()
        return with_converted_edits(edited, card, self.repo, force=self.may_overwrite)


class ScratchDestination(Destination):
    """A temporary folder, for a build that is only read. Of a file that the disk plan drops, only the hash stays."""

    can_stream = True

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder, self.listing = folder, list_folder(folder)
        self.name, self.url = str(folder), folder.as_uri()
        self._dropped: frozenset[str] = frozenset()

    @contextmanager
    def begin(self, disk: DiskPlan) -> Iterator[Path]:
        require_disk(self.folder, disk.folder_size, "The release")
        self._dropped = disk.dropped
        yield self.folder

    def put(self, name: str, record: FileRecord) -> None:
        if name in self._dropped:
            (self.folder / name).unlink()

    def _commit(self, release: Release, verification: Verification) -> CommitResult:
        return CommitResult()
