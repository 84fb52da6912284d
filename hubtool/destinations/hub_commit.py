"""Sends a release to the Hub: large files as they are written, and then one commit or pull request, never two."""

import threading
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from hubtool.common.line_ends import GIT_ATTRIBUTES
from hubtool.common.progress import log
from hubtool.common.text import format_size
from hubtool.destinations.listing import Change, Release
from hubtool.hub import retry
from hubtool.hub.refs import Refs
from hubtool.hub.snapshot import list_commit
from hubtool.hub.upload import Uploader
from hubtool.release.manifest import FileRecord


@dataclass(frozen=True)
class HubCommit:
    commit: str
    pull_request: str | None = None
    is_new: bool = True


@dataclass(frozen=True)
class PendingCommit:
    refs: Refs
    release: Release
    branch: str
    parent: str
    as_pull_request: bool
    git_attributes: bytes | None
    """A new .gitattributes. It is no file of the release, because the Hub adds its own rules to it."""

    def send(
        self, changes: list[Change], sent: Mapping[str, CommitOperationAdd], title: str, description: str
    ) -> HubCommit:
        """Uploads the changed files that are not in `sent` already, and makes the commit or pull request."""
        hub, repo = self.refs.hub, self.refs.repo
        names = [change.path for change in changes if change.action != "delete"]
        additions = [sent[name] for name in names if name in sent] + self._upload([n for n in names if n not in sent])
        additions += [CommitOperationAdd(GIT_ATTRIBUTES, self.git_attributes)] if self.git_attributes else []
        deletions = [CommitOperationDelete(c.path, is_folder=False) for c in changes if c.action == "delete"]
        failures: list[Exception] = []

        def attempt() -> HubCommit:
            if failures:  # a commit can apply and lose its reply
                if applied := self.find_already_applied():
                    return applied
                if self.as_pull_request and _may_still_apply(failures[-1]):
                    raise failures[-1]  # no parent check guards a pull request, so keep looking and send no second one
            try:
                info = hub.api.create_commit(
                    repo,
                    [*additions, *deletions],
                    commit_message=title,
                    commit_description=description,
                    revision=self.branch,
                    create_pr=self.as_pull_request,
                    parent_commit=self.parent,
                )
            except Exception as error:
                failures.append(error)
                raise
            return HubCommit(info.oid, info.pr_url)

        return hub.call(f"commit to {repo}", attempt)

    def find_already_applied(self) -> HubCommit | None:
        """Returns the open pull request, or the branch's new head, that already holds this release, if any."""
        refs = self.refs
        if not self.as_pull_request:
            head = refs.commit_of(self.branch)
            return HubCommit(head) if head != self.parent and self._holds_release(head) else None
        for number, commit in refs.recent_pull_requests():
            if self._holds_release(commit) and refs.is_open_against(number, self.branch):
                return HubCommit(commit, f"{refs.hub.endpoint}/{refs.repo}/discussions/{number}")
        return None

    def _upload(self, names: list[str]) -> list[CommitOperationAdd]:
        files = self.release.files
        what = names[0] if len(names) == 1 else f"{len(names)} files"
        log.info(f"Uploading {what} ({format_size(sum(files[name].size for name in names))})")
        uploader = Uploader(self.refs.hub, self.refs.repo, self.branch, self.as_pull_request)
        return list(uploader.send(self.release.path, {name: files[name].sha256 for name in names}).values())

    def _holds_release(self, commit: str) -> bool:
        remote, path_of = list_commit(self.refs.hub, self.refs.repo, commit).files, self.release.path
        files = self.release.files.items()
        return all(name in remote and remote[name].matches(path_of(name), record.sha256) for name, record in files)


def _may_still_apply(error: Exception) -> bool:
    """Returns whether the Hub may still be working on the commit that failed with this error."""
    timed_out = isinstance(error, httpx2.ReadTimeout) and "/commit/" in error.request.url.path
    return timed_out or retry.status_of(error) == 504


class BackgroundUploader:
    def __init__(self, uploader: Uploader, folder: Path, *, overlapping: bool) -> None:
        self._uploader, self._folder, self._overlapping = uploader, folder, overlapping
        self._uploads: list[Future[dict[str, CommitOperationAdd]]] = []

    def __enter__(self) -> "BackgroundUploader":
        self._bars_were_off = are_progress_bars_disabled()
        if not self._bars_were_off:
            disable_progress_bars()  # the client's would be drawn over the build's own
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not isinstance(error, KeyboardInterrupt):
            wait(self._uploads)
        if not self._bars_were_off:
            enable_progress_bars()

    def send_and_delete(self, name: str, record: FileRecord, *, is_in_repo: bool) -> None:
        """Uploads a file and deletes it, one at a time. If `overlapping`, it returns before the upload ends."""

        def upload() -> None:
            try:
                additions = self._uploader.send(self._folder.joinpath, {name: record.sha256})
                (self._folder / name).unlink()
                outcome.set_result(additions)
            except Exception as error:
                outcome.set_exception(error)

        self.wait_for_uploads()
        if is_in_repo:
            (self._folder / name).unlink()
            return
        log.info(f"Uploading {name} ({format_size(record.size)})")
        outcome: Future[dict[str, CommitOperationAdd]] = Future()
        self._uploads.append(outcome)
        threading.Thread(target=upload, daemon=True).start()  # unlike a pool's thread, it does not hold up Ctrl-C
        if not self._overlapping:
            self.wait_for_uploads()

    def wait_for_uploads(self) -> dict[str, CommitOperationAdd]:
        """Waits for the current upload, and returns the additions of all uploads. Raises if one failed."""
        return {name: addition for upload in self._uploads for name, addition in upload.result().items()}
