"""A Hub repo as the destination of a release: one commit, whatever goes wrong on the way."""

from dataclasses import dataclass

import httpx2
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, constants

from hubtool.hub import retry
from hubtool.hub.client import ATTEMPTS_OVER_CLIENT, Hub, Refused, RepoNotFound, RevisionNotFound
from hubtool.hub.snapshot import Snapshot, list_commit
from hubtool.release.finished import Release
from hubtool.release.holdings import Change, Holdings, of_snapshot
from hubtool.release.target import Target
from hubtool.runtime.errors import HubError, InputError
from hubtool.runtime.progress import log
from hubtool.runtime.sizes import format_size

_RECENT_PULL_REQUESTS = 20


@dataclass(frozen=True)
class Landed:
    commit: str
    pull_request: str | None = None
    is_new: bool = True


class HubDestination:
    def __init__(self, hub: Hub, target: Target) -> None:
        """Looks at the repo, and refuses what can be refused before a build. Writes nothing."""
        self.hub, self.target, self.repo = hub, target, target.repo
        self.branch = target.revision or constants.DEFAULT_REVISION
        self.url = f"{hub.endpoint}/{self.repo}"
        self._look()
        self._require_write_access()
        self._refuse_conflicts(None)

    def _look(self) -> None:
        """Reads the head of the branch, or of the default branch if the branch is still to be made."""
        api, self._branch_exists = self.hub.api, True
        try:
            try:
                info = self.hub.call(f"read {self.repo}", lambda: api.model_info(self.repo, revision=self.branch))
            except RevisionNotFound:
                info = self.hub.call(f"read {self.repo}", lambda: api.model_info(self.repo))
                self._branch_exists = False
        except RepoNotFound:
            self._stand_on(Snapshot(self.hub, self.repo, "", {}))
            return
        if self.target.private and not info.private:
            raise InputError(f"{self.repo} is public, and --private cannot change that. Make it private on the Hub.")
        self._stand_on(list_commit(self.hub, self.repo, str(info.sha)))
        if self.target.revision:
            refs = self.hub.call(f"list the branches of {self.repo}", lambda: api.list_repo_refs(self.repo))
            is_branch = self.branch.startswith("refs/pr/") or any(ref.name == self.branch for ref in refs.branches)
            if self._branch_exists and not is_branch:
                raise InputError(f"--revision {self.branch} is a tag or a commit. Name a branch to publish to.")

    def _stand_on(self, head: Snapshot) -> None:
        self.head = head
        self.holdings: Holdings = of_snapshot(head)

    def _require_write_access(self) -> None:
        api = self.hub.api
        if not self.head.commit:
            account = self.hub.call("check the token", api.whoami)
            if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise HubError(f"This token may only read, so it cannot create {self.repo}. Run `hf auth login`.")
            namespace = self.repo.partition("/")[0]
            if namespace.lower() not in [owner["name"].lower() for owner in (account, *account.get("orgs", []))]:
                log.warning(f"{account['name']} is not known as a member of {namespace}, so the Hub may refuse.")
        elif not self.target.create_pr:
            self.hub.call(f"get write access to {self.repo}", lambda: api.auth_check(self.repo, write=True))

    def _refuse_conflicts(self, release: Release | None) -> None:
        if not (self.target.force or self.target.create_pr):
            self.holdings.refuse_to_lose_work(release.files if release else {}, "--force or --create-pr")

    def changes(self, release: Release) -> list[Change]:
        self._refuse_conflicts(release)
        changes = self.holdings.changes(release.files)
        self.check_tag(will_commit=bool(changes))
        return changes

    def check_tag(self, *, will_commit: bool) -> None:
        tagged = self._tagged_commit() if self.target.tag and self.head.commit else None
        if tagged and (will_commit or tagged != self.head.commit) and not self.target.force:
            raise InputError(
                f"The tag {self.target.tag} of {self.repo} already marks commit {tagged[:8]}. "
                "Choose another tag, or move it with --force."
            )

    def leave_as_it_is(self, *, dry_run: bool) -> Landed:
        self.check_tag(will_commit=False)
        landed = Landed(self.head.commit, is_new=False)
        return landed if dry_run else self._finish(landed)

    def publish(self, release: Release, title: str, description: str) -> Landed:
        if self.changes(release) and not self.head.commit:
            # exist_ok makes this safe to repeat, but hides a refusal, so the repo is looked at afterwards.
            private = self.target.private or None
            self.hub.call(
                f"create {self.repo}", lambda: self.hub.api.create_repo(self.repo, private=private, exist_ok=True)
            )
            self._look()
            if not self.head.commit:
                raise HubError(f"{self.repo} could not be created. Check that the token may write to its namespace.")
        for _ in range(3):
            if not (changes := self.changes(release)):
                return self.leave_as_it_is(dry_run=False)
            if self.target.create_pr and (opened := self._pull_request_with(release)):
                return Landed(opened.commit, opened.pull_request, is_new=False)
            self._make_branch()
            try:
                return self._finish(self._commit(release, changes, title, description))
            except Refused as refusal:
                if refusal.status != 412:
                    raise
            if landed := self._commit_with(release):
                return self._finish(landed)
            if not self.target.force:
                break
            self._look()
        raise HubError(
            f"Someone else wrote to {self.repo} during this run, so nothing was published. Look at their commit, "
            "then run the command again, or use --force or --create-pr."
        )

    def _commit(self, release: Release, changes: list[Change], title: str, description: str) -> Landed:
        api, create_pr = self.hub.api, self.target.create_pr
        additions = [_addition(release, change.path) for change in changes if change.action != "delete"]
        deletions = [CommitOperationDelete(c.path, is_folder=False) for c in changes if c.action == "delete"]
        log.info(f"Uploading {len(additions)} files ({format_size(sum(a.upload_info.size for a in additions))})")
        # Uploading first lets the commit take a fresh token: one from trusted publishing lasts an hour.
        self.hub.call(
            f"upload to {self.repo}",
            lambda: api.preupload_lfs_files(
                self.repo, additions, revision=self.branch, create_pr=create_pr, free_memory=False
            ),
            ATTEMPTS_OVER_CLIENT,
        )
        if ignored := [addition.path_in_repo for addition in additions if addition._should_ignore]:
            raise InputError(f"The .gitignore of {self.repo} would drop {ignored[0]}. Remove that rule on the Hub.")
        failures: list[Exception] = []

        def attempt() -> Landed:
            if failures:  # a commit can apply and lose its reply
                if landed := self._pull_request_with(release) if create_pr else self._commit_with(release):
                    return landed
                if create_pr and _may_still_apply(failures[-1]):
                    raise failures[-1]  # no parent check guards a pull request, so keep looking and send no second one
            try:
                info = api.create_commit(
                    self.repo,
                    [*additions, *deletions],
                    commit_message=title,
                    commit_description=description,
                    revision=self.branch,
                    create_pr=create_pr,
                    parent_commit=self.head.commit,
                )
            except Exception as error:
                failures.append(error)
                raise
            return Landed(info.oid, info.pr_url)

        return self.hub.call(f"commit to {self.repo}", attempt)

    def _commit_with(self, release: Release) -> Landed | None:
        """The branch's head, if it has moved and holds this very release."""
        info = self.hub.call(f"read {self.repo}", lambda: self.hub.api.model_info(self.repo, revision=self.branch))
        return Landed(str(info.sha)) if info.sha != self.head.commit and self._holds(str(info.sha), release) else None

    def _pull_request_with(self, release: Release) -> Landed | None:
        api = self.hub.api
        refs = self.hub.call("list pull requests", lambda: api.list_repo_refs(self.repo, include_pull_requests=True))
        commits = {int(ref.ref.rpartition("/")[2]): ref.target_commit for ref in refs.pull_requests or []}
        for number in sorted(commits, reverse=True)[:_RECENT_PULL_REQUESTS]:
            if self._holds(commits[number], release) and self._is_open(number):
                return Landed(commits[number], f"{self.url}/discussions/{number}")
        return None

    def _is_open(self, number: int) -> bool:
        try:
            details = self.hub.call(
                "read a pull request", lambda: self.hub.api.get_discussion_details(self.repo, number)
            )
        except Refused:
            return True  # a Hub that serves no discussions has no way to close one
        return details.status in ("open", "draft")

    def _holds(self, commit: str, release: Release) -> bool:
        remote = list_commit(self.hub, self.repo, commit).files
        files = release.files.items()
        return all(name in remote and remote[name].matches(release.folder / name, it.sha256) for name, it in files)

    def _make_branch(self) -> None:
        if not self._branch_exists:
            api, start = self.hub.api, self.head.commit
            self.hub.call(
                f"create the branch {self.branch}",
                lambda: api.create_branch(self.repo, branch=self.branch, revision=start, exist_ok=True),
            )
            self._branch_exists = True

    def _finish(self, landed: Landed) -> Landed:
        """Gives the commit its branch and tag, which a run that was cut short may have left undone."""
        api, tag = self.hub.api, self.target.tag
        self._make_branch()
        if not tag or (tagged := self._tagged_commit()) == landed.commit:
            return landed
        if tagged and self.target.force:
            log.warning(f"Moving the tag {tag} from commit {tagged[:8]}.")
            try:
                self.hub.call(f"delete the tag {tag}", lambda: api.delete_tag(self.repo, tag=tag))
            except RevisionNotFound:
                log.debug("An earlier try had deleted it.")
        self.hub.call(
            f"create the tag {tag}", lambda: api.create_tag(self.repo, tag=tag, revision=landed.commit, exist_ok=True)
        )
        if self._tagged_commit() != landed.commit:
            raise HubError(f"The release is in {self.repo}, but someone else took the tag {tag}. Choose another.")
        return landed

    def _tagged_commit(self) -> str | None:
        """Resolved by the Hub, because the listing gives an annotated tag's own id and not its commit's."""
        api, tag = self.hub.api, self.target.tag
        refs = self.hub.call(f"list the tags of {self.repo}", lambda: api.list_repo_refs(self.repo))
        if not any(ref.name == tag for ref in refs.tags):
            return None
        return self.hub.call(f"read the tag {tag}", lambda: api.model_info(self.repo, revision=tag)).sha


def _addition(release: Release, name: str) -> CommitOperationAdd:
    addition = CommitOperationAdd(name, release.folder / name)
    addition.upload_info.sha256 = bytes.fromhex(release.files[name].sha256)  # saves hashing the file again
    return addition


def _may_still_apply(error: Exception) -> bool:
    """Whether the Hub may be working on the commit even now."""
    timed_out = isinstance(error, httpx2.ReadTimeout) and "/commit/" in error.request.url.path
    return timed_out or retry.status_of(error) == 504
