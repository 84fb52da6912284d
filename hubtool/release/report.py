"""Puts a verification record into words, for the terminal and for a commit's description."""

from collections.abc import Iterator

from hubtool.release.checks import (
    COSINE_DISTANCE,
    EFFECT_LOST,
    LABELS_CHANGED,
    NOISE,
    PICTURE_ERROR,
    Check,
    Drift,
    Verification,
)

Row = tuple[str, str]

_CLAIMS = {
    "recorded": "matches the outputs recorded in training",
    "checkpoint": "matches the checkpoint",
    "original": "not the trained model: it matches the adapter on the original, unquantized weights",
}
# What a KL divergence below each bound means to someone who uses the model.
_DRIFT_IN_WORDS = (
    (0.002, "Practically the same answers"),
    (0.02, "Nearly the same answers, though long ones may be worded differently"),
    (0.2, "Answers often differ, and some are worse"),
    (float("inf"), "Answers differ widely, so expect a weaker model"),
)


def report_rows(report: Verification, *, with_remedies: bool = True) -> list[Row]:
    """Returns a label and a line for the verdict, for each thing that was run, and for each assumption."""
    rows = [("verified", _verdict_line(report)), *_check_rows(report)]
    for assumption in report.assumptions:
        rows.append(("assuming", f"{assumption.text}. {assumption.remedy}" if with_remedies else assumption.text))
    if report.distance:
        drift = report.distance.drift
        gap = _drift_figures(drift) if drift else f"outputs {report.distance.error:.1%} apart"
        rows.append(("distance", f"from {report.distance.measured_against}: {gap}"))
    return rows


def _verdict_line(report: Verification) -> str:
    if report.verdict == "unverified":
        return f"no (--verify {report.level})"
    claim = _CLAIMS[report.verdict]
    if not report.results:
        return f"{claim} before rounding, as an earlier hubtool checked it. `hubtool verify` also runs the weights."
    if any(check.kind == "published" for check in report.results):
        claim += ", apart from the rounding shown below" if report.measures else ", apart from rounding"
    return claim if report.measures else f"{claim}, as checked when it was built"


def _check_rows(report: Verification) -> Iterator[Row]:
    if not report.measures:
        return
    comparisons: dict[tuple[str, str], list[Check]] = {}
    for check in report.results:
        if check.kind in ("before export", "outputs", "recording") and check.outcome == "passed":
            label = "recording" if check.kind == "recording" else "outputs"
            what = f"{check.subject} in {check.runtime}, against {check.against}"
            comparisons.setdefault((label, what), []).append(check)
    for (label, what), checks in comparisons.items():
        worst = max(checks, key=lambda check: check.value or 0)
        yield label, f"{what}: error {worst.value:.1e}, limit {worst.limit:g}"
    for check in report.results:
        if check.outcome == "inconclusive":
            yield "unchecked", check.text
        elif check.kind == "prompts":
            yield "prompts", check.text
        elif check.kind == "published" and check.value is None:
            yield "published", f"{check.subject} is unchanged, and was verified when it was built"
        elif check.kind == "published" and check.metric != NOISE:
            yield "published", published_line(check)


def published_line(check: Check) -> str:
    return f"{check.subject} in {check.runtime}: {_published_result(check)}"


def _published_result(check: Check) -> str:
    assert check.value is not None and check.limit is not None
    if check.drift:
        return f"{_drift_figures(check.drift)}. {_drift_meaning(check.drift)}"
    if check.metric in (COSINE_DISTANCE, PICTURE_ERROR):
        return f"{check.metric} {check.value:.2g}, limit {check.limit:g}"
    if check.metric == LABELS_CHANGED:
        return f"the same top label for {1 - check.value:.0%} of the samples, and must have {1 - check.limit:.0%}"
    if check.metric == EFFECT_LOST:
        return (
            f"keeps {1 - check.value:.0%} of the fine-tune's effect on the outputs, and must keep {1 - check.limit:.0%}"
        )
    return f"rounding moves the outputs by {check.value:.2%}, limit {check.limit:.0%}"


def _drift_figures(drift: Drift) -> str:
    agreement = f"the same top token at {drift.top_token_agreement:.0%} of {drift.positions} positions"
    return f"KL divergence {drift.kl_divergence:.2g}, and {agreement}"


def _drift_meaning(drift: Drift) -> str:
    meaning = next(words for bound, words in _DRIFT_IN_WORDS if drift.kl_divergence < bound)
    kept = "" if drift.effect_kept is None else f" It keeps {drift.effect_kept:.0%} of the fine-tune's effect."
    return f"{meaning}.{kept}"
