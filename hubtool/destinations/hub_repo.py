"""A Hub repo as the destination of a release: what it holds, what must not be overwritten, and its branch and tag."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import constants

from hubtool.cards.edits import NewCard
from hubtool.common.cache import cache_folder, cache_key, exclusive, scratch_folder
from hubtool.common.errors import HubError, InputError
from hubtool.common.files import read_text
from hubtool.common.progress import log, user_agrees
from hubtool.common.resources import require_disk
from hubtool.common.text import format_size
from hubtool.destinations.base import DIST, CommitResult, Destination
from hubtool.destinations.hub_commit import BackgroundUploader, HubCommit, PendingCommit
from hubtool.destinations.listing import Change, Release, is_release_folder, list_snapshot
from hubtool.hub.client import Hub, Refused, RepoNotFound, RevisionNotFound, connect
from hubtool.hub.client_internals import validate_card
from hubtool.hub.names import is_name
from hubtool.hub.refs import Refs
from hubtool.hub.snapshot import Snapshot, list_commit
from hubtool.hub.upload import Uploader, UploadRecord, has_lost_upload
from hubtool.release.checks import Verification
from hubtool.release.manifest import CARD_NAME, MANIFEST_NAME, FileRecord, LoaderRecord
from hubtool.release.report import report_rows
from hubtool.streaming.disk_plan import DiskPlan

if TYPE_CHECKING:
    from hubtool.destinations.target import Target

_COMMIT_ATTEMPTS = 3


@contextmanager
def hub_destination(target: "Target", name: str, repo: str | None, *, is_finished: bool) -> Iterator["HubDestination"]:
    """Locks and opens a repo. With no `repo`, it is `name` in the user's own account."""
    hub = _logged_in(target)
    repo = repo or _repo_in_own_account(name, hub)
    # A build stays here until it is committed, so that a run after a failed upload need not make it again.
    build_folder = cache_folder("builds") / cache_key(f"{hub.endpoint}/{repo}")
    with exclusive(str(build_folder)):
        _drop_if_unfinished(build_folder)
        try:
            yield HubDestination(hub, repo, target, build_folder, converted=None if is_finished else DIST / name)
        finally:
            _drop_if_unfinished(build_folder)
        if not target.dry_run:
            shutil.rmtree(build_folder, ignore_errors=True)


def _logged_in(target: "Target") -> Hub:
    hub = connect(target.endpoint, offline=target.offline, to_write=True)
    if hub.offline:
        raise InputError(
            "Publishing to the Hub needs the network. Drop --offline and HF_HUB_OFFLINE, or use --to ./folder."
        )
    if not hub.has_token():
        raise HubError(
            f"There is no token for {hub.endpoint}. Run `hf auth login` or set HF_TOKEN, or publish without an "
            "account: --to ./folder" + (". An --endpoint gets only HF_TOKEN." if target.endpoint else "")
        )
    return hub


def _repo_in_own_account(name: str, hub: Hub) -> str:
    if not is_name(name):
        raise InputError(f"The Hub does not take '{name}' as a name. Choose one with --to NAMESPACE/NAME.")
    return f"{hub.call('check the token', hub.api.whoami)['name']}/{name}"


def _drop_if_unfinished(build: Path) -> None:
    if not is_release_folder(build):
        shutil.rmtree(build, ignore_errors=True)


