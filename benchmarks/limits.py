"""The limits on memory, disk and bytes. Time depends on the processor, so it has none."""

from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.measure import Cost

Results = dict[str, dict[str, Cost]]

# By job: the most MiB without verification, and with it.
_MEMORY = {
    "whisper": (250, 2000),
    "t5": (750, 2000),
    "llama-0.5": (300, None),
    "llama-5": (300, 2000),
    "llama-7b": (300, 2000),
    **dict.fromkeys(("qlora-5", "fp8-5", "experts", "ranks"), (None, 2000)),
    **dict.fromkeys(("zero3", "dcp", "bin"), (1000, 2000)),
    "gguf-5": (500, None),
    **dict.fromkeys(("samples", "samples-10"), (None, 2500)),
}
# By job: the most MB of disk beyond the release. GGUF needs one layer in float32, or a 16-bit copy to quantize.
_SPARE_DISK = {
    **dict.fromkeys(("whisper", "t5", "llama-5", "qlora-5", "fp8-5", "llama-7b", "experts"), 100),
    "gguf-5": 300,
    "gguf-types": 5100,
}


@dataclass(frozen=True)
class Limit:
    title: str
    value: float
    most: float

    @property
    def is_met(self) -> bool:
        return self.value <= self.most

    def __str__(self) -> str:
        return f"{'ok' if self.is_met else 'OVER':4}  {self.title}: {round(self.value, 2):g}, at most {self.most:g}"


def limits(results: Results) -> Iterator[Limit]:
    for job, costs in results.items():
        for contender, most in zip(("hubtool", "verified"), _MEMORY.get(job, (None, None)), strict=True):
            if most:
                yield Limit(f"{job}, {contender}: memory, MiB", round(costs[contender].mebibytes), most)
        if job in _SPARE_DISK:
            spare = round(costs["verified"].spare_megabytes)
            yield Limit(f"{job}: disk beyond the release, MB", spare, _SPARE_DISK[job])
    if "gguf-types" in results:
        unmapped = round(results["gguf-types"]["verified"].unmapped_mebibytes)
        yield Limit("gguf-types: memory not mapped from files, MiB", unmapped, 2500)
    for job in results.keys() & {"onnx", "mlx", "whisper.cpp"}:
        ratio = results[job]["verified"].mebibytes / results[job]["script"].mebibytes
        yield Limit(f"{job}: memory, over the peer's", ratio, 1.25)
    if results.keys() >= {"samples", "samples-10"}:
        ratio = results["samples-10"]["verified"].mebibytes / results["samples"]["verified"].mebibytes
        yield Limit("samples: memory with ten times as many", ratio, 1.05)  # two equal runs differ by a few percent
