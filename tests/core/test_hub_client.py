"""Settings and habits of huggingface_hub that a release must live with."""

import hashlib
import subprocess
import sys
from pathlib import Path

from huggingface_hub import HfApi

from hubtool.common.files import write_file
from hubtool.hub.client import connect
from hubtool.hub.upload import Uploader
from tests.support.hubs import commits, put, remote_hashes
from tests.support.plain import UNVERIFIED

_WITH_OWN_CLIENT = """
import httpx2, huggingface_hub
from hubtool.hub.client import connect
huggingface_hub.set_client_factory(lambda: httpx2.Client(headers={"X-Proxy": "mine"}))
connect()
assert huggingface_hub.get_session().headers["X-Proxy"] == "mine"
"""


def test_programs_own_http_client_is_kept():
    subprocess.run([sys.executable, "-c", _WITH_OWN_CLIENT], check=True)


def test_token_that_is_withheld_from_reads_still_publishes(release, repo, hub, cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    cli("publish", release, "--to", repo)
    assert commits(hub, repo) == 1


def test_file_is_committed_though_the_branch_had_it_for_a_while(repo, hub):
    ours = {"model.safetensors": hashlib.sha256(b"ours").hexdigest()}
    Path("model.safetensors").write_bytes(b"ours")
    put(repo, "model.safetensors", b"ours")
    sent = Uploader(connect(), repo, "main", as_pull_request=False).send(Path, ours)
    put(repo, "model.safetensors", b"theirs")
    HfApi().create_commit(repo, sent.values(), commit_message="Ours")
    assert remote_hashes(hub, repo) == ours


def test_folder_that_the_hub_forbids_is_refused_before_the_build(adapter, repo, hub, cli):
    write_file(Path(".cache"), "notes.txt", b"mine")
    error = cli("publish", adapter, "--to", repo, "--set", "include=.cache/notes.txt", *UNVERIFIED, code=2).err
    assert "Rename the file" in error and repo not in hub.repos