class HubDestination(Destination):
    repo: str
    can_stream = has_trusted_manifest = True

    def __init__(self, hub: Hub, repo: str, target: "Target", build_folder: Path, converted: Path | None) -> None:
        self.hub, self.target, self.repo, self.refs = hub, target, repo, Refs(hub, repo)
        self.branch = target.revision or constants.DEFAULT_REVISION
        self.name, self.url = repo, f"{hub.endpoint}/{repo}"
        self.may_overwrite, self.dry_run = target.force or target.create_pr, target.dry_run
        self.convert_folder, self.earlier_builds = converted, (converted, build_folder) if converted else ()
        self._build_folder = build_folder
        self._dropped: frozenset[str] = frozenset()
        self._uploader: BackgroundUploader | None = None
        self._is_confirmed, self.is_forced = False, target.force
        self._is_private = True if target.private else False if target.public else None
        """None leaves it to the Hub, which makes a repo public unless its organisation has another default."""
        self._read_head()
        self._require_write_access()

    def refuse_to_lose_work(self) -> None:
        self._refuse_conflicts(None)

    @property
    def is_private(self) -> bool:
        return bool(self._is_private or (self.head.commit and self._was_private))

    def choose_visibility(self, stated: bool | None, private_relative: Callable[[Hub], str | None]) -> None:
        if self._is_private is not None:
            return
        if stated and self.head.commit and not self._was_private:
            raise InputError(f"{self.repo} is public, and the recipe says private. Make it private on the Hub.")
        if self.head.commit:
            return
        reason = "the recipe says so" if stated else private_relative(self.hub) if stated is None else None
        self._is_private = True if reason else stated
        if reason:
            log.info(f"{self.repo} will be a new private repo, because {reason}. --public overrides that.")
        elif self.dry_run:
            log.info(f"{self.repo} will be a new public repo. --private overrides that.")

    def replaces_head_of(self, repo: str | None) -> bool:
        is_same = self.repo.lower() == str(repo).lower() and self.hub.endpoint == constants.ENDPOINT
        return is_same and self.branch == constants.DEFAULT_REVISION

    def confirm(self, sizes: Mapping[str, int]) -> None:
        if self.head.commit or self._is_private or self.dry_run or self._is_confirmed:
            return
        rows = [f"  {format_size(size):>9}  {name}" for name, size in sorted(sizes.items())]
        rows += [] if MANIFEST_NAME in sizes else [f"  {'':>9}  {MANIFEST_NAME}"]
        facts = "\n".join([f"{self.repo} will be a new public repo, with these files:", *rows])
        if not user_agrees(facts, "Anyone can then copy them. Publish?"):
            raise InputError("Nothing was published. For a private repo, add --private. For a folder, use --to ./NAME.")
        self._is_confirmed = True

    def prepare(self, card: NewCard) -> None:
        self._validate_card(self.card_with_edits(card))
        self.check_tag(will_commit=True)
        shutil.rmtree(self._build_folder, ignore_errors=True)  # an earlier build that is out of date, and takes disk

    @contextmanager
    def begin(self, disk: DiskPlan) -> Iterator[Path]:
        require_disk(self._build_folder, disk.folder_size, "The release")
        if not disk.dropped:
            self._build_folder.mkdir()
            yield self._build_folder
            return
        if not self.head.commit:
            self._create()  # the Hub takes files only for a repo that exists
        branch = self.branch if self._branch_exists else constants.DEFAULT_REVISION
        uploader = Uploader(self.hub, self.repo, branch, self.target.create_pr)
        self._dropped = disk.dropped
        with (
            scratch_folder() as folder,
            BackgroundUploader(uploader, folder, overlapping=disk.sends_while_writing) as self._uploader,
        ):
            yield folder

    def put(self, name: str, record: FileRecord) -> None:
        if self._uploader and name in self._dropped:
            self._uploader.send_and_delete(name, record, is_in_repo=self.listing.has(name, record))

    def load_line(self, loader: LoaderRecord, result: CommitResult) -> str:
        proposed = f"refs/pr/{result.pull_request.rpartition('/')[2]}" if result.pull_request else None
        return loader.line(self.repo, proposed or self.target.revision)

    def _commit(self, release: Release, verification: Verification) -> CommitResult:
        if (named := release.manifest.recipe.get("repo")) != self.repo:
            log.warning(f"The card's snippets name {named or 'no repo'}. To correct that, use --set repo={self.repo}.")
        if (changes := self._changes(release)) and CARD_NAME in release.files:
            self._validate_card(read_text(release.path(CARD_NAME)))
        if self.dry_run:
            return CommitResult(changes)
        title = f"Publish {self.repo.partition('/')[2]} with hubtool {release.manifest.hubtool}"
        hub_commit = self._send(release, title, _description(verification))
        UploadRecord(self.hub, self.repo).clear()
        return CommitResult(changes, hub_commit.is_new, hub_commit.commit, hub_commit.pull_request)

    def commit_nothing(self) -> CommitResult:
        return CommitResult(commit=self._finish_without_commit().commit)

    def _read_head(self) -> None:
        """Reads the head of the branch, or of the default branch if the branch is still to be made."""
        api, self._branch_exists = self.hub.api, True
        try:
            try:
                info = self.hub.call(f"read {self.repo}", lambda: api.model_info(self.repo, revision=self.branch))
            except RevisionNotFound:
                info = self.hub.call(f"read {self.repo}", lambda: api.model_info(self.repo))
                self._branch_exists = False
        except RepoNotFound:
            self._set_head(Snapshot(self.hub, self.repo, "", {}))
            return
        self._was_private = bool(info.private)
        if self._is_private and not info.private:
            raise InputError(
                f"{self.repo} is public, and --private cannot change that. Make it private on the Hub or, if the flag "
                "is for another format's repo, publish that format alone."
            )
        if self.target.public and info.private:
            raise InputError(
                f"{self.repo} is private, and --public cannot change that. Make it public on the Hub or, if the flag "
                "is for another format's repo, publish that format alone."
            )
        if not info.sha:
            raise HubError(f"{self.repo} has no commit to build on. Add a .gitattributes file to it on the Hub.")
        self._set_head(list_commit(self.hub, self.repo, info.sha))
        if self.target.revision and self._branch_exists and not self.refs.is_branch(self.branch):
            raise InputError(f"--revision {self.branch} is a tag or a commit. Name a branch to publish to.")

    def _set_head(self, head: Snapshot) -> None:
        self.head = head
        self.listing = list_snapshot(head)

    def _require_write_access(self) -> None:
        api = self.hub.api
        if os.environ.get("HF_OIDC_RESOURCE") == self.repo:
            return  # trusted publishing gave a token for this very repo
        if not self.head.commit:
            account = self.hub.call("check the token", api.whoami)
            if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise HubError(f"This token may only read. Get one that may write, and {self.hub.how_to_log_in}.")
            namespace = self.repo.partition("/")[0]
            if namespace.lower() not in [owner["name"].lower() for owner in (account, *account.get("orgs", []))]:
                log.warning(f"{account['name']} is not known as a member of {namespace}, so the Hub may refuse.")
        elif not (self.target.create_pr and self._branch_exists):
            self.hub.call(f"get write access to {self.repo}", lambda: api.auth_check(self.repo, write=True))

    def _refuse_conflicts(self, release: Release | None) -> None:
        if not self.may_overwrite:
            self.listing.refuse_to_lose_work(release.files if release else {}, "--force or --create-pr")

    def _changes(self, release: Release) -> list[Change]:
        self._refuse_conflicts(release)
        changes = self.listing.changes(release.files, may_leave_stale=self.is_forced)
        self.check_tag(will_commit=bool(changes))
        return changes

    def _validate_card(self, card: str) -> None:
        """Validates the metadata early. The commit would do so only after the repo is made and weights are sent."""
        self.hub.call("check the card's metadata", lambda: validate_card(self.hub.api, card))

    def check_tag(self, *, will_commit: bool) -> None:
        tagged = self.refs.tagged(self.target.tag) if self.target.tag and self.head.commit else None
        if tagged and (will_commit or tagged != self.head.commit) and not self.target.force:
            raise InputError(
                f"The tag {self.target.tag} of {self.repo} already marks commit {tagged[:8]}. "
                "Choose another tag, or move it with --force."
            )

    def _finish_without_commit(self) -> HubCommit:
        self.check_tag(will_commit=False)
        hub_commit = HubCommit(self.head.commit, is_new=False)
        return hub_commit if self.dry_run else self._set_branch_and_tag(hub_commit)

    def _send(self, release: Release, title: str, description: str) -> HubCommit:
        if not self.head.commit:
            self.confirm({name: record.size for name, record in release.files.items()})
            self._create()
        sent = self._uploader.wait_for_uploads() if self._uploader else {}
        has_sent_again = False
        for _ in range(_COMMIT_ATTEMPTS):
            if not (changes := self._changes(release)):
                return self._finish_without_commit()
            if any(change.path in self._dropped and change.path not in sent for change in changes):
                break  # the other writer replaced a shard that the repo had, and ours is gone
            commit = PendingCommit(
                self.refs, release, self.branch, self.head.commit, self.target.create_pr, self.listing.git_attributes()
            )
            if self.target.create_pr and (opened := commit.find_already_applied()):
                return replace(opened, is_new=False)
            self._make_branch()
            try:
                return self._set_branch_and_tag(commit.send(changes, sent, title, description))
            except Refused as refusal:
                if has_lost_upload(refusal) and not has_sent_again:
                    UploadRecord(self.hub, self.repo).mark_expired()
                    if sent:
                        raise HubError(
                            f"{refusal} The Hub dropped an upload. Run the command again to resend it."
                        ) from None
                    log.info("The Hub has dropped an upload that was not committed in time, so it is sent again")
                    has_sent_again = True
                    continue
                if refusal.status != 412:
                    raise
            if hub_commit := commit.find_already_applied():
                return self._set_branch_and_tag(hub_commit)
            if not self.target.force:
                break
            self._read_head()
        raise HubError(
            f"Someone else wrote to {self.repo} during this run, so this release was not published. Look at their "
            "commit, then run the command again, or use --force or --create-pr."
        )

    def _create(self) -> None:
        """Creates the repo and checks that it exists, since `exist_ok`, which allows retries, hides a refusal."""
        api, private = self.hub.api, self._is_private
        self.hub.call(f"create {self.repo}", lambda: api.create_repo(self.repo, private=private, exist_ok=True))
        self._read_head()
        if not self.head.commit:
            raise HubError(f"{self.repo} could not be created. Check that the token may write to its namespace.")

    def _make_branch(self) -> None:
        if not self._branch_exists:
            self.refs.make_branch(self.branch, self.head.commit)
            self._branch_exists = True

    def _set_branch_and_tag(self, hub_commit: HubCommit) -> HubCommit:
        """Creates the commit's branch and tag, which an interrupted run may have left undone."""
        self._make_branch()
        if not (tag := self.target.tag) or (tagged := self.refs.tagged(tag)) == hub_commit.commit:
            return hub_commit
        if tagged and self.target.force:
            log.warning(f"Moving the tag {tag} from commit {tagged[:8]}.")
            self.refs.delete_tag(tag)
        self.refs.make_tag(tag, hub_commit.commit)
        if self.refs.tagged(tag) != hub_commit.commit:
            raise HubError(f"The release is in {self.repo}, but someone else took the tag {tag}. Choose another.")
        return hub_commit


def _description(verification: Verification) -> str:
    return "\n".join(f"{label}: {line}" for label, line in report_rows(verification, with_remedies=False))
