"""What only shows when large files go through Xet, or up in parts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub.errors import OfflineModeIsEnabled

from hubtool.hub import upload, xet
from hubtool.hub.retry import is_transient
from tests.support.hubs import commits, remote_hashes, through, uploads
from tests.support.plain import flip_last_byte, hashes, in_new_process, write_adapter

pytestmark = pytest.mark.slow


@pytest.fixture
def over_xet(hub, monkeypatch):
    monkeypatch.setattr(upload, "_SMALL_BYTES", 10_000)  # the weights go up from their file, as large ones do
    with through("xet", hub):
        yield


@pytest.mark.parametrize("small_bytes", [0, 10**6])
@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_file_that_changes_before_it_is_sent(name, small_bytes, transport, release, repo, hub, cli, monkeypatch):
    send = upload.Uploader.send

    def send_after_a_change(*args):
        flip_last_byte(release / name)
        return send(*args)

    monkeypatch.setattr(upload, "_SMALL_BYTES", small_bytes)
    with monkeypatch.context() as patch:
        patch.setattr(upload.Uploader, "send", send_after_a_change)
        assert f"{name} changed" in cli("publish", release, "--to", repo, code=1).err
    assert commits(hub, repo) == 0
    flip_last_byte(release / name)
    cli("publish", release, "--to", repo)
    cli("pull", repo, "--out", "out")
    assert hashes("out") == hashes(release)


def test_cache_that_remembers_what_the_hub_has_dropped(over_xet, adapter, repo, hub, cli):
    write_adapter(adapter.parent, seed=repo)  # which no other repo holds
    arguments = ("publish", adapter, "--to", repo, "--verify", "none")
    hub.add_fault("POST", "/commit/", status=400)
    cli(*arguments, code=3)
    hub.xet.forget_uncommitted()
    assert "sent again" in cli(*arguments).err
    cli("pull", repo, "--out", "out")
    assert hashes("out") == remote_hashes(hub, repo) and os.environ["HF_XET_CACHE"] == hub.xet.env["HF_XET_CACHE"]


@pytest.mark.parametrize("path", ["/v1/xorbs/", "/shards"])
def test_token_that_runs_out_during_an_upload(path, over_xet, release, repo, hub, cli):
    hub.add_fault("POST", path, status=401, count=1000)
    error = cli("publish", release, "--to", repo, code=3).err
    assert "token expired" in error and "same command again" in error and "login" not in error
    hub.faults[0].count = 1
    cli("publish", release, "--to", repo)
    assert remote_hashes(hub, repo) == hashes(release)


def test_token_that_runs_out_between_downloads(over_xet, adapter, repo, hub, cli, monkeypatch):
    cli("publish", adapter, "--to", repo, "--verify", "none", "--max-shard-size", "20KB")
    reconstruction = hub.xet.reconstruction

    def reconstruct_once(request, name):
        reply = reconstruction(request, name)
        hub.xet.tokens.clear()
        return reply

    routes = [(*route[:2], reconstruct_once) if route[2] == reconstruction else route for route in hub.routes]
    monkeypatch.setattr(hub, "routes", routes)
    cli("pull", repo, "--out", "out")
    assert hashes("out") == remote_hashes(hub, repo) and any(entry["status"] == 401 for entry in hub.log)


@pytest.mark.parametrize("action", ["drop", "truncate"])
def test_download_that_keeps_breaking_off_is_told_in_plain_words(action, over_xet, release, repo, hub, cli):
    cli("publish", release, "--to", repo)
    hub.add_fault("GET", "/_xorbs/", action=action, count=1000)
    error = cli("pull", repo, "--out", "out", code=3).err
    assert "broke off or stalled" in error and "Task error" not in error and "_xorbs" not in error
    assert not Path("out").exists()
    hub.faults[0].count = 3  # more than Xet itself tries
    cli("pull", repo, "--out", "out")
    assert hashes("out") == hashes(release)


def test_stalled_download_is_tried_again(over_xet, release, repo, hub, cli):
    cli("publish", release, "--to", repo)
    hub.add_fault("GET", "/_xorbs/", action="delay", seconds=30, count=2)
    done = in_new_process("pull", repo, "--out", "out", HUBTOOL_TIMEOUT="0.5", HF_HUB_DISABLE_SHARED_BLOBS="1")
    assert "stalled); trying again" in done.stderr and hashes("out") == hashes(release)


def test_corrupt_download_leaves_the_cache_that_repos_share(over_xet, adapter, repo, hub, cli, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_SHARED_BLOBS", False)
    write_adapter(adapter.parent, seed=repo)
    cli("publish", adapter, "--to", repo, "--verify", "none")
    hub.add_fault("GET", "/_xorbs/", action="corrupt", count=3)
    assert "corrupt" in cli("pull", repo, "--out", "out", code=1).err
    assert "dropped" not in cli("pull", repo, "--out", "out").err and hashes("out") == remote_hashes(hub, repo)


def test_upload_in_parts(release, repo, hub, cli, monkeypatch):
    monkeypatch.setattr(hub, "part_size", 10_000)
    cli("publish", release, "--to", repo)
    assert remote_hashes(hub, repo) == hashes(release) and len(uploads(hub)) > 3


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, "128000000 3 0:05:00"),
        ({"HF_XET_RECONSTRUCTION_DOWNLOAD_BUFFER_LIMIT": "9gb", "HUBTOOL_TIMEOUT": "7"}, "9000000000 3 0:00:07"),
        ({"HF_XET_FIXED_UPLOAD_CONCURRENCY": "9"}, "128000000 9 0:05:00"),
    ],
)
def test_buffers_are_bounded_unless_the_user_has_set_them(stated, expected):
    keys = "reconstruction.download_buffer_limit", "client.ac_max_upload_concurrency", "client.read_timeout"
    code = f"import hf_xet, hubtool.hub.client as c; c.connect(); print(*map(hf_xet.XetConfig().get, {keys}))"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_XET_")} | stated
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == expected


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("Task error: Request error: HTTP status server error (503 Service Unavailable)"), True),
        (ConnectionError("Network error: HTTP status client error (429 Too Many Requests)"), True),
        (ConnectionError("Network error: HTTP status client error (403 Forbidden)"), False),
        (RuntimeError("Task error: I/O error: No space left on device (os error 28)"), False),
        (RuntimeError("Task error: I/O error: Connection reset by peer (os error 104)"), True),
        (OSError("I/O error: I/O error: error decoding response body"), True),
        (OfflineModeIsEnabled("HF_HUB_OFFLINE is set"), False),
    ],
)
def test_failures_are_told_apart_by_their_text(error, expected):
    assert is_transient(error) == expected
    assert bool(xet.system_error(error)) == ("No space" in str(error))
