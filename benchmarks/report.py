"""The results as Markdown tables, and as a chart."""

from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import processor
from benchmarks.jobs import JOBS
from benchmarks.targets import Results, Target

CONTENDERS = {
    "hubtool": ("hubtool", "#1b6ac9"),
    "verified": ("hubtool, verified", "#8fb8ea"),
    "script": ("Usual script", "#d9822b"),
    "mergekit": ("mergekit", "#b05fa8"),
    "floor": ("Copy and hash", "#8a8f98"),
}
_OTHERS = {
    "hubtool again": "the 5 GB Llama once its base's hashes are known",
    "verified again": "the same, verified,",
    "import": "`import tensorflow`",
    "--help": "`hubtool --help`",
    "list": "`hubtool list`",
    "unchanged": "publishing an unchanged `resnet50-a1` to a folder",
}


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def tables(results: Results, targets: list[Target]) -> str:
    ran = [name for name in CONTENDERS if any(name in row for row in results.values())]
    costs = [
        [JOBS[job][0], *(f"{c.seconds:.1f} s, {c.mebibytes:,.0f} MiB" if (c := row.get(n)) else "" for n in ran)]
        for job, row in results.items()
        if row.keys() & CONTENDERS.keys()
    ]
    others = [f"{_OTHERS[n]} {c.seconds:.2f} s" for row in results.values() for n, c in row.items() if n in _OTHERS]

    def verdict(target: Target, bound: float | None) -> str:
        sign, outcome = "≥" if target.at_least else "≤", "met" if target.meets(bound) else "**missed**"
        return "" if bound is None else f"{sign} {bound:g}: {outcome}"

    verdicts = [
        [t.title, f"{t.value:,.0f}" if t.value >= 100 else f"{t.value:.4g}", verdict(t, t.must), verdict(t, t.aim)]
        for t in targets
    ]
    parts = [
        f"Measured on {processor.description()}.",
        _table(["Job", *(CONTENDERS[name][0] for name in ran)], costs),
        f"Also timed: {'; '.join(others)}." if others else "",
        _table(["Target", "Measured", "Must reach", "Aim"], verdicts),
    ]
    return "\n\n".join(filter(None, parts))


def draw_chart(results: Results, path: Path) -> None:
    jobs = {job: row for job, row in results.items() if "script" in row}
    figure = Figure(figsize=(9, 1.35 * len(jobs) + 0.3), layout="constrained")
    for (job, row), pair in zip(jobs.items(), figure.subplots(len(jobs), 2, sharey="row", squeeze=False), strict=True):
        names = [name for name in reversed(CONTENDERS) if name in row]
        titles, colours = zip(*(CONTENDERS[name] for name in names), strict=True)
        for axes, field, unit in zip(pair, ("seconds", "mebibytes"), ("{:.1f} s", "{:,.0f} MiB"), strict=True):
            bars = axes.barh(titles, [getattr(row[name], field) for name in names], color=colours)
            axes.bar_label(bars, fmt=unit, padding=3, fontsize=9)
            axes.set_xticks([])
            axes.margins(x=0.22)
            axes.tick_params(length=0, labelsize=9)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        pair[0].set_title(JOBS[job][0], loc="left", fontsize=10, fontweight="bold")
    figure.savefig(path, dpi=90)
