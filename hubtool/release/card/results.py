"""An author's evaluation results, as the Hub's `model-index` and as a table."""

import math
from typing import Any

from hubtool.hub.names import is_repo_id
from hubtool.recipes.schema import Result
from hubtool.release.card.markdown import as_text, paragraphs, table
from hubtool.runtime.errors import InputError

Entry = dict[str, Any]


def model_index(name: str, carried: object, stated: list[Result], task: str | None) -> list[Entry]:
    """A stated result takes the place of a carried one for the same data set and metric."""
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
        raise InputError("The Hub files each result under a task. Set pipeline_tag, or `task` in each of [[results]].")
    dataset = {"type": result.dataset, "name": result.dataset, "config": result.config, "split": result.split}
    return {
        "task": {"type": result.task or task},
        "dataset": {key: value for key, value in dataset.items() if value},
        "metrics": [{"type": result.metric, "value": result.value, "verified": False}],
    }


def entries_of(index: Any) -> list[Entry]:
    """One for each metric. What the Hub verified was another repo's weights, so none stays verified."""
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
        raise InputError("Each result of a model-index needs a task, a dataset and metrics. Mend it.") from None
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
