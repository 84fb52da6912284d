"""The table of trainers. To read another trainer's adapters, subclass `Trainer` and add it here."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from hubtool.routes.adapter.saved.run import Run, Values
from hubtool.routes.adapter.trainers.base import Adapter, Base, Trainer
from hubtool.routes.adapter.trainers.mlx_lm import MlxLm
from hubtool.routes.adapter.trainers.older_peft import OlderPeft
from hubtool.routes.adapter.trainers.scripts import Scripts
from hubtool.routes.adapter.trainers.torchtune import Torchtune
from hubtool.routes.adapter.trainers.transformers import Transformers
from hubtool.routes.adapter.trainers.trl import Trl
from hubtool.routes.adapter.trainers.unsloth import Unsloth

T = TypeVar("T")

# A library comes before those that it is built on. Its changes to the tensors are undone first, and its word counts.
TRAINERS: tuple[Trainer, ...] = (MlxLm(), Torchtune(), Unsloth(), Trl(), Scripts(), OlderPeft(), Transformers())


def trainers_of(run: Run) -> list[Trainer]:
    return [trainer for trainer in TRAINERS if trainer.applies_to(run)]


def first_answer(run: Run, question: Callable[[Trainer], T | None]) -> T | None:
    """Puts a question to each trainer of the run, until one can answer it."""
    return next(filter(None, map(question, trainers_of(run))), None)


def todays_config(run: Run, path: Path) -> Values:
    values = run.adapter_config
    for trainer in trainers_of(run):
        values = trainer.config(values, path)
    return values


def todays_adapter(adapter: Adapter, run: Run, base: Base) -> Adapter:
    for trainer in trainers_of(run):
        adapter = trainer.adapter(adapter, run, base)
    return adapter
