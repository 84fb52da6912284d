"""Looking at the loopback Hub, writing to it as another person would, and reading public models from the real one."""

import os
from contextlib import contextmanager
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

_IMPATIENT_XET = {"HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms", "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1"}


def commits(hub, repo, revision="main"):
    """How many there are after the one that made the repo."""
    return len(hub.repos[repo].at(revision).ancestors) if repo in hub.repos else 0


def remote_hashes(hub, repo, revision="main"):
    files = hub.repos[repo].at(revision).files
    return {name: blob.sha256 for name, blob in files.items() if name != ".gitattributes"}


def pull_requests(hub, repo):
    return [ref for ref in hub.repos[repo].refs if ref.startswith("refs/pr/")]


def uploads(hub):
    """The requests that carried a file's content, through LFS or Xet."""
    return [entry for entry in hub.log if entry["method"] == "PUT" or "/v1/xorbs/" in entry["path"]]


@contextmanager
def through(transport, hub):
    """Makes the client, here and in new processes, move large files through "lfs" or "xet"."""
    hub.xet.forget_everything_sent()
    with pytest.MonkeyPatch.context() as patch:
        if transport == "xet":
            patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
            # Or a file that an earlier test's repo held would not be downloaded.
            patch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_SHARED_BLOBS", True)
            for name, value in (hub.xet.env | _IMPATIENT_XET).items():
                patch.setenv(name, value)
        yield transport


def put(repo, name, content):
    HfApi().create_repo(repo, exist_ok=True)
    HfApi().upload_file(repo_id=repo, path_in_repo=name, path_or_fileobj=content)


def upload_folder(repo, folder):
    HfApi().create_repo(repo, exist_ok=True)
    return HfApi().upload_folder(repo_id=repo, folder_path=folder).oid


def public_model(repo, revision=None, patterns=None):
    patterns = patterns or ["*.json", "*.txt", "model.safetensors", "spiece.model", "README.md"]
    where = {"endpoint": os.environ["TESTS_REAL_ENDPOINT"], "cache_dir": os.environ["TESTS_REAL_CACHE"], "token": False}
    try:
        return Path(
            snapshot_download(repo, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"], **where)
        )
    except (LocalEntryNotFoundError, httpx2.TransportError):
        pytest.skip(f"{repo} is not cached, and the Hub is out of reach")


def use_real_sources(monkeypatch):
    """Makes this process read sources from the real Hub, with no token. Give it the loopback Hub as --endpoint."""
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", os.environ["TESTS_REAL_ENDPOINT"])
    downloads = os.environ["TESTS_REAL_ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", downloads)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", os.environ["TESTS_REAL_CACHE"])
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
