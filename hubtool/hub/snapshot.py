"""One commit of a Hub repo, as a tree whose files are downloaded on demand and checked against the Hub's hashes."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import RepoFile, constants, snapshot_download, try_to_load_from_cache
from pydantic import BaseModel, TypeAdapter
from tqdm import tqdm  # type: ignore[import-untyped]

from hubtool.checkpoints.tree import LocalTree
from hubtool.common.cache import cache_folder, cache_key
from hubtool.common.errors import CheckFailed, HubError, InputError, did_you_mean
from hubtool.common.files import stays_inside, write_atomically
from hubtool.common.hashing import Hashing
from hubtool.common.progress import Advance, log, step
from hubtool.common.resources import require_disk
from hubtool.hub.client import ATTEMPTS_OVER_CLIENT, IS_GATED, Hub, Refused, RevisionNotFound

DOWNLOAD_ATTEMPTS = 3
_LARGE_BYTES = 5_000_000


class RemoteFile(BaseModel):
    size: int
    sha256: str | None = None
    """Set for files in LFS."""
    blob_id: str | None = None
    """Git's hash, which checks files that are not in LFS."""

    def matches(self, path: Path, sha256: str) -> bool:
        """Returns whether `path`, whose hash is `sha256`, is this file. It reads `path` only for a file in git."""
        if self.sha256:
            return self.sha256 == sha256
        if path.stat().st_size != self.size:
            return False
        if not self.blob_id:
            return True
        algorithm = "sha256" if len(self.blob_id) == 64 else "sha1"
        return hashlib.new(algorithm, b"blob %d\0" % self.size + path.read_bytes()).hexdigest() == self.blob_id


_LISTING = TypeAdapter(dict[str, RemoteFile])


class Snapshot:
    chosen = None

    def __init__(self, hub: Hub, repo: str, commit: str, files: dict[str, RemoteFile]) -> None:
        self.hub, self.repo, self.commit, self.files = hub, repo, commit, files
        self.label = repo
        self.names = sorted(files)
        self._checked: dict[str, tuple[Path, str]] = {}

    def fetch(self, names: Iterable[str]) -> dict[str, Path]:
        self._download_and_check(names := list(names))
        return {name: self._checked[name][0] for name in names}

    def sha256(self, name: str) -> str:
        if stated := self.files[name].sha256:
            return stated
        self._download_and_check([name])
        return self._checked[name][1]

    def uncached(self, names: Iterable[str]) -> dict[str, int]:
        """Returns the size of each named file that is not in the local cache."""
        return {name: self.files[name].size for name in names if self._in_cache(name) is None}

    def _in_cache(self, name: str) -> Path | None:
        cached = try_to_load_from_cache(self.repo, name, revision=self.commit)
        return Path(cached) if isinstance(cached, str) else None

    def _download_and_check(self, names: Sequence[str]) -> None:
        for attempt in range(DOWNLOAD_ATTEMPTS):
            paths = {name: self._download(name, again=attempt > 0) for name in names if name not in self._checked}
            if not paths:
                return
            for name, sha256 in Hashing(paths, self.repo, may_remember=True).result().items():
                if self.files[name].matches(paths[name], sha256):
                    self._checked[name] = paths[name], sha256
            for name in sorted(paths.keys() - self._checked.keys()):  # only now, as two names may share a blob
                log.warning(f"{name} of {self.repo} did not match the Hub's hash, and was dropped from the cache.")
                paths[name].resolve().unlink(missing_ok=True)
                paths[name].unlink(missing_ok=True)
        if corrupt := [name for name in names if name not in self._checked]:
            raise keeps_arriving_corrupt(f"{corrupt[0]} of {self.repo}")

    def _download(self, name: str, *, again: bool) -> Path:
        if cached := self._in_cache(name):
            return cached
        if self.hub.offline:
            raise HubError(f"{name} of {self.repo} is not in the cache. Run once with the network to fetch it.")
        size = self.files[name].size
        require_disk(Path(constants.HF_HUB_CACHE), size, f"Downloading {name}")

        def download(advance: Advance) -> Path:
            options: dict[str, Any] = {"force_download": again, "tqdm_class": _tqdm_class(advance)}
            return Path(self.hub.api.hf_hub_download(self.repo, name, revision=self.commit, **options))

        doing = f"download {name} of {self.repo}"
        if size < _LARGE_BYTES:
            return self.hub.call(doing, lambda: download(lambda count: None))
        with step(f"Downloading {self.repo}/{name}", size) as advance:
            return self.hub.call(doing, lambda: download(advance))


