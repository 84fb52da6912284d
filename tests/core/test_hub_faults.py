"""Each fault at each Hub call. The calls are found by recording a clean run, so a new one is covered at once."""

import re
import shutil
import time
import uuid
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tests.support.hubs import commits, pull_requests, remote_hashes, uploads
from tests.support.plain import UNVERIFIED, hashes, write_adapter

pytestmark = pytest.mark.slow

TIMEOUT = 0.5
FAULTS = {
    "429": {"status": 429, "retry_after": 1},
    "500": {"status": 500},
    "503 after taking effect": {"status": 503, "when": "after"},
    "drop before taking effect": {"action": "drop"},
    "drop after taking effect": {"action": "drop", "when": "after"},
    "stall": {"action": "delay", "seconds": TIMEOUT * 1.4},
}


@pytest.fixture
def waits(monkeypatch):
    """Retries wait no real time, in hubtool or in the client. Returns what they asked for."""
    asked = []
    clock = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: asked.append(seconds) or time.sleep(0.02)})
    for module in ("hubtool.hub.retry", "huggingface_hub.utils._http", "huggingface_hub.file_download"):
        monkeypatch.setattr(f"{module}.time", clock)
    return asked


@pytest.fixture(params=FAULTS)
def fault(request, monkeypatch):
    if request.param == "stall":
        monkeypatch.setenv("HUBTOOL_TIMEOUT", str(TIMEOUT))
    return request.param


@pytest.fixture
def newer(release, cli, tmp_path):
    cli("convert", write_adapter(tmp_path / "other", seed="b"), "--out", "newer", *UNVERIFIED)
    return tmp_path / "newer"


def each_call(hub, transport, prepare, act):
    """Yields a fresh repo and the matcher of one call, for each call that `act` makes.

    Under Xet, only for the calls that LFS does not make too.
    """

    def fresh():
        hub.faults.clear()
        prepare(repo := f"tester/f{uuid.uuid4().hex[:8]}")
        hub.xet.forget_everything_sent()
        hub.log.clear()
        return repo

    act(repo := fresh())
    paths = [(entry["method"], re.escape(urlsplit(entry["path"]).path.replace(repo, "REPO"))) for entry in hub.log]
    seen = Counter()
    for method, path in paths:
        if transport == "xet" and not re.search("xet|xorb|_cas", path):
            continue
        call = method, re.sub(r"[0-9a-f]{32,}", r"\\w+", path)
        repo = fresh()
        yield repo, {"method": method, "path": call[1].replace("REPO", repo) + "$", "skip": seen[call]}
        assert hub.faults[0].count == 0, f"{call} was never made"
        seen[call] += 1
    assert len(seen) > (5 if transport == "lfs" else 2)


def settle(hub):
    """Waits for a stalled request, which may yet take effect."""
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline and any(e["fault"] == "delay" and e["status"] is None for e in hub.log):
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("transport", "scenario"),
    [("lfs", "first release"), ("lfs", "update"), ("lfs", "pull request"), ("xet", "first release")],
    indirect=["transport"],
)
def test_publish_makes_exactly_one_commit(scenario, fault, transport, release, newer, hub, cli, waits):
    as_pr = scenario == "pull request"

    def prepare(repo):
        if scenario != "first release":
            cli("publish", release, "--to", repo)

    def act(repo, code=0):
        flags = {"first release": ("--tag", "v1"), "update": (), "pull request": ("--create-pr",)}[scenario]
        return cli("publish", newer, "--to", repo, *flags, code=code)

    for repo, call in each_call(hub, transport, prepare, act):
        hub.add_fault(**call, **FAULTS[fault])
        result = act(repo, code=None)
        settle(hub)
        if result.code:  # only a pull request whose fate is unknown is left for the next run
            assert (result.code, as_pr, fault) == (3, True, "stall"), (call, result.err)
            act(repo)
        assert remote_hashes(hub, repo, "refs/pr/1" if as_pr else "main") == hashes(newer), call
        assert (commits(hub, repo), len(pull_requests(hub, repo))) == (1 + (scenario == "update"), as_pr), call
        assert len([upload for upload in uploads(hub) if not upload["fault"]]) <= 1, call
        assert scenario != "first release" or hub.repos[repo].at("v1") is hub.repos[repo].at("main")


def test_pull_arrives_whole(fault, transport, release, hub, cli, waits):
    def act(repo):
        cli("pull", repo, "--out", "out")
        assert hashes("out") == hashes(release)
        shutil.rmtree("out")

    for repo, call in each_call(hub, transport, lambda repo: cli("publish", release, "--to", repo), act):
        hub.add_fault(**call, **FAULTS[fault])
        act(repo)


@pytest.mark.parametrize(
    ("transport", "method", "path"),
    [
        *(("lfs", "POST", path) for path in ("/preupload/", "/commit/", "/tag/")),
        ("lfs", "PUT", "/_lfs/"),
        *(("xet", "POST", path) for path in ("/v1/xorbs/", "/commit/")),
    ],
    indirect=["transport"],
)
def test_lasting_fault_gives_up_and_the_next_run_finishes(
    transport, method, path, adapter, release, repo, hub, cli, waits
):
    cli("publish", release, "--to", repo)
    write_adapter(adapter.parent, seed="b")
    arguments = ("publish", adapter, "--to", repo, "--tag", "v2", *UNVERIFIED, "--json")
    hub.log.clear()
    hub.add_fault(method, path, status=503, count=1000)
    assert "same command again" in cli(*arguments, code=3).json["error"]
    assert hub.faults.pop().count > 980
    assert (remote_hashes(hub, repo) == hashes(release)) == (path != "/tag/")
    assert not cli(*arguments).json["built"]
    assert commits(hub, repo, "v2") == commits(hub, repo) == 2
    assert len([upload for upload in uploads(hub) if not upload["fault"]]) == 1


def test_retry_after_is_honoured_within_a_bound(release, repo, hub, cli, waits):
    hub.add_fault("POST", "/commit/", status=429, retry_after=7)
    cli("publish", release, "--to", repo)
    assert waits == [7]
    hub.add_fault("GET", "/api/models/", status=429, retry_after=86_400)
    assert "429" in cli("pull", repo, code=3).err
    assert waits == [7]


def test_commit_waits_for_another_that_is_in_progress(release, repo, hub, cli, waits):
    hub.add_fault("POST", "/commit/", status=409, count=2)
    cli("publish", release, "--to", repo)
    assert commits(hub, repo) == 1 and hub.faults[0].count == 0


def test_failed_pull_leaves_the_last_one(transport, release, newer, repo, hub, cli, waits):
    cli("pull", release, "--out", "out")
    cli("publish", newer, "--to", repo)
    hub.add_fault("GET", "/resolve/.*safetensors|/_xorbs/", status=503, count=1000)
    cli("pull", repo, "--out", "out", code=3)
    assert hashes("out") == hashes(release) and not list(Path().glob(".*"))
