"""The figures that hubtool must reach, and those that it aims at."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.measure import Cost
from benchmarks.processor import has_sha_instructions
from hubtool.runtime.cores import core_count

Results = dict[str, dict[str, Cost]]

MANY_CORES = 16

# Of the 5 GB Llama: one layer in float32, which verifying needs, and the whole in 16 bits.
_ONE_LAYER_MEGABYTES, _ONE_COPY_MEGABYTES = 300, 5100
# Time over the usual script's: the most with SHA instructions, the most without them, and the aim.
_OVER_THE_SCRIPT = {
    ("whisper", "verified"): (0.8, 1.1, 0.7),
    ("t5", "verified"): (1.1, 1.5, 1),
    ("llama-5", "verified"): (0.8, 1.4, 0.5),
    ("llama-5", "hubtool"): (0.3, 0.7, None),
    ("experts", "verified"): (1.2, 1.8, 1),
    ("llama-7b", "verified"): (0.8, 0.8, 0.4),  # its script runs only on many cores
}
# Unverified speed, in multiples of the script's: the least, and the aim.
_SPEED = {
    "whisper": (4, None),
    "t5": (1.5, None),
    "text": (6, 15),
    "zero3": (2, None),
    "dcp": (2, None),
    "bin": (2, None),
}
_AIM_OVER_THE_FLOOR = 1.5


@dataclass(frozen=True)
class Target:
    title: str
    value: float
    must: float | None = None
    aim: float | None = None
    at_least: bool = False

    def meets(self, bound: float | None) -> bool:
        return bound is None or (self.value >= bound if self.at_least else self.value <= bound)


def targets(results: Results) -> Iterator[Target]:
    def ratio(job: str, first: str, second: str) -> float:
        return results[job][first].seconds / results[job][second].seconds

    for job, (must, aim) in _SPEED.items():
        if job in results:
            yield Target(
                f"{job}: speed, in multiples of the script's", ratio(job, "script", "hubtool"), must, aim, True
            )
    for job, limit in (("whisper", 250), ("t5", 750), ("llama-0.5", 300), ("llama-5", 300), ("llama-7b", 300)):
        if job in results:
            yield Target(f"{job}: memory, MiB", results[job]["hubtool"].mebibytes, limit)
    verified = [
        job for job in ("whisper", "t5", "llama-5", "qlora-5", "fp8-5", "llama-7b", "experts") if job in results
    ]
    for job in verified:
        limit = 2000 if core_count() < MANY_CORES else 3000
        yield Target(f"{job}: verified memory, MiB", results[job]["verified"].mebibytes, limit, 1200)
    if verified:
        spare = max(results[job]["verified"].spare_megabytes for job in verified)
        yield Target("verified: most disk beyond the release, MB", spare, 100, 0)
    for (job, contender), (with_sha, without_sha, aim) in _OVER_THE_SCRIPT.items():
        if "script" in results.get(job, ()):
            title = f"{job}: {'verified time' if contender == 'verified' else 'time'}, over the script's"
            must = with_sha if has_sha_instructions() else without_sha
            yield Target(title, ratio(job, contender, "script"), must, aim)
    for job in ("whisper", "t5"):
        if job in results:
            costs = results[job]
            if "import" in costs:
                share = costs["hubtool"].seconds / (costs["import"].seconds + 1.5 * costs["floor"].seconds)
                yield Target(f"{job}: time, over TensorFlow's import plus 1.5 floors", share, aim=1)
            else:
                yield Target(f"{job}: time, over the floor's", ratio(job, "hubtool", "floor"), aim=_AIM_OVER_THE_FLOOR)
    if {"llama-0.5", "llama-5"} <= results.keys():
        growth = results["llama-5"]["hubtool"].seconds / results["llama-0.5"]["hubtool"].seconds
        yield Target("llama: time for ten times the size, in multiples", growth, 12)
    for job in ("zero3", "dcp", "bin"):
        if job in results:
            yield Target(f"{job}: memory, MiB", results[job]["hubtool"].mebibytes, 1000)
            yield Target(f"{job}: verified memory, MiB", results[job]["verified"].mebibytes, 2000)
            yield Target(f"{job}: time, over the floor's", ratio(job, "hubtool", "floor"), aim=_AIM_OVER_THE_FLOOR)
    if "ranks" in results:
        yield Target("ranks: verified memory, MiB", results["ranks"]["verified"].mebibytes, 2000)
    if "gguf-5" in results:
        yield Target("gguf-5: memory, MiB", results["gguf-5"]["hubtool"].mebibytes, 500)
        spare = results["gguf-5"]["verified"].spare_megabytes
        yield Target("gguf-5: verified, disk beyond the release, MB", spare, _ONE_LAYER_MEGABYTES, 0)
    if "gguf-sizes" in results:
        cost = results["gguf-sizes"]["verified"]
        yield Target("gguf-sizes: disk beyond the release, MB", cost.spare_megabytes, _ONE_COPY_MEGABYTES, 0)
        yield Target("gguf-sizes: time, over the script's", ratio("gguf-sizes", "verified", "script"), 2, 1)
        yield Target("gguf-sizes: memory not mapped from files, MiB", cost.unmapped_mebibytes, 2500, 1500)
    if "start" in results:
        yield Target("`--help`, seconds", results["start"]["--help"].seconds, aim=0.3)
