"""Runs the named jobs, or all of them, and rewrites the figures and the chart in the docs once every job has run."""

import argparse
import os
import pickle
import re
import shutil
import sys
from pathlib import Path

from benchmarks import checkpoints, inputs, many_cores, streaming
from benchmarks.jobs import JOBS, OUT, ROUNDS
from benchmarks.measure import measure_in_turn
from benchmarks.report import draw_chart, tables
from benchmarks.targets import targets

PAGE = Path("docs/performance.md")
# Jobs with a result of their own kind. Each module has `measure`, `targets` and `summary`.
SPECIAL_JOBS = {"many-cores": many_cores, "streaming": streaming}
NAMES = [*JOBS, *SPECIAL_JOBS]
LATEST = inputs.FOLDER / "latest"


def run(job: str, rounds: int | None) -> object:
    if job in SPECIAL_JOBS:
        print(f"Timing: Llama of 7B, {job}", file=sys.stderr)
        return SPECIAL_JOBS[job].measure()
    title, prepare = JOBS[job]
    commands = prepare()
    print(f"Timing: {title}", file=sys.stderr)
    os.environ["HF_HUB_OFFLINE"] = "1"  # for every contender, so that the network is in no figure
    costs = measure_in_turn(commands, OUT, ROUNDS.get(job, 0) if rounds is None else rounds)
    del os.environ["HF_HUB_OFFLINE"]
    if job in checkpoints.KINDS:
        checkpoints.discard(job)
    if job == "experts":  # to leave disk for the 7B jobs
        shutil.rmtree(inputs.mixture_of_experts()[1])
    return costs


def report(jobs: list[str]) -> tuple[str, bool]:
    """The latest figures of these jobs, and whether they reach what they must."""
    results = {job: pickle.loads((LATEST / job).read_bytes()) for job in jobs}
    special = {module: results.pop(job) for job, module in SPECIAL_JOBS.items() if job in results}
    judged = [*targets(results), *(target for module, found in special.items() for target in module.targets(found))]
    text = "\n\n".join([tables(results, judged), *(module.summary(found) for module, found in special.items())])
    if jobs == NAMES:
        draw_chart(results, PAGE.with_suffix(".png"))
        page = re.sub(r"(?s)(?<=<!-- figures -->).*(?=<!-- end -->)", lambda _: f"\n{text}\n", PAGE.read_text("utf-8"))
        PAGE.write_text(page, "utf-8")
    return text, all(target.meets(target.must) for target in judged)


parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(NAMES))
parser.add_argument("--rounds", type=int, help="timed runs after the sampled one; the default depends on the job")
arguments = parser.parse_args()
if unknown := set(arguments.jobs) - set(NAMES):
    parser.error(f"there is no job {unknown.pop()}; choose from {', '.join(NAMES)}")

LATEST.mkdir(parents=True, exist_ok=True)
for name in arguments.jobs or NAMES:
    (LATEST / name).write_bytes(pickle.dumps(run(name, arguments.rounds)))
has_all = all((LATEST / name).exists() for name in NAMES)
figures, is_reached = report(NAMES if has_all else arguments.jobs)
print(figures)
sys.exit(not is_reached)
