"""Runs the named jobs. With no names it runs them all, and rewrites the figures and the chart in the docs."""

import argparse
import os
import re
import sys
from pathlib import Path

from benchmarks import streaming
from benchmarks.jobs import JOBS, OUT
from benchmarks.measure import measure_in_turn
from benchmarks.report import draw_chart, tables
from benchmarks.targets import targets

PAGE = Path("docs/performance.md")
NAMES = [*JOBS, "streaming"]

parser = argparse.ArgumentParser(prog="benchmarks", description=__doc__)
parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(NAMES))
parser.add_argument("--rounds", type=int, default=3)
arguments = parser.parse_args()
if unknown := set(arguments.jobs) - set(NAMES):
    parser.error(f"there is no job {unknown.pop()}; choose from {', '.join(NAMES)}")

chosen, results = arguments.jobs or NAMES, {}
for job in filter(JOBS.__contains__, chosen):
    title, prepare = JOBS[job]
    commands = prepare()
    print(f"Timing: {title}", file=sys.stderr)
    os.environ["HF_HUB_OFFLINE"] = "1"  # for every contender, so that the network is in no figure
    results[job] = measure_in_turn(commands, OUT, arguments.rounds)
    del os.environ["HF_HUB_OFFLINE"]

judged, streamed = list(targets(results)), ""
if "streaming" in chosen:
    print("Timing: Llama of 7B, streamed", file=sys.stderr)
    measured = streaming.measure()
    judged += streaming.targets(measured)
    streamed = f"\n\n{streaming.summary(measured)}"
print(text := tables(results, judged) + streamed)
if not arguments.jobs:
    draw_chart(results, PAGE.with_suffix(".png"))
    page = re.sub(r"(?s)(?<=<!-- figures -->).*(?=<!-- end -->)", lambda _: f"\n{text}\n", PAGE.read_text("utf-8"))
    PAGE.write_text(page, "utf-8")
sys.exit(not all(target.meets(target.must) for target in judged))
