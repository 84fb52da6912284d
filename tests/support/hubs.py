"""Looking at the loopback Hub, writing to it as another person would, and reading public models from the real one."""

import os
from pathlib import Path

import httpx2
import pytest
from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError


def commits(hub, repo, revision="main"):
    """How many there are after the one that made the repo."""
    return len(hub.repos[repo].at(revision).ancestors) if repo in hub.repos else 0


def remote_hashes(hub, repo, revision="main"):
    files = hub.repos[repo].at(revision).files
    return {name: blob.sha256 for name, blob in files.items() if name != ".gitattributes"}


def pull_requests(hub, repo):
    return [ref for ref in hub.repos[repo].refs if ref.startswith("refs/pr/")]


def uploads(hub):
    return [entry for entry in hub.log if entry["method"] == "PUT"]


def put(repo, name, content):
    HfApi().create_repo(repo, exist_ok=True)
    HfApi().upload_file(repo_id=repo, path_in_repo=name, path_or_fileobj=content)


def upload_folder(repo, folder):
    HfApi().create_repo(repo, exist_ok=True)
    return HfApi().upload_folder(repo_id=repo, folder_path=folder).oid


def public_model(repo, revision=None):
    patterns = ["*.json", "*.txt", "model.safetensors", "spiece.model", "README.md"]
    where = {"endpoint": os.environ["TESTS_REAL_ENDPOINT"], "cache_dir": os.environ["TESTS_REAL_CACHE"], "token": False}
    try:
        return Path(
            snapshot_download(repo, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"], **where)
        )
    except (LocalEntryNotFoundError, httpx2.TransportError):
        pytest.skip(f"{repo} is not cached, and the Hub is out of reach")


def with_real_sources():
    """For a process that reads sources from the real Hub. It must be given the loopback Hub as --endpoint."""
    return {"HF_ENDPOINT": os.environ["TESTS_REAL_ENDPOINT"], "HF_HUB_CACHE": os.environ["TESTS_REAL_CACHE"]}
