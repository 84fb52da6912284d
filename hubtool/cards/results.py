"""An author's own figures: stated results, and what `trainer_state.json` says of a run."""

import math
import re
from typing import Any

from hubtool.cards.markdown import as_text, paragraphs, table
from hubtool.common.errors import InputError
from hubtool.hub.names import is_repo_id
from hubtool.recipes.schema import Result

Entry = dict[str, Any]
_ABOUT_THE_MACHINE = re.compile(r"runtime|_per_second|_time$|num_tokens")


def model_index(name: str, carried: object, stated: list[Result], task: str | None) -> list[Entry]:
    """Returns the card's `model-index`. A stated result replaces a carried one for the same data set and metric."""
    new = [_entry(result, task) for result in stated]
    old = [entry for entry in entries_of(carried) if not any(_replaces(result, entry) for result in stated)]
    grouped: dict[str, Entry] = {}
    for entry in old + new:
        group = grouped.setdefault(repr(entry | {"metrics": None}), entry | {"metrics": []})
        group["metrics"] += entry["metrics"]
    return [{"name": name, "results": list(grouped.values())}] if grouped else []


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
    rows = [[_dataset(result), as_text(result.metric), as_text(result.value)] for result in results]
    note = "These are the author's own figures, and hubtool did not check them."
    return paragraphs("## Results", note, table(["Data set", "Metric", "Value"], rows))


def _dataset(result: Result) -> str:
    name = as_text(result.dataset)
    if is_repo_id(result.dataset):
        name = f"[{name}](https://huggingface.co/datasets/{result.dataset})"
    part = ", ".join(as_text(word) for word in (result.config, result.split) if word)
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
