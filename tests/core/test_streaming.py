"""Streaming through faults, kills and budgets that are too small. It needs no framework, so nothing is verified."""

import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from tests.support.hubs import commits, pull_requests, remote_hashes, upload_folder, uploads
from tests.support.plain import (
    UNVERIFIED,
    command,
    edit_json,
    fixed_values,
    hashes,
    write_adapter,
    write_json,
)
from tests.support.streams import bytes_under, downloaded, new_machine, watching_disk

pytestmark = pytest.mark.slow

WIDTH, LAYERS, MAX_DISK = 64, 4, 400_000
LITTER = 30_000  # more than listings, configs and locks take, and less than any shard


@pytest.fixture
def stream(transport, tmp_path, repo, hub, cli, monkeypatch):
    """An adapter whose base is on the Hub, in one shard for each layer, and in the order in which it runs."""
    adapter, folder = write_adapter(tmp_path / "sources", width=WIDTH), tmp_path / "sources" / "base"
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", num_hidden_layers=LAYERS)
    weight_map = {}
    for layer in range(LAYERS):
        names = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
        shapes = dict.fromkeys(names, (WIDTH, WIDTH))
        shapes |= {f"{name}_layernorm": (WIDTH,) for name in ("input", "post_attention")}
        shapes = {f"model.layers.{layer}.{name}.weight": shape for name, shape in shapes.items()}
        if layer == 0:
            shapes["model.embed_tokens.weight"] = (50, WIDTH)
        if layer == LAYERS - 1:
            shapes |= {"lm_head.weight": (50, WIDTH), "model.norm.weight": (WIDTH,)}
        file = f"model-{layer + 1:05}-of-{LAYERS:05}.safetensors"
        save_file({name: fixed_values(repo + name, *shape) for name, shape in shapes.items()}, folder / file)
        weight_map |= dict.fromkeys(shapes, file)
    write_json(folder / "model.safetensors.index.json", weight_map=weight_map)
    upload_folder(base := f"{repo}-base", folder)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=base, layers_to_transform=[0])
    source = (adapter, "--max-shard-size", "90KB", *UNVERIFIED)
    new_machine(monkeypatch, tmp_path / "elsewhere")
    cli("convert", *source, "--set", f"repo={repo}", "--out", "ordinary")
    hub.log.clear()
    arguments = ("publish", *source, "--to", repo, "--max-disk", MAX_DISK)
    return SimpleNamespace(
        base=base,
        arguments=arguments,
        run=lambda *flags, code=0: cli(*arguments, *flags, code=code),
        disk=new_machine(monkeypatch, tmp_path / "caches"),
        expected=hashes("ordinary"),
    )


only_lfs = pytest.mark.parametrize("transport", ["lfs"], indirect=True)


def sent_twice(hub):
    """Xet names what it sends by its hash. LFS checks for itself, so there the sizes tell."""
    arrived = [entry for entry in uploads(hub) if entry["status"] == 200]
    if any(entry["method"] == "PUT" for entry in arrived):
        counts = Counter(hub.tickets[entry["path"].rpartition("/")[2]][1] for entry in arrived)
    else:
        counts = Counter(entry["path"] for entry in arrived)
    return [name for name, count in counts.items() if count > 1]


def test_one_commit_within_the_budget(transport, stream, repo, hub):
    with watching_disk(stream.disk, 0.005) as seen:
        needs = stream.run("--json").json["needs"]
    assert remote_hashes(hub, repo) == stream.expected and commits(hub, repo) == 1
    assert MAX_DISK / 2 < seen.peak <= needs["disk"] <= MAX_DISK < needs["download_at_least"]
    assert bytes_under(stream.disk) < LITTER
    if transport == "lfs":
        most, mean = downloaded(hub, stream.base)
        assert most <= 2 and 1 <= mean < 1.3  # the head comes first by its name, and lies in the last shard
    hub.log.clear()
    assert not stream.run("--json").json["built"]
    stream.run("--set", "license=apache-2.0")
    assert commits(hub, repo) == 2 and not uploads(hub)


