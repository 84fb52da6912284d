"""The two sides of scoring: a task, which knows the samples and the metric, and a predictor, which runs a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from hubtool.common.errors import InputError
from hubtool.common.files import read_json
from hubtool.common.progress import layers_step
from hubtool.common.workers import TORCH, Worker
from hubtool.models import behaviour
from hubtool.scoring.rows import ChosenRows
from hubtool.tensors.lazy import Array

T = TypeVar("T")

MOST_TOKENS = 1024
ANSWER_TOKENS = 40


@dataclass(frozen=True)
class Tokens:
    """A text to predict, or the part of a chat before an answer."""

    ids: list[int]
    scored: list[int]
    """The positions whose tokens count. None is the first."""
    encoder_ids: list[int] | None = None


class Predictor:
    """One model in one runtime. It overrides the methods for the tasks that its format can hold.

    Each method yields a result for each input, in order. It is plain data, since it may be sent to a worker.
    """

    worker: ClassVar[Worker | None] = TORCH

    def losses(self, texts: Sequence[Tokens]) -> Iterator[float]:
        """Yields the negative log-probability of all the scored tokens, in nats."""
        raise NotImplementedError

    def answers(self, prompts: Sequence[Tokens], stop_tokens: Sequence[int]) -> Iterator[list[int]]:
        """Yields up to ANSWER_TOKENS tokens, each the likeliest."""
        raise NotImplementedError

    def transcripts(self, wav_files: Sequence[Path]) -> Iterator[str]:
        """Yields what greedy decoding gives without timestamps, so that runtimes differ only by their weights."""
        raise NotImplementedError

    def logits(self, npz_files: Sequence[Path]) -> Iterator[Array]:
        """Each file holds the model's inputs, as a batch of one."""
        raise NotImplementedError

    def embeddings(self, texts: Sequence[str]) -> Iterator[Array]:
        raise NotImplementedError


@dataclass(frozen=True)
class ScoredModel:
    """A row of the table of scores."""

    name: str
    runtime: str
    predictor: Predictor
    size: int | None = None


@dataclass(frozen=True)
class Sample:
    row: int
    input: Any
    """What the task gives a predictor."""
    target: Any = None
    is_cut: bool = False


@dataclass(frozen=True)
class SideFiles:
    """A folder with the model's config, tokenizer and processor. Each row of the table uses the same."""

    folder: Path
    trust_remote_code: bool

    def json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).is_file() else {}

    def tokenizer(self) -> Any:
        tokenizer = behaviour.load_tokenizer(self.folder, None, trust_remote_code=self.trust_remote_code)
        if tokenizer is None:
            raise InputError("Scoring needs a tokenizer, and the source has none. Pass its base model with --base.")
        return tokenizer

    def longest_input(self) -> int:
        config = self.json("config.json")
        config = config.get("text_config") or config
        positions = config.get("max_position_embeddings") or config.get("n_positions") or MOST_TOKENS
        if str(config.get("model_type")).endswith(("roberta", "camembert", "mpnet")):
            positions -= 2  # their positions start after the padding token's
        return int(min(MOST_TOKENS, positions, self.tokenizer().model_max_length))


@dataclass(frozen=True)
class Task(ABC):
    tag: str
    """The Hub's name for the task."""
    files: SideFiles

    compares_with_trained: ClassVar[bool] = False
    """Whether the metric is agreement with the trained model, so that the samples need no answers."""

    @abstractmethod
    def samples(self, chosen: ChosenRows, scratch: Path) -> list[Sample]:
        """In a worker: raises for columns or a row that do not fit."""

    @abstractmethod
    def predict(self, predictor: Predictor, inputs: Sequence[Any]) -> Iterator[Any]: ...

    @abstractmethod
    def metrics(self, samples: Sequence[Sample], results: Sequence[Any], trained: Sequence[Any]) -> dict[str, float]:
        """In a worker: returns each metric's value, with the main one first."""

    def distances(self, samples: Sequence[Sample], results: Sequence[Any], trained: Sequence[Any]) -> list[float]:
        """In a worker: returns how far each result is from the trained model's, for a task with answers to show."""
        return []

    def answers(self, predictor: Predictor, samples: Sequence[Sample], results: Sequence[Any], title: str) -> list[str]:
        """Returns the model's answers to a few samples, for the user to read."""
        return list(map(str, results))

    def shown(self, sample: Sample) -> str:
        return str(sample.target)


def run(predictor: Predictor, predict: Callable[[], Iterator[T]], count: int, description: str) -> list[T]:
    """Returns the `count` results of one of the predictor's methods, and shows the progress."""
    if predictor.worker is None:
        return _collect(predict, count, description)
    return predictor.worker.submit(_collect, predict, count, description).watch(description, unit="sample")


def _collect(predict: Callable[[], Iterator[T]], count: int, description: str) -> list[T]:
    results = []
    with layers_step(description, unit="sample") as show:
        show(0, count)
        for result in predict():
            results.append(result)
            show(len(results), count)
    return results
