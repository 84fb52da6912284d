"""What `trainer_state.json` says of a run, for a checkpoint whose README does not."""

import re
from typing import Any

from hubtool.release.card.markdown import as_text, paragraphs, table

_ABOUT_THE_MACHINE = re.compile(r"runtime|_per_second|_time$|num_tokens")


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
    rows = [[name, _figure(value)] for name, value in settings.items() if _is_number(value)]
    if not rows:
        return ""
    return paragraphs("## Training", table(["Setting", "Value"], rows), _last_evaluation(logs))


def _last_evaluation(logs: list[dict[str, Any]]) -> str:
    """With several evaluation sets, each has an entry of its own at the same step."""
    evaluations = [log for log in logs if any(key.startswith("eval_") for key in log)]
    if not evaluations:
        return ""
    step = evaluations[-1].get("step")
    figures = {key: value for log in evaluations if log.get("step") == step for key, value in log.items()}
    rows = [
        [as_text(key.removeprefix("eval_")), _figure(value)]
        for key, value in figures.items()
        if key.startswith("eval_") and _is_number(value) and not _ABOUT_THE_MACHINE.search(key)
    ]
    when = f", at step {_figure(step)}" if _is_number(step) else ""
    lead = f"The run's last evaluation{when}. These are the author's own figures, and hubtool did not check them."
    return paragraphs(lead, table(["Metric", "Value"], rows)) if rows else ""


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _figure(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