DOWNLOAD = ("GET", "/resolve/.*safetensors|/_xorbs/")
FAULTS = {
    "corrupt": {"action": "corrupt"},
    "truncated": {"action": "truncate"},
    "dropped": {"action": "drop", "when": "after"},
    "503": {"status": 503},
    "429": {"status": 429},
    "stalled": {"action": "delay", "seconds": 0.7},
}


@pytest.mark.parametrize(
    ("transport", "fault"),
    [*(("lfs", fault) for fault in FAULTS), *(("xet", fault) for fault in ("corrupt", "truncated", "dropped"))],
    indirect=["transport"],
)
def test_passing_faults_all_along_the_stream(fault, transport, stream, repo, hub, monkeypatch):
    if fault == "stalled":
        monkeypatch.setenv("HUBTOOL_TIMEOUT", "0.5")
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    # Each fault lets so many requests by, once the one before it has struck.
    for skip in (12, 20, 20):
        hub.add_fault(*DOWNLOAD, skip=skip, **FAULTS[fault])
    if fault not in ("corrupt", "truncated"):
        hub.add_fault(*(("PUT", "/_lfs/") if transport == "lfs" else ("POST", "/v1/xorbs/")), skip=3, **FAULTS[fault])
        hub.add_fault("POST", "/commit/", **FAULTS[fault])
    with watching_disk(stream.disk) as seen:
        stream.run()
    assert not any(fault.count for fault in hub.faults)
    assert remote_hashes(hub, repo) == stream.expected and commits(hub, repo) == 1
    assert seen.peak <= MAX_DISK and bytes_under(stream.disk) < LITTER


@pytest.mark.parametrize(
    ("transport", "call", "options", "code"),
    [
        ("lfs", DOWNLOAD, {"action": "corrupt", "skip": 45}, 1),
        ("xet", DOWNLOAD, {"action": "drop", "skip": 45}, 3),
        ("lfs", ("POST", "/objects/batch"), {"status": 403, "skip": 3}, 3),
        ("xet", ("POST", "/v1/xorbs/"), {"status": 503, "skip": 3}, 3),
        ("xet", ("POST", "/commit/"), {"status": 503}, 3),
    ],
    indirect=["transport"],
)
def test_lasting_fault_commits_nothing_and_the_next_run_finishes(call, options, code, stream, repo, hub):
    hub.add_fault(*call, count=10_000, **options)
    assert "has stopped" not in stream.run(code=code).err
    assert commits(hub, repo) == 0 and bytes_under(stream.disk) < LITTER and uploads(hub)
    hub.faults.clear()
    stream.run()
    assert remote_hashes(hub, repo) == stream.expected and commits(hub, repo) == 1 and not sent_twice(hub)


@contextmanager
def stuck_at(point, stream, hub):
    """A run in a new process, once it has come to this request, which is never answered."""
    method, path, skip = point
    hub.add_fault(method, path, action="drop", seconds=60, skip=skip, count=1000)
    with subprocess.Popen(command(*stream.arguments), stderr=subprocess.DEVNULL) as process:
        try:
            while hub.faults[0].count == 1000:
                assert process.poll() is None
                time.sleep(0.01)
            yield process
        finally:
            process.kill()
    hub.faults.clear()


@only_lfs
@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal")
def test_cancelled_run_ends_without_waiting_for_the_network(stream, repo, hub):
    with stuck_at((*DOWNLOAD, 40), stream, hub) as process:
        time.sleep(0.5)  # for the writer to run out of pieces
        process.terminate()
        assert process.wait(timeout=30) == 130
    assert commits(hub, repo) == 0 and bytes_under(stream.disk) < LITTER


