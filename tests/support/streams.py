"""Watching a streamed build: the disk that it fills, and what it downloads."""

import os
import threading
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from types import SimpleNamespace


def bytes_under(folder):
    """Xet's log is left out: it does not grow with the model, but it is larger than a test's."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += 0 if name.endswith(".log") else os.lstat(f"{parent}/{name}").st_size
    return total


@contextmanager
def watching_disk(folder, seconds_between_looks=0.05):
    """Yields an object whose `peak` is the most that `folder` was seen to hold."""
    seen, done = SimpleNamespace(peak=0), threading.Event()

    def watch():
        while not done.wait(seconds_between_looks):
            seen.peak = max(seen.peak, bytes_under(folder))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()


def new_machine(monkeypatch, folder):
    """Empty caches, here and in new processes. Returns the folder that holds them."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder / "hub"))
    for variable, name in (("HF_HUB_CACHE", "hub"), ("HUBTOOL_CACHE", "hubtool"), ("HF_XET_CACHE", "xet")):
        monkeypatch.setenv(variable, str(folder / name))
    return folder


def downloaded(hub, repo):
    """Of a repo's weights, through LFS: how often the most downloaded byte came, and how often the average one."""
    files = hub.repos[repo].at("main").files
    sizes = {blob.sha256: blob.size for name, blob in files.items() if name.endswith(".safetensors")}
    steps, total = defaultdict(Counter), 0
    for entry in hub.log:
        if "sent" in entry and entry["sent"][0] in sizes and f"/{repo}/" in entry["path"]:
            blob, start, stop = entry["sent"]
            steps[blob].update({start: 1, stop: -1})
            total += stop - start
    most = 0
    for changes in steps.values():
        depth = 0
        for offset in sorted(changes):
            depth += changes[offset]
            most = max(most, depth)
    return most, total / sum(sizes.values())