def keeps_arriving_corrupt(label: str) -> CheckFailed:
    return CheckFailed(f"{label} keeps arriving corrupt. Check the network or proxy, and retry.")


def _tqdm_class(advance: Advance) -> type:
    class Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(total=kwargs.get("total"), disable=True)

        def update(self, n: float | None = 1) -> None:
            advance(int(n or 0))

        def update_transfer(self, *args: Any, **kwargs: Any) -> None:
            """Does nothing. With this method and its alias, a Xet download draws no second bar."""

        set_transfer_postfix_str = update_transfer

    return Bar


def list_commit(hub: Hub, repo: str, commit: str) -> Snapshot:
    entries = hub.call(
        f"list the files of {repo}",
        lambda: list(hub.api.list_repo_tree(repo, recursive=True, revision=commit)),
        ATTEMPTS_OVER_CLIENT + 1,
    )
    files = {
        entry.path: RemoteFile(size=entry.size, sha256=entry.lfs.sha256 if entry.lfs else None, blob_id=entry.blob_id)
        for entry in entries
        if isinstance(entry, RepoFile) and stays_inside(entry.path)
    }
    if any("*" in (file.sha256 or "") for file in files.values()):  # the Hub masks them until access is granted
        raise HubError(f"Could not read the hashes of {repo}. {IS_GATED}")
    return Snapshot(hub, repo, commit, files)


def open_snapshot(hub: Hub, repo: str, revision: str | None) -> Snapshot:
    """Opens the commit that `revision` names. Answers are cached, so a pinned or offline run makes no request."""
    revision = revision or constants.DEFAULT_REVISION
    if re.fullmatch(r"[0-9a-f]{40}", revision):
        commit = revision
    elif hub.offline:
        known = _cache_file(hub, repo, revision, "commit")
        commit = known.read_text() if known.exists() else _cached_folder(hub, repo, revision).name
    else:
        commit = _resolve(hub, repo, revision)
        write_atomically(_cache_file(hub, repo, revision, "commit"), commit.encode())
    listing = _cache_file(hub, repo, commit, "files")
    if listing.exists():
        return Snapshot(hub, repo, commit, _LISTING.validate_json(listing.read_bytes()))
    if hub.offline:
        return _from_client_cache(hub, repo, commit)
    snapshot = list_commit(hub, repo, commit)
    write_atomically(listing, _LISTING.dump_json(snapshot.files))
    return snapshot


def _resolve(hub: Hub, repo: str, revision: str) -> str:
    try:
        wanted = repo if revision == constants.DEFAULT_REVISION else f"{repo}@{revision}"
        return str(hub.call(f"find {wanted}", lambda: hub.api.model_info(repo, revision=revision)).sha)
    except RevisionNotFound:
        raise
    except Refused:
        folder, slash, name = repo.partition("/")
        if slash and Path(folder).is_dir():  # more likely a mistyped path than a repo
            hint = did_you_mean(name, (path.name for path in Path(folder).iterdir()))
            raise InputError(f"The folder {folder} has no {name}, and the Hub shows no repo {repo}.{hint}") from None
        raise


def _cache_file(hub: Hub, repo: str, revision: str, kind: str) -> Path:
    return cache_folder("hub") / f"{cache_key(f'{hub.endpoint}/{repo}@{revision}')}.{kind}"


def _cached_folder(hub: Hub, repo: str, revision: str) -> Path:
    def look() -> str:  # asking for no file in particular accepts a folder that holds only some
        return snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[])

    return Path(hub.call(f"find {repo}", look))


def _from_client_cache(hub: Hub, repo: str, commit: str) -> Snapshot:
    """Returns a snapshot of the files that another program cached. Each links to a blob named by its hash."""
    log.warning(
        f"Offline: only the files of {repo} that are in the cache are used, so its card or tokenizer may be missing."
    )
    tree = LocalTree(_cached_folder(hub, repo, commit))
    files = {}
    for name, path in tree.fetch(tree.names).items():
        blob = path.readlink().name if path.is_symlink() else ""
        hashes = {"sha256": blob if len(blob) == 64 else None, "blob_id": blob if len(blob) == 40 else None}
        files[name] = RemoteFile(size=path.stat().st_size, **hashes)
    return Snapshot(hub, repo, commit, files)
