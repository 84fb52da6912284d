"""Runs the named jobs, or all of them, and fails if one needs more memory or disk than its limit."""

import argparse
import os
import re
import shutil
import sys
from pathlib import Path

from benchmarks import checkpoints, inputs, streaming
from benchmarks.jobs import JOBS, OUT, ROUNDS
from benchmarks.limits import Results, limits
from benchmarks.measure import Cost, measure_in_turn
from benchmarks.report import draw_chart, read_table, table

PAGE = Path("docs/reference/performance.md")
NAMES = [*JOBS, "streaming"]


def run(job: str, rounds: int | None) -> dict[str, Cost]:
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


def update_page(results: Results) -> None:
    known = read_table(PAGE.read_text("utf-8")) | results
    latest = {job: known[job] for job in JOBS if job in known}
    draw_chart(latest, PAGE.with_suffix(".png"))
    figures = r"(?s)(?<=<!-- figures -->).*(?=<!-- end -->)"
    PAGE.write_text(re.sub(figures, lambda _: f"\n{table(latest)}\n", PAGE.read_text("utf-8")), "utf-8")


parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(NAMES))
parser.add_argument("--rounds", type=int, help="timed runs after the sampled one; the default depends on the job")
parser.add_argument("--update-page", action="store_true", help="rewrite the table and the chart in the docs")
arguments = parser.parse_args()
if unknown := set(arguments.jobs) - set(NAMES):
    parser.error(f"there is no job {unknown.pop()}; choose from {', '.join(NAMES)}")

chosen = arguments.jobs or NAMES
measured = {job: run(job, arguments.rounds) for job in chosen if job in JOBS}
judged = list(limits(measured))
if "streaming" in chosen:
    judged += streaming.limits(streaming.measure())
if measured:
    print(table(measured))
if measured and (arguments.update_page or not arguments.jobs):
    update_page(measured)
print(*judged, sep="\n")
sys.exit(not all(limit.is_met for limit in judged))
