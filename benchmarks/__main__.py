"""Runs the named jobs, or all of them, and rewrites the figures and the chart in the docs once every job has run."""

import argparse
import os
import pickle
import re
import sys
from pathlib import Path

from benchmarks import checkpoints, inputs, streaming
from benchmarks.jobs import JOBS, OUT, ROUNDS
from benchmarks.measure import measure_in_turn
from benchmarks.report import draw_chart, tables
from benchmarks.targets import targets

PAGE = Path("docs/performance.md")
NAMES = [*JOBS, "streaming"]
LATEST = inputs.FOLDER / "latest"


def run(job: str, rounds: int | None) -> object:
    if job == "streaming":
        print("Timing: Llama of 7B, streamed", file=sys.stderr)
        return streaming.measure()
    title, prepare = JOBS[job]
    commands = prepare()
    print(f"Timing: {title}", file=sys.stderr)
    os.environ["HF_HUB_OFFLINE"] = "1"  # for every contender, so that the network is in no figure
    costs = measure_in_turn(commands, OUT, ROUNDS.get(job, 0) if rounds is None else rounds)
    del os.environ["HF_HUB_OFFLINE"]
    if job in checkpoints.KINDS:
        checkpoints.discard(job)
    return costs


def report(jobs: list[str]) -> tuple[str, bool]:
    """The latest figures of these jobs, and whether they reach what they must."""
    results = {job: pickle.loads((LATEST / job).read_bytes()) for job in jobs}
    streamed = results.pop("streaming", None)
    judged = [*targets(results), *(streaming.targets(streamed) if streamed else ())]
    text = tables(results, judged) + (f"\n\n{streaming.summary(streamed)}" if streamed else "")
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
