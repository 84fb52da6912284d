"""The results as one Markdown table, and as a chart."""

import platform
import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.jobs import JOBS
from benchmarks.limits import Results
from benchmarks.measure import Cost
from hubtool.common.cores import core_count

CONTENDERS = {
    "verified": ("hubtool", "#1b6ac9"),
    "hubtool": ("hubtool, `--verify none`", "#8fb8ea"),
    "script": ("Peer", "#d9822b"),
    "floor": ("Copy and hash", "#8a8f98"),
}


def table(results: Results) -> str:
    def cell(costs: dict[str, Cost], name: str) -> str:
        if name not in costs:
            return ""
        has_ratio = "script" in costs and name in ("verified", "hubtool")
        ratio = f" (**{costs[name].seconds / costs['script'].seconds:.2f}×**)" if has_ratio else ""
        return f"{costs[name].seconds:.1f} s{ratio}, {costs[name].mebibytes:,.0f} MiB"

    header = ["Job", *(title for title, _ in CONTENDERS.values())]
    rows = [[_row_title(job), *(cell(costs, name) for name in CONTENDERS)] for job, costs in results.items()]
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join([f"Measured on {_processor()}. The ratio is hubtool's time over its peer's.", "", *lines])


def read_table(page: str) -> Results:
    """Returns the figures that `table` wrote into a page, so that some of its rows can be replaced."""
    jobs = {_row_title(job): job for job in JOBS}
    results: Results = {}
    for line in page.splitlines():
        title, *cells = line.removeprefix("| ").split(" | ")
        if title in jobs:
            figures = (re.match(r"([\d.]+) s.*, ([\d,]+) MiB", cell) for cell in cells)
            results[jobs[title]] = {
                name: Cost(float(found[1]), float(found[2].replace(",", "")))
                for name, found in zip(CONTENDERS, figures, strict=True)
                if found
            }
    return results


def _row_title(job: str) -> str:
    return f"`{job}`: {JOBS[job][0]}"


def _processor() -> str:
    info = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.*)", info)
    has_sha = "with" if re.search(r"\b(sha_ni|sha2)\b", info) else "without"
    return f"{core_count()} cores of {name[1] if name else platform.machine()}, {has_sha} SHA instructions"


def draw_chart(results: Results, path: Path) -> None:
    jobs = {job: row for job, row in results.items() if "script" in row}
    figure = Figure(figsize=(9, 1.35 * len(jobs) + 0.3), layout="constrained")
    for (job, row), pair in zip(jobs.items(), figure.subplots(len(jobs), 2, sharey="row", squeeze=False), strict=True):
        names = [name for name in reversed(CONTENDERS) if name in row]
        titles, colours = zip(*(CONTENDERS[name] for name in names), strict=True)
        for axes, field, unit in zip(pair, ("seconds", "mebibytes"), ("{:.1f} s", "{:,.0f} MiB"), strict=True):
            bars = axes.barh(
                [title.replace("`", "") for title in titles],
                [getattr(row[name], field) for name in names],
                color=colours,
            )
            axes.bar_label(bars, fmt=unit, padding=3, fontsize=9)
            axes.set_xticks([])
            axes.margins(x=0.22)
            axes.tick_params(length=0, labelsize=9)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        pair[0].set_title(JOBS[job][0], loc="left", fontsize=10, fontweight="bold")
    figure.savefig(path, dpi=90)
