"""Scores a model's releases on the user's samples. The base and the trained model run once for all formats."""

import math
import tempfile
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError
from hubtool.common.files import write_files
from hubtool.common.progress import log, step, user_agrees
from hubtool.common.workers import TORCH, FrameworkError
from hubtool.formats.base import Exporter
from hubtool.formats.files import StoredFiles
from hubtool.release.scores import (
    BASE,
    RELEASE,
    TRAINED,
    DifferingAnswer,
    Evaluation,
    SamplesUsed,
    Score,
    has_no_gain,
    with_shares_of_gain,
)
from hubtool.routes.base import ConvertedModel, Route
from hubtool.runtimes.transformers import TransformersRuntime
from hubtool.scoring.base import ScoredModel, SideFiles, run
from hubtool.scoring.in_torch import InTorch, main_runtime
from hubtool.scoring.rows import ChosenRows
from hubtool.scoring.table import task_for
from hubtool.verification.base import Artifact, NoBaseModel

_ANSWERS_SHOWN = 3
_NO_GAIN = (
    "On these samples, the trained model scores no better than its base. The base may be the wrong one (--base), the "
    "chat template or the prompts may differ from those in training, or the model may be overfitted (try an earlier "
    "checkpoint)."
)


class ModelScorer:
    """Making one checks the samples, so that bad ones are refused before any work."""

    def __init__(
        self, route: Route, model: ConvertedModel, chosen: ChosenRows, scratch: Path, *, has_source: bool = True
    ) -> None:
        self._route, self._model, self._has_source = route, model, has_source
        folder = Path(tempfile.mkdtemp(dir=scratch))
        write_files(folder, model.files)
        self._converted = Artifact(folder, model.tensors)
        in_transformers = [runtime for runtime in model.runtimes if isinstance(runtime, TransformersRuntime)]
        self._files = SideFiles(folder, any(each.runs_tokenizer_code(self._converted) for each in in_transformers))
        self._task = task_for(self._files)
        if self._task.compares_with_trained and not has_source:
            raise InputError("This model is scored by its agreement with the trained one. Pass that with --source.")
        with step("Preparing the samples"):
            self._samples = TORCH.call(self._task.samples, chosen, Path(tempfile.mkdtemp(dir=scratch)))
        cut = len({sample.row for sample in self._samples if sample.is_cut})
        self._used = SamplesUsed(self._task.tag, len(chosen.rows), cut, chosen.sha256, chosen.dataset)
        self._trained_answers: dict[int, str] = {}

    def score(self, exporter: Exporter, stored: StoredFiles, of_kept_files: Sequence[Score] = ()) -> Evaluation:
        scores, answers = list(self._scores_of_source), list[DifferingAnswer]()
        of_files = list(of_kept_files)
        for model in exporter.scored_models(stored, self._files):
            results = self._results(model)
            of_files += self._scores(model, results)
            answers += self._differing_answers(model, results)
        scores += sorted(of_files, key=lambda score: score.size or 0, reverse=True)
        return Evaluation(samples=self._used, scores=with_shares_of_gain(scores), differing_answers=answers)

    @cached_property
    def _scores_of_source(self) -> list[Score]:
        if not self._has_source:
            return []
        of_trained = self._scores(self._trained, self._trained_results)
        if self._model.base_loader is None:
            return of_trained
        try:
            base = ScoredModel(
                BASE, "transformers", InTorch(self._model.base_loader(), self._model.tensors, self._files)
            )
            return [*self._scores(base, self._results(base)), *of_trained]
        except NoBaseModel as cause:
            log.info(f"The base gets no score, since {cause}")
            return of_trained

    @cached_property
    def _trained(self) -> ScoredModel:
        model = self._model
        if model.is_merged_into_original and (as_trained := next(self._route.variants(), None)):
            model = as_trained.converted
        # A model from TensorFlow or timm is run as it was converted, in float32, which verification has compared.
        library, load = model.reference.loader() or main_runtime(model.runtimes, self._converted)
        return ScoredModel(TRAINED, library, InTorch(load, model.tensors, self._files))

    @cached_property
    def _trained_results(self) -> list[Any]:
        return self._results(self._trained) if self._has_source else []

    def _results(self, model: ScoredModel) -> list[Any]:
        predict = partial(self._task.predict, model.predictor, [sample.input for sample in self._samples])
        try:
            return run(model.predictor, predict, len(self._samples), f"Scoring {_title(model)}")
        except FrameworkError as error:
            raise InputError(
                f"The samples could not be run on {_title(model)}: {error}. Leave out --samples."
            ) from None

    def _scores(self, model: ScoredModel, results: list[Any]) -> list[Score]:
        metrics = TORCH.call(self._task.metrics, self._samples, results, self._trained_results)
        if not all(map(math.isfinite, metrics.values())):
            raise InputError(f"On these samples, {_title(model)} gives NaN or infinity. Check the checkpoint.")
        return [Score(model.name, metric, value, model.runtime, model.size) for metric, value in metrics.items()]

    def _differing_answers(self, model: ScoredModel, results: list[Any]) -> list[DifferingAnswer]:
        if not self._has_source:
            return []
        distances = TORCH.call(self._task.distances, self._samples, results, self._trained_results)
        differing = [index for index, distance in enumerate(distances) if distance]
        furthest = sorted(differing, key=distances.__getitem__, reverse=True)[:_ANSWERS_SHOWN]
        new = [index for index in furthest if index not in self._trained_answers]
        self._trained_answers |= self._answers(self._trained, self._trained_results, new)
        return [
            DifferingAnswer(
                model=model.name,
                runtime=model.runtime,
                row=self._samples[index].row,
                sample=self._task.shown(self._samples[index]),
                trained_answer=self._trained_answers[index],
                answer=answer,
            )
            for index, answer in self._answers(model, results, furthest).items()
        ]

    def _answers(self, model: ScoredModel, results: list[Any], indices: list[int]) -> dict[int, str]:
        if not indices:
            return {}
        samples, own = [self._samples[index] for index in indices], [results[index] for index in indices]
        answers = self._task.answers(model.predictor, samples, own, _title(model))
        return dict(zip(indices, map(str.strip, answers), strict=True))


def _title(model: ScoredModel) -> str:
    titles = {BASE: "the base model", TRAINED: "the trained model", RELEASE: f"the release in {model.runtime}"}
    return titles.get(model.name, model.name)


def warn_if_no_gain(evaluation: Evaluation | None) -> None:
    if evaluation and has_no_gain(evaluation.scores):
        log.warning(_NO_GAIN)


def confirm_if_no_gain(evaluation: Evaluation | None) -> None:
    """Raises if the model is no better than its base, and the user at a terminal does not want it published."""
    if evaluation and has_no_gain(evaluation.scores):
        first = [score for score in evaluation.scores if score.metric == evaluation.scores[0].metric]
        figures = (
            f"The {first[0].metric} is {first[0].value:.3f} for the base, and {first[1].value:.3f} after training."
        )
        if not user_agrees(figures, "Publish it anyway?"):
            raise InputError("Nothing was published. To publish it as it is, add --yes.")
