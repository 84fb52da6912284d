"""Scores on the user's own samples, and what they say about a fine-tune. docs/guides/scores.md explains each metric."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

BASE, TRAINED, RELEASE = "base", "trained", "release"
LOSS, WER, CER, ACCURACY, AGREEMENT = "loss", "wer", "cer", "accuracy", "agreement"
_LOWER_IS_BETTER = (LOSS, WER, CER)
NEARLY_ALL = 0.95
_DECIMALS = 3


@dataclass(frozen=True)
class Score:
    model: str
    """`base`, `trained`, `release`, or the name of a quantized file."""
    metric: str
    value: float
    runtime: str
    size: int | None = None
    """The bytes of the published weights."""
    share_of_gain: float | None = None
    """How much of the way from the base's score to the trained model's a published file goes."""


@dataclass(frozen=True)
class HubDataset:
    id: str
    revision: str
    config: str
    split: str


@dataclass(frozen=True)
class SamplesUsed:
    task: str
    count: int
    cut: int
    """How many were too long, and were shortened."""
    sha256: str
    """One hash of them all, by which a later build knows that they are the same."""
    dataset: HubDataset | None = None
    """Only for a public data set."""


@dataclass(frozen=True)
class DifferingAnswer:
    """A sample on which a published file is far from the trained model. It is shown to the user, and never stored."""

    model: str
    runtime: str
    row: int
    sample: str
    trained_answer: str
    answer: str


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    samples: SamplesUsed | None = None
    """None if nothing was scored."""
    scores: list[Score] = field(default_factory=list)
    differing_answers: list[DifferingAnswer] = field(default_factory=list)

    def as_published(self) -> "Evaluation":
        """Returns the record without any sample, and without the digits that differ between machines."""
        scores = [
            replace(
                score,
                value=round(score.value, _DECIMALS),
                share_of_gain=score.share_of_gain and round(score.share_of_gain, 2),
            )
            for score in self.scores
        ]
        return Evaluation(samples=self.samples, scores=scores)


def joined(evaluations: Sequence[Evaluation]) -> Evaluation:
    """Returns one table for the releases of a build, which share the rows of the base and of the trained model."""
    scores: dict[tuple[str, ...], Score] = {}
    for score in (score for each in evaluations for score in each.scores):
        scores.setdefault((score.model, score.runtime, score.metric), score)
    answers = [answer for each in evaluations for answer in each.differing_answers]
    return Evaluation(samples=evaluations[0].samples, scores=list(scores.values()), differing_answers=answers)


def gain_in(scores: Sequence[Score], metric: str) -> float | None:
    """Returns how much better the trained model is than its base, or None unless both were scored."""
    values = {score.model: score.value for score in scores if score.metric == metric}
    if BASE not in values or TRAINED not in values:
        return None
    return _improvement(metric, values[BASE], values[TRAINED])


def with_shares_of_gain(scores: Sequence[Score]) -> list[Score]:
    of_base = {score.metric: score.value for score in scores if score.model == BASE}
    result = []
    for score in scores:
        gain, share = gain_in(scores, score.metric), None
        if score.model not in (BASE, TRAINED) and gain is not None and gain > 0:
            share = _improvement(score.metric, of_base[score.metric], score.value) / gain
        result.append(replace(score, share_of_gain=share))
    return result


def _improvement(metric: str, before: float, after: float) -> float:
    return before - after if metric in _LOWER_IS_BETTER else after - before


def has_no_gain(scores: Sequence[Score]) -> bool:
    """Agreement with the trained model says nothing of whether that model is better."""
    gain = gain_in(scores, scores[0].metric) if scores and scores[0].metric != AGREEMENT else None
    return gain is not None and gain <= 0


def smallest_that_keeps_the_gain(scores: Sequence[Score]) -> Score | None:
    """Judges by the share as the table shows it, in whole percent."""
    keeping = [
        score
        for score in scores
        if score.metric == scores[0].metric and score.size and round(score.share_of_gain or 0, 2) >= NEARLY_ALL
    ]
    return min(keeping, key=lambda score: score.size or 0, default=None)


def score_table(scores: Iterable[Score]) -> list[list[str]]:
    """Returns a header and a row for each model. The share of the gain is that of the first metric."""
    by_model: dict[tuple[str, str], list[Score]] = {}
    for score in scores:
        by_model.setdefault((score.model, score.runtime), []).append(score)
    rows = [["model", "run in", *(score.metric for score in next(iter(by_model.values()))), "of the gain"]]
    for (model, runtime), own in by_model.items():
        share = "" if own[0].share_of_gain is None else f"{round(100 * own[0].share_of_gain)}%"
        rows.append([model, runtime, *(f"{score.value:.{_DECIMALS}f}" for score in own), share])
    return rows if any(row[-1] for row in rows[1:]) else [row[:-1] for row in rows]
