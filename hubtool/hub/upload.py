"""Uploads files before their commit, and checks each against the hash that it was written with."""

import os
import re
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd

from hubtool.common.cache import cache_folder, cache_key
from hubtool.common.errors import CheckFailed, InputError
from hubtool.common.progress import log
from hubtool.hub import client_internals, retry, xet
from hubtool.hub.client import ATTEMPTS_OVER_CLIENT, Hub

_SMALL_BYTES = 1_000_000

# The Hub keeps an uncommitted upload for about 20 hours, and the rerun itself takes time.
_TRUSTED_SECONDS = 12 * 3600


def has_lost_upload(refusal: Exception) -> bool:
    """Whether the Hub refused a commit because a file that was uploaded for it is gone."""
    return bool(re.search(r"(?i)LFS pointer.*does not exist", str(refusal)))


@dataclass(frozen=True)
class UploadRecord:
    """When uploads to a repo began that no commit has followed. Xet's cache would trust them for weeks."""

    hub: Hub
    repo: str

    def begin(self) -> bool:
        """Notes an upload, and returns whether earlier ones may have expired."""
        if not self._path.exists():
            self._path.touch()
        return time.time() - self._path.stat().st_mtime > _TRUSTED_SECONDS

    def mark_expired(self) -> None:
        self._path.touch()
        os.utime(self._path, (0, 0))

    def clear(self) -> None:
        self._path.unlink(missing_ok=True)

    @property
    def _path(self) -> Path:
        return cache_folder("uploads") / cache_key(f"{self.hub.endpoint}/{self.repo}")


@dataclass(frozen=True)
class Uploader:
    hub: Hub
    repo: str
    branch: str
    as_pull_request: bool

    def send(self, path_of: Callable[[str], Path], hashes: Mapping[str, str]) -> dict[str, CommitOperationAdd]:
        """Uploads the files, and returns additions that can be committed after the files are deleted.

        A transfer keeps the token that it starts with, and one from trusted publishing lasts an hour. So each large
        file has a call of its own, and the commit another.
        """
        small = [name for name in hashes if path_of(name).stat().st_size < _SMALL_BYTES]
        additions = {name: CommitOperationAdd(name, path_of(name).read_bytes()) for name in small}
        if additions:
            self._transfer(list(additions.values()))
        for name in sorted(hashes.keys() - additions.keys()):
            additions[name] = CommitOperationAdd(name, path_of(name))
            self._transfer([additions[name]])
            if not client_internals.is_uploaded(additions[name]):
                additions[name] = CommitOperationAdd(name, path_of(name).read_bytes())
        for name, addition in additions.items():
            # The client hashed what it sent. It is never given our hash, which Xet would accept unchecked.
            if addition.upload_info.sha256.hex() != hashes[name]:
                raise CheckFailed(
                    f"{path_of(name)} changed after it was checked, so nothing was published. Build it again."
                )
        return additions

    def _transfer(self, additions: list[CommitOperationAdd]) -> None:
        def preupload() -> None:
            self.hub.api.preupload_lfs_files(self.repo, additions, revision=self.branch, create_pr=self.as_pull_request)

        def attempt() -> None:
            try:
                preupload()
            except Exception as error:
                if xet.was_rejected(error):
                    log.info("The Hub no longer has chunks that Xet's cache says it has, so they are sent again")
                    with xet.empty_cache():
                        preupload()
                elif retry.status_of(error) == 401:
                    log.info("The token expired during the upload. Continuing with a new one")
                    preupload()
                else:
                    raise

        with xet.empty_cache() if UploadRecord(self.hub, self.repo).begin() else nullcontext():
            self.hub.call(f"upload to {self.repo}", attempt, ATTEMPTS_OVER_CLIENT)
        for addition in additions:
            client_internals.always_commit(addition)
        if ignored := [addition.path_in_repo for addition in additions if client_internals.is_ignored(addition)]:
            raise InputError(f"The .gitignore of {self.repo} would drop {ignored[0]}. Remove that rule on the Hub.")