def test_kills_along_the_stream(transport, stream, repo, hub):
    points = [(*DOWNLOAD, 40), ("POST", "/preupload/", 2), ("POST", "/commit/", 0)]
    for point in points if transport == "lfs" else points[1:2]:
        with stuck_at(point, stream, hub):
            pass
        assert commits(hub, repo) == 0 and LITTER < bytes_under(stream.disk) <= MAX_DISK
    stream.run()
    assert remote_hashes(hub, repo) == stream.expected and commits(hub, repo) == 1
    assert not sent_twice(hub) and bytes_under(stream.disk) < LITTER


@only_lfs
def test_files_in_the_cache_are_used_and_stay(stream, repo, hub):
    cached = hf_hub_download(stream.base, name := "model-00002-of-00004.safetensors")
    before = hashes(stream.disk / "hub")
    hub.log.clear()
    stream.run()
    assert remote_hashes(hub, repo) == stream.expected and not any(name in entry["path"] for entry in hub.log)
    assert before.items() <= hashes(stream.disk / "hub").items() and cached.startswith(str(stream.disk))


@only_lfs
def test_budget_too_small_is_refused_at_once_with_advice_that_works(stream, repo, hub):
    def advice(flag, *flags):
        hub.log.clear()
        error = stream.run(*flags, code=2).err
        assert repo not in hub.repos and downloaded(hub, stream.base)[1] < 0.01
        return re.findall(rf"({flag}) (\d[\d.]*\w+)", error)

    large_shards = ("--max-shard-size", "4GB")
    (smaller,), (more,) = advice("--max-shard-size", *large_shards), advice("--max-disk", *large_shards)
    assert not advice("--max-shard-size", "--max-disk", "130KB")
    assert "no-such" in stream.run("--set", "license=no-such-licence", code=2).err and repo not in hub.repos
    assert "not a size" in stream.run("--max-disk", "lots", code=2).err
    stream.run(*smaller)
    stream.run(*large_shards, *more)
    assert commits(hub, repo) == 2
    assert re.search(r"delete +model.safetensors", stream.run("--dry-run").out)


@only_lfs
def test_default_budget_is_what_is_free(stream, repo, hub, cli, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=MAX_DISK))
    assert cli(*stream.arguments[:-2], "--json").json["needs"]["streams"]
    assert remote_hashes(hub, repo) == stream.expected


@only_lfs
def test_dry_run_tells_what_is_needed(stream, repo, hub):
    result = stream.run("--dry-run", "--json").json
    assert repo not in hub.repos and downloaded(hub, stream.base)[1] < 0.01
    assert {change["path"] for change in result["changes"] if "-of-" in change["path"]} < stream.expected.keys()
    assert re.search(r"(?s)streams.*disk.*memory.*download.* to .*upload", stream.run("--dry-run").out)
    roomy = stream.run("--dry-run", "--max-disk", "1GB", "--json").json["needs"]
    assert not roomy["streams"] and 0.9 < bytes_under(stream.disk) / roomy["disk"] <= 1
    assert 0.99 < roomy["download_at_most"] / result["needs"]["download_at_least"] <= 1


@only_lfs
@pytest.mark.parametrize("flags", [("--revision", "next", "--tag", "v1", "--private"), ("--create-pr",)])
def test_branches_and_pull_requests(flags, stream, repo, hub):
    stream.run(*flags)
    assert remote_hashes(hub, repo, next(iter(pull_requests(hub, repo)), "v1")) == stream.expected
    assert commits(hub, repo) == 0


@only_lfs
def test_folder_takes_a_whole_release_from_streamed_sources(stream, repo, hub, cli):
    to_folder = (*stream.arguments, "--set", f"repo={repo}", "--to", "./out")
    assert "--max-disk" in cli(*to_folder, code=2).err
    cli(*to_folder, "--max-disk", "800KB")
    assert hashes("out") == stream.expected and bytes_under(stream.disk) < LITTER
