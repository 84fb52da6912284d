"""A verified merge from one repo of a loopback Hub to another, over Xet, on a disk that holds neither.

`python -m benchmarks.streaming "0.5 GB"` runs a small one, with the shards and the budget scaled down alike.
"""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import inputs
from benchmarks.jobs import HUBTOOL
from benchmarks.limits import Limit
from benchmarks.measure import Cost, run_once
from hubtool.checkpoints.weights import read_folder
from hubtool.destinations.listing import list_folder
from tests.support.hubs import remote_hashes
from tests.support.loopback_hub import LoopbackHub
from tests.support.plain import write_weights
from tests.support.streams import bytes_under

_WORK = inputs.FOLDER / "streaming"
_BASE, _RELEASE = "tester/base", "tester/merged"
_SHARD_BYTES, _DISK_BYTES, _BYTES_OF_7B = 4 * 10**9, 10 * 10**9, 13.5e9
_UPLOAD = """
import sys, huggingface_hub
huggingface_hub.create_repo(sys.argv[1])
huggingface_hub.upload_folder(repo_id=sys.argv[1], folder_path=sys.argv[2])
"""


@dataclass(frozen=True)
class Streamed:
    model_bytes: int
    cost: Cost
    disk_bytes: int
    downloads: float
    """How many times the average byte of the base came."""
    files_that_differ: int
    disk_limit: int


def measure(size: str = "7B") -> Streamed:
    """One round. The Hub runs on the same cores, and its own memory and disk are not counted."""
    adapter, base = inputs.llama(size)
    scale = 1 if size == "7B" else bytes_under(base) / _BYTES_OF_7B
    shutil.rmtree(_WORK, ignore_errors=True)
    try:
        with LoopbackHub(_WORK / "server", "token") as hub:
            if scale != 1:
                base = _in_smaller_shards(base, int(_SHARD_BYTES * scale))
            subprocess.run([*_on_machine(hub, "uploader"), sys.executable, "-c", _UPLOAD, _BASE, base], check=True)
            stored = bytes_under(hub.xet.folder)
            build = [adapter, "--base", _BASE, "--max-shard-size", str(int(_SHARD_BYTES * scale))]
            expected = _ordinary_hashes(hub, base, build)
            hub.log.clear()
            publish = [HUBTOOL, "publish", *build, "--to", _RELEASE, "--max-disk", str(int(_DISK_BYTES * scale))]
            cost = run_once([*_on_machine(hub, "runner"), *publish], _WORK / "runner" / "out", sampling=True)
            disk = round(cost.spare_megabytes * 1e6) + bytes_under(_WORK / "runner")
            ranges = [entry["sent"] for entry in hub.log if "sent" in entry and "/_xorbs/" in entry["path"]]
            downloads = sum(stop - start for _, start, stop in ranges) / stored
            differing = {name for name, _ in remote_hashes(hub, _RELEASE).items() ^ expected.items()}
            return Streamed(bytes_under(base), cost, disk, downloads, len(differing), int(_DISK_BYTES * scale))
    finally:
        shutil.rmtree(_WORK, ignore_errors=True)


def _on_machine(hub: LoopbackHub, name: str) -> list[str]:
    """The start of a command that has caches of its own, and knows only this Hub."""
    caches = {"HF_HOME": "hf", "HF_HUB_CACHE": "hub", "HF_XET_CACHE": "xet", "HUBTOOL_CACHE": "hubtool"}
    settings = hub.env | hub.xet.env | {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    settings |= {variable: str(_WORK / name / folder) for variable, folder in caches.items()}
    return ["env", *(f"{variable}={value}" for variable, value in settings.items())]


def _in_smaller_shards(base: Path, shard_bytes: int) -> Path:
    copy = Path(shutil.copytree(base, _WORK / "base", ignore=shutil.ignore_patterns("model*")))
    write_weights(copy, read_folder(base), shard_bytes, int)
    return copy


def _ordinary_hashes(hub: LoopbackHub, base: Path, build: list[str | Path]) -> dict[str, str]:
    """Links put the base in this machine's cache, which saves a copy of it."""
    cached = _WORK / "ordinary" / "hub" / f"models--{_BASE.replace('/', '--')}" / "snapshots"
    shutil.copytree(base, cached / hub.repos[_BASE].at("main").id, copy_function=lambda a, b: Path(b).symlink_to(a))
    out = _WORK / "ordinary" / "release"
    run_once(
        [*_on_machine(hub, "ordinary"), HUBTOOL, "convert", *build, "--set", f"repo={_RELEASE}", "--out", out], out
    )
    listing = list_folder(out)
    hashes = {name: listing.sha256(name) for name in listing.sizes if name != ".gitattributes"}
    shutil.rmtree(out)
    return hashes


def limits(result: Streamed) -> list[Limit]:
    title = f"streaming {result.model_bytes / 1e9:.1f} GB in {result.cost.seconds:.0f} s"
    return [
        Limit(f"{title}: disk, GB", result.disk_bytes / 1e9, result.disk_limit / 1e9),
        Limit(f"{title}: memory, MiB", round(result.cost.mebibytes), 2500),
        Limit(f"{title}: downloads of the base", result.downloads, 4),
        Limit(f"{title}: files that differ from an ordinary build's", result.files_that_differ, 0),
    ]


if __name__ == "__main__":
    judged = limits(measure(*sys.argv[1:]))
    print(*judged, sep="\n")
    sys.exit(not all(limit.is_met for limit in judged))
