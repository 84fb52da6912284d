"""The table of scores, and the answers that differ, as the terminal shows them."""

from itertools import groupby

from hubtool.cli.output import columns
from hubtool.common.errors import shortened
from hubtool.common.text import format_size
from hubtool.release.scores import NEARLY_ALL, RELEASE, Evaluation, score_table, smallest_that_keeps_the_gain

_LONGEST_TEXT = 160


def describe_scores(result: Evaluation) -> list[str]:
    if not result.samples:
        return []
    cut = f", of which {result.samples.cut:,} had to be cut short" if result.samples.cut else ""
    headline = f"Scores on {result.samples.count:,} sample{'s' * (result.samples.count > 1)}{cut}:"
    return [headline, *columns(score_table(result.scores), "  "), *_recommendation(result), *_answers(result)]


def _recommendation(result: Evaluation) -> list[str]:
    if all(score.share_of_gain is None for score in result.scores):
        return []
    best = smallest_that_keeps_the_gain(result.scores)
    if best:
        name = _name(best.model, best.runtime)
        return [
            f"The smallest that keeps {NEARLY_ALL:.0%} of the gain or more is {name} ({format_size(best.size or 0)})."
        ]
    has_sizes = any(score.size for score in result.scores)
    return [f"No file keeps {NEARLY_ALL:.0%} of the gain. Try a type with more bits."] if has_sizes else []


def _answers(result: Evaluation) -> list[str]:
    lines = []
    for name, answers in groupby(result.differing_answers, lambda each: _name(each.model, each.runtime)):
        rows = []
        for each in answers:
            rows += [(f"row {each.row}", each.sample), ("  trained", each.trained_answer), ("  this file", each.answer)]
        lines.append(f"Where {name} differs most from the trained model:")
        lines += columns(((label, shortened(" ".join(text.split()), _LONGEST_TEXT)) for label, text in rows), "  ")
    return lines


def _name(model: str, runtime: str) -> str:
    return f"the release for {runtime}" if model == RELEASE else model
