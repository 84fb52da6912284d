"""The loaders that the gate runs on an encoder, with their outputs under the reference's names."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hubtool.gate.base import Candidate, Loader, Run, Trial
from hubtool.loaders.bert4torch import CONFIG, Bert4torchLoader
from hubtool.models.behaviour import LABELS, SETTINGS
from hubtool.models.running import run_model
from hubtool.models.stock import StockClass
from hubtool.routes.tensorflow.encoder.configs import bert4torch_options
from hubtool.routes.tensorflow.encoder.family import Family
from hubtool.routes.tensorflow.encoder.heads import TASKS, Task, tasks_for
from hubtool.routes.tensorflow.encoder.model import Encoder
from hubtool.routes.tensorflow.encoder.parts import ANSWER_SPAN, MASKED_LM, NEXT_SENTENCE, POOLER, Head
from hubtool.routes.tensorflow.tokenizer_check import WithShippedTokenizer, found_ids
from hubtool.runtime.errors import CheckFailed
from hubtool.tensors.lazy import Array


@dataclass(frozen=True, kw_only=True)
class _InTransformers(WithShippedTokenizer):
    """One stock class. Another tool's folder may lack a head, so the candidate decides which classes run."""

    family: Family
    heads: list[Head]
    task: Task

    @property
    def title(self) -> str:
        return f"Stock transformers, as `{self.stock.name}`,"

    def applies_to(self, candidate: Candidate) -> bool:
        return self.task in tasks_for(self._heads_in(candidate))

    def stock_for(self, candidate: Candidate) -> StockClass:
        return self.stock if POOLER in self._heads_in(candidate) else replace(self.stock, may_lack=("pooler.",))

    def outputs(self, model: Any, candidate: Candidate, trial: Trial) -> Run:
        base: dict[str, Any] = {}
        model.base_model.register_forward_hook(lambda module, inputs, result: base.update(result))
        run = run_model(model, trial.inputs)
        outputs = {"last_hidden_state": np.asarray(base["last_hidden_state"])}
        if "pooler_output" in base and POOLER in self._heads_in(candidate):
            outputs["pooler_output"] = np.asarray(base["pooler_output"])
        outputs |= {head.output: _output_of(head, run.outputs) for head in self.task.heads}
        return replace(run, outputs=outputs)

    def facts(self, model: Any, config: Any, candidate: Candidate, trial: Trial) -> dict[str, Any]:
        stated = config.to_dict()
        settings = {
            "is_decoder": bool(stated.get("is_decoder")),
            "position_embedding_type": stated.get("position_embedding_type") or "absolute",
            "is_multi_label": stated.get("problem_type") == "multi_label_classification",
        }
        labels = [label for _, label in sorted(config.id2label.items())]
        return {SETTINGS: settings, LABELS: labels, **found_ids(candidate, config, trial.texts, trusted=self.trusted)}

    def _heads_in(self, candidate: Candidate) -> list[Head]:
        """Returns the heads whose tensors the candidate has. A bare encoder is saved without its prefix."""
        prefix = self.family.modules["words"].partition(".")[0]
        names = [*candidate.tensors, *(f"{prefix}.{name}" for name in candidate.tensors)]
        modules = {head.output: tuple(f"{self.family.modules[part]}." for part in head.parts) for head in self.heads}
        return [head for head in self.heads if any(name.startswith(modules[head.output]) for name in names)]


def _output_of(head: Head, outputs: dict[str, Array]) -> Array:
    if head == ANSWER_SPAN:
        return np.stack([outputs["start_logits"], outputs["end_logits"]], axis=-1)
    if "logits" in outputs:
        return outputs["logits"]
    if head == MASKED_LM:
        return outputs["prediction_logits"]
    if head == NEXT_SENTENCE:
        return outputs["sop_logits" if "sop_logits" in outputs else "seq_relationship_logits"]
    raise CheckFailed(f"The stock class does not give {head.output}.")


@dataclass(frozen=True, kw_only=True)
class _InBert4torch(Bert4torchLoader):
    is_the_only_loader: bool
    trusted: bool

    def applies_to(self, candidate: Candidate) -> bool:
        return self.is_the_only_loader or (candidate.folder / CONFIG).is_file()

    def facts(self, candidate: Candidate, trial: Trial) -> dict[str, Any]:
        """Returns the tokenizer's facts if no other loader does. bert4torch's users load it with transformers."""
        return dict(found_ids(candidate, None, trial.texts, trusted=self.trusted)) if self.is_the_only_loader else {}


def transformers_loaders(family: Family, heads: list[Head], *, trusted: bool) -> list[Loader]:
    assert family.transformers
    of_other_classes = tuple(family.modules[part] for head in family.heads for part in head.parts)
    return [
        _InTransformers(
            StockClass(family.transformers.class_prefix + task.suffix),
            may_ignore=("position_ids", *of_other_classes),
            trusted=trusted,
            family=family,
            heads=heads,
            task=task,
        )
        for task in TASKS
    ]


def bert4torch_loader(encoder: Encoder, heads: list[Head], *, is_the_only_loader: bool, trusted: bool) -> Loader:
    outputs = ("last_hidden_state", *(head.output for head in heads))
    options = bert4torch_options(encoder, heads)
    return _InBert4torch(options, outputs, is_the_only_loader=is_the_only_loader, trusted=trusted)
