"""Kills, Ctrl-C, a full disk and two builds at once leave the previous release whole, and no litter."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from hubtool.common import staging
from hubtool.common.staging import staged
from tests.support.plain import UNVERIFIED, command, hashes, write_adapter

pytestmark = pytest.mark.slow

# Runs hubtool, and signals it at the nth event of a kind that Python's audit hook reports.
_SIGNALLING = """
import os, signal, sys
from hubtool.cli.main import main
from hubtool.common import staging
event, text, count, name, exchange = (sys.argv.pop(1) for _ in range(5))
if exchange == "no":
    staging._exchange = lambda first, second: False
seen = []
def hook(kind, args):
    if kind == event and text in str(args[0]).replace(os.sep, "/"):
        seen.append(kind)
        if len(seen) == int(count):
            os._exit(9) if name == "kill" else signal.raise_signal(getattr(signal, name))
sys.addaudithook(hook)
signal.signal(signal.SIGINT, signal.default_int_handler)  # as on a terminal; a background job inherits it ignored
main()
"""
_COUNTING = """
from pathlib import Path
from hubtool.common.cache import exclusive_beside
count = Path("count").absolute()
for _ in range(300):
    with exclusive_beside(count):
        count.write_text(str(int(count.read_text()) + 1))
"""
POINTS = {
    "reading the sources": ("open", "adapter_model", 1, "yes"),
    "before the weights": ("open", "hubtool-new/model-00001", 1, "yes"),
    "between shards": ("open", "hubtool-new/model-00003", 1, "yes"),
    "before the card": ("open", "hubtool-new/README", 1, "yes"),
    "before the manifest": ("open", "hubtool-new/hubtool.json", 1, "yes"),
    "before the swap": ("os.link", "notes", 1, "yes"),
    "between two renames": ("os.rename", "hubtool-new", 1, "no"),
    "removing the old one": ("shutil.rmtree", "hubtool-new", 2, "yes"),
}


@pytest.fixture
def rebuild(release, cli, tmp_path, monkeypatch):
    """The arguments of a build that replaces `release`, with what the folder holds before and after."""
    monkeypatch.setenv("HUBTOOL_CACHE", str(tmp_path / "cache"))
    arguments = (
        "convert",
        write_adapter(tmp_path / "other", seed="b"),
        "--max-shard-size",
        "10KB",
        *UNVERIFIED,
        "--out",
    )
    cli(*arguments, "expected")
    for folder in (release, Path("expected")):
        (folder / "notes").write_text("mine")
    return (*map(str, arguments), "release"), hashes(release), hashes("expected")


def assert_no_litter():
    assert not list(Path().glob(".*")) and not list(Path("cache/scratch").iterdir())


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("signal", ["kill", "SIGINT", "SIGTERM"])
def test_stopped_build(signal, point, rebuild, cli):
    (arguments, old, new), (event, text, count, exchange) = rebuild, POINTS[point]
    how = [event, text, str(count), signal, exchange]
    done = subprocess.run([sys.executable, "-c", _SIGNALLING, *how, *arguments], capture_output=True, text=True)
    assert done.returncode == (9 if signal == "kill" else 130) and "Traceback" not in done.stderr
    if (signal, point) == ("kill", "between two renames"):  # only where the system cannot swap; the next run mends it
        assert hashes(".release.hubtool-old") == old
        with staged(Path("release")):  # as any build opens it, even one that then fails
            pass
    assert hashes("release") == (new if point == "removing the old one" else old)
    cli(*arguments)
    assert hashes("release") == new
    assert_no_litter()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on a file's size")
def test_write_that_fails_midway(rebuild):
    import resource

    arguments, old, _ = rebuild
    done = subprocess.run(
        command(*arguments),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "File too large" in done.stderr and "Traceback" not in done.stderr
    assert hashes("release") == old
    assert_no_litter()


def test_full_disk_is_refused_before_writing(rebuild, cli, monkeypatch):
    arguments, old, _ = rebuild
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    result = cli(*arguments, code=2)
    assert "1.0 kB free" in result.err and "Writing" not in result.err and hashes("release") == old


def started_with_cache(cache, *arguments):
    environment = os.environ | {"HUBTOOL_CACHE": cache}
    return subprocess.Popen(command(*arguments), env=environment, stderr=subprocess.PIPE, text=True)


def test_builds_at_once_take_turns_whatever_their_caches(rebuild, adapter):
    arguments, old, new = rebuild
    both = [arguments, ("convert", adapter, *UNVERIFIED, "--out", "release")] * 2
    with staging.staged(Path("release")):  # so that all four set off together
        processes = [started_with_cache(f"cache{index}", *each) for index, each in enumerate(both)]
        assert all("Waiting for another hubtool" in process.stderr.readline() for process in processes)
        assert hashes("release") == old
    assert [process.communicate() and process.returncode for process in processes] == [0] * 4
    assert hashes("release") in (old, new)
    assert_no_litter()


def test_waiting_build_outlives_the_folders_of_a_failed_one(adapter):
    with staging.staged(Path("new/folders/release")):
        process = started_with_cache("cache", "convert", adapter, *UNVERIFIED, "--out", "new/folders/release")
        assert "Waiting for another hubtool" in process.stderr.readline()
    assert process.communicate() and process.returncode == 0 and not list(Path("new").rglob(".*hubtool*"))


def test_lock_admits_one_holder_though_each_removes_its_file():
    Path("count").write_text("0")
    processes = [subprocess.Popen([sys.executable, "-c", _COUNTING]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0] * 3
    assert Path("count").read_text() == "900" and list(Path().iterdir()) == [Path("count")]


def test_swap_without_an_atomic_exchange(rebuild, cli, monkeypatch):
    monkeypatch.setattr(staging, "_exchange", lambda first, second: False)
    cli(*rebuild[0])
    assert hashes("release") == rebuild[2]
    assert_no_litter()


def test_an_interrupt_inside_a_finalizer_is_not_lost():
    script = """
import time, hubtool
from hubtool.cli.main import main
class Interrupted:
    def __del__(self):
        raise KeyboardInterrupt
def pull(*arguments, **options):
    Interrupted()
    for _ in range(1000):
        time.sleep(0.01)
hubtool.pull = pull
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "pull", "me/model"], capture_output=True, text=True)
    assert done.returncode == 130 and "Traceback" not in done.stderr, done.stderr
