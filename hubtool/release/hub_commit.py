"""Sends a release to the Hub as one commit or pull request, and never as two."""

from collections.abc import Mapping
from dataclasses import dataclass

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from hubtool.hub import retry
from hubtool.hub.refs import Refs
from hubtool.hub.snapshot import list_commit
from hubtool.hub.upload import Uploader
from hubtool.release.finished import Release
from hubtool.release.holdings import Change
from hubtool.runtime.progress import log
from hubtool.runtime.text import format_size


@dataclass(frozen=True)
class Landed:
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

    def send(
        self, changes: list[Change], sent: Mapping[str, CommitOperationAdd], title: str, description: str
    ) -> Landed:
        """`sent` are files that went up ahead."""
        hub, repo = self.refs.hub, self.refs.repo
        names = [change.path for change in changes if change.action != "delete"]
        additions = [sent[name] for name in names if name in sent] + self._upload([n for n in names if n not in sent])
        deletions = [CommitOperationDelete(c.path, is_folder=False) for c in changes if c.action == "delete"]
        failures: list[Exception] = []

        def attempt() -> Landed:
            if failures:  # a commit can apply and lose its reply
                if landed := self.find():
                    return landed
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
            return Landed(info.oid, info.pr_url)

        return hub.call(f"commit to {repo}", attempt)

    def find(self) -> Landed | None:
        """An open pull request with this very release or, for a commit, the branch's head if it has moved to it."""
        refs = self.refs
        if not self.as_pull_request:
            head = refs.commit_of(self.branch)
            return Landed(head) if head != self.parent and self._is_in(head) else None
        for number, commit in refs.recent_pull_requests():
            if self._is_in(commit) and refs.is_open_against(number, self.branch):
                return Landed(commit, f"{refs.hub.endpoint}/{refs.repo}/discussions/{number}")
        return None

    def _upload(self, names: list[str]) -> list[CommitOperationAdd]:
        files = self.release.files
        what = names[0] if len(names) == 1 else f"{len(names)} files"
        log.info(f"Uploading {what} ({format_size(sum(files[name].size for name in names))})")
        uploader = Uploader(self.refs.hub, self.refs.repo, self.branch, self.as_pull_request)
        return list(uploader.send(self.release.path, {name: files[name].sha256 for name in names}).values())

    def _is_in(self, commit: str) -> bool:
        remote, path_of = list_commit(self.refs.hub, self.refs.repo, commit).files, self.release.path
        files = self.release.files.items()
        return all(name in remote and remote[name].matches(path_of(name), record.sha256) for name, record in files)


def _may_still_apply(error: Exception) -> bool:
    """Whether the Hub may be working on the commit even now."""
    timed_out = isinstance(error, httpx2.ReadTimeout) and "/commit/" in error.request.url.path
    return timed_out or retry.status_of(error) == 504
