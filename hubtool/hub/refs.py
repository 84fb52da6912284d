"""A repo's branches, tags and pull requests. Every write here is safe to repeat."""

from collections.abc import Iterator
from dataclasses import dataclass

from huggingface_hub import GitRefs

from hubtool.common.progress import log
from hubtool.hub.client import Hub, Refused, RevisionNotFound

_RECENT_PULL_REQUESTS = 20


@dataclass(frozen=True)
class Refs:
    hub: Hub
    repo: str

    def commit_of(self, revision: str) -> str:
        info = self.hub.call(f"read {self.repo}", lambda: self.hub.api.model_info(self.repo, revision=revision))
        return str(info.sha)

    def is_branch(self, name: str) -> bool:
        return name.startswith("refs/pr/") or any(ref.name == name for ref in self._listing().branches)

    def make_branch(self, name: str, start: str) -> None:
        self.hub.call(
            f"create the branch {name}",
            lambda: self.hub.api.create_branch(self.repo, branch=name, revision=start, exist_ok=True),
        )

    def tagged(self, tag: str) -> str | None:
        """Returns the tag's commit, or None. The Hub resolves it, since the listing has an annotated tag's own id."""
        return self.commit_of(tag) if any(ref.name == tag for ref in self._listing().tags) else None

    def tags(self) -> dict[str, str]:
        """Returns the commit of each tag."""
        return {ref.name: self.commit_of(ref.name) for ref in self._listing().tags}

    def make_tag(self, tag: str, commit: str) -> None:
        """Creates the tag. An existing tag is not moved."""
        api = self.hub.api
        self.hub.call(
            f"create the tag {tag}", lambda: api.create_tag(self.repo, tag=tag, revision=commit, exist_ok=True)
        )

    def delete_tag(self, tag: str) -> None:
        try:
            self.hub.call(f"delete the tag {tag}", lambda: self.hub.api.delete_tag(self.repo, tag=tag))
        except RevisionNotFound:
            log.debug("An earlier try had deleted it.")

    def recent_pull_requests(self) -> Iterator[tuple[int, str]]:
        """Yields the number and last commit of each recent pull request, newest first."""
        refs = self._listing(with_pull_requests=True).pull_requests or []
        commits = {int(ref.ref.rpartition("/")[2]): ref.target_commit for ref in refs}
        yield from sorted(commits.items(), reverse=True)[:_RECENT_PULL_REQUESTS]

    def is_open_against(self, number: int, branch: str) -> bool:
        api = self.hub.api
        try:
            details = self.hub.call("read a pull request", lambda: api.get_discussion_details(self.repo, number))
        except Refused:
            return True  # a Hub that serves no discussions has no way to close one
        return details.status in ("open", "draft") and details.target_branch in (None, branch, f"refs/heads/{branch}")

    def _listing(self, *, with_pull_requests: bool = False) -> GitRefs:
        return self.hub.call(
            f"list the branches and tags of {self.repo}",
            lambda: self.hub.api.list_repo_refs(self.repo, include_pull_requests=with_pull_requests),
        )
