"""A card's figures: hubtool's scores, the author's stated results, and what `trainer_state.json` says of a run."""

import math
import re
from typing import Any

from hubtool.cards.markdown import as_text, paragraphs, table
from hubtool.common.errors import InputError
from hubtool.hub.names import is_repo_id
from hubtool.recipes.schema import Result
from hubtool.release.scores import ACCURACY, AGREEMENT, BASE, LOSS, RELEASE, TRAINED, WER, Evaluation, score_table

Entry = dict[str, Any]
_MEANINGS = {
    LOSS: "The loss is in nats for each token, and lower is better.",
    WER: "They are the word and character error rates, and lower is better.",
    AGREEMENT: "They show how closely each model agrees with the trained one, and 1 is the most.",
    ACCURACY: "The accuracy is the share of samples that get the right label.",
}
_ABOUT_THE_MACHINE = re.compile(r"runtime|_per_second|_time$|num_tokens")


def model_index(
    name: str, carried: object, stated: list[Result], task: str | None, evaluation: Evaluation | None
) -> list[Entry]:
    """Returns the card's `model-index`. A stated result replaces a carried one for the same data set and metric."""
    new = [_entry(result, task) for result in stated]
    old = [entry for entry in entries_of(carried) if not any(_replaces(result, entry) for result in stated)]
    grouped: dict[str, Entry] = {}
    for entry in old + new + (_scored_entries(evaluation) if evaluation else []):
        group = grouped.setdefault(repr(entry | {"metrics": None}), entry | {"metrics": []})
        group["metrics"] += entry["metrics"]
    return [{"name": name, "results": list(grouped.values())}] if grouped else []


def _scored_entries(evaluation: Evaluation) -> list[Entry]:
    """Returns the scores of the published files, if their data set is on the Hub."""
    samples = evaluation.samples
    if not samples or not samples.dataset:
        return []
    data, entries = samples.dataset, []
    dataset = {"type": data.id, "name": data.id, "config": data.config, "split": data.split, "revision": data.revision}
    for score in evaluation.scores:
        if score.model not in (BASE, TRAINED):
            name = f"{score.metric} of {'the release' if score.model == RELEASE else score.model}"
            metric = {"type": score.metric, "name": f"{name}, on {samples.count} samples", "value": score.value}
            entries.append(
                {"task": {"type": samples.task}, "dataset": dataset, "metrics": [metric | {"verified": False}]}
            )
    return entries


def scores_section(evaluation: Evaluation | None) -> str:
    if not evaluation or not evaluation.samples:
        return ""
    samples, (header, *rows) = evaluation.samples, score_table(evaluation.scores)
    origin = "that the publisher chose, and that are not published"
    if data := samples.dataset:
        origin = f"from {_dataset(data.id, data.split)}"
    lead = f"hubtool measured these scores on {samples.count:,} sample{'s' * (samples.count > 1)} {origin}."
    if samples.cut:
        lead += f" It cut {samples.cut:,} of them short."
    lead += f" {_MEANINGS.get(evaluation.scores[0].metric, '')}"
    if header[-1] == "of the gain":
        lead += " The gain is the trained model's improvement on its base."
    cells = [[as_text(cell) for cell in row] for row in rows]
    return paragraphs("### Scores", lead, table([as_text(title.capitalize()) for title in header], cells))


def _replaces(result: Result, entry: Entry) -> bool:
    dataset = entry["dataset"]
    parts = ((result.config, dataset.get("config")), (result.split, dataset.get("split")))
    is_same_part = all(not stated or not carried or stated == carried for stated, carried in parts)
    return is_same_part and (result.dataset, result.metric) == (dataset["type"], entry["metrics"][0]["type"])


def _entry(result: Result, task: str | None) -> Entry:
    if not (result.task or task):
        raise InputError("The Hub needs a task for each result. Set pipeline_tag, or `task` in each of [[results]].")
    dataset = {"type": result.dataset, "name": result.dataset, "config": result.config, "split": result.split}
    return {
        "task": {"type": result.task or task},
        "dataset": {key: value for key, value in dataset.items() if value},
        "metrics": [{"type": result.metric, "value": result.value, "verified": False}],
    }


def entries_of(index: Any) -> list[Entry]:
    """Returns one entry for each metric. None stays verified, since the Hub verified another repo's weights."""
    entries = []
    try:
        for result in (result for model in index or [] for result in model["results"]):
            task, dataset = result["task"], result["dataset"]
            for metric in result["metrics"]:
                is_named = all(isinstance(part["type"], str) for part in (task, dataset, metric))
                if is_named and (isinstance(metric["value"], str) or math.isfinite(metric["value"])):
                    own = {key: value for key, value in metric.items() if key != "verifyToken"} | {"verified": False}
                    entries.append(result | {"dataset": {"name": dataset["type"]} | dataset, "metrics": [own]})
    except (KeyError, TypeError):
        raise InputError(
            "Each result of a model-index needs a task, a dataset and metrics. Fix it, and run the command again."
        ) from None
    return entries


def results_section(results: list[Result]) -> str:
    if not results:
        return ""
    rows = [
        [_dataset(result.dataset, result.config, result.split), as_text(result.metric), as_text(result.value)]
        for result in results
    ]
    note = "These are the author's own figures, and hubtool did not check them."
    return paragraphs("## Results", note, table(["Data set", "Metric", "Value"], rows))


def _dataset(dataset: str, *parts: str | None) -> str:
    name = as_text(dataset)
    if is_repo_id(dataset):
        name = f"[{name}](https://huggingface.co/datasets/{dataset})"
    part = ", ".join(as_text(word) for word in parts if word)
    return f"{name} ({part})" if part else name


def training_section(state: dict[str, Any]) -> str:
    history = state.get("log_history")
    logs = [entry for entry in history if isinstance(entry, dict)] if isinstance(history, list) else []
    rates, losses = ([log[key] for log in logs if _is_number(log.get(key))] for key in ("learning_rate", "loss"))
    settings = {
        "Steps": state.get("global_step"),
        "Epochs": state.get("epoch"),
        "Batch size per step and process": state.get("train_batch_size"),
        "Highest learning rate logged": max(rates, default=None),
        "Last training loss": losses[-1] if losses else None,
    }
    rows = [[name, _format_number(value)] for name, value in settings.items() if _is_number(value)]
    if not rows:
        return ""
    return paragraphs("## Training", table(["Setting", "Value"], rows), _last_evaluation(logs))


def _last_evaluation(logs: list[dict[str, Any]]) -> str:
    """Returns a table of the last evaluation. Several evaluation sets each log an entry at the same step."""
    evaluations = [log for log in logs if any(key.startswith("eval_") for key in log)]
    if not evaluations:
        return ""
    step = evaluations[-1].get("step")
    figures = {key: value for log in evaluations if log.get("step") == step for key, value in log.items()}
    rows = [
        [as_text(key.removeprefix("eval_")), _format_number(value)]
        for key, value in figures.items()
        if key.startswith("eval_") and _is_number(value) and not _ABOUT_THE_MACHINE.search(key)
    ]
    when = f", at step {_format_number(step)}" if _is_number(step) else ""
    lead = f"The run's last evaluation{when}. These are the author's own figures, and hubtool did not check them."
    return paragraphs(lead, table(["Metric", "Value"], rows)) if rows else ""


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _format_number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
