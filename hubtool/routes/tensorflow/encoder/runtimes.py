"""The runtimes that verification runs on an encoder, with their outputs under the reference's names."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hubtool.common.errors import CheckFailed
from hubtool.models.behaviour import LABELS, SETTINGS
from hubtool.models.running import run_model
from hubtool.models.stock import StockClass
from hubtool.routes.tensorflow.encoder.configs import bert4torch_options
from hubtool.routes.tensorflow.encoder.family import Family
from hubtool.routes.tensorflow.encoder.heads import TASKS, Task, tasks_for
from hubtool.routes.tensorflow.encoder.model import Encoder
from hubtool.routes.tensorflow.encoder.parts import ANSWER_SPAN, MASKED_LM, NEXT_SENTENCE, POOLER, Head
from hubtool.routes.tensorflow.tokenizer_check import WithShippedTokenizer, found_ids
from hubtool.runtimes.bert4torch import CONFIG, Bert4torchRuntime
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Artifact, Run, Runtime, Samples


@dataclass(frozen=True, kw_only=True)
class _InTransformers(WithShippedTokenizer):
    """One stock class. Another tool's folder may lack a head, so the artifact decides which classes run."""

    family: Family
    heads: list[Head]
    task: Task

    @property
    def title(self) -> str:
        return f"Stock transformers, as `{self.stock.name}`,"

    def applies_to(self, artifact: Artifact) -> bool:
        return self.task in tasks_for(self._heads_in(artifact))

    def stock_for(self, artifact: Artifact) -> StockClass:
        return self.stock if POOLER in self._heads_in(artifact) else replace(self.stock, may_lack=("pooler.",))

    def outputs(self, model: Any, artifact: Artifact, samples: Samples) -> Run:
        base: dict[str, Any] = {}
        model.base_model.register_forward_hook(lambda module, inputs, result: base.update(result))
        run = run_model(model, samples.inputs)
        outputs = {"last_hidden_state": np.asarray(base["last_hidden_state"])}
        if "pooler_output" in base and POOLER in self._heads_in(artifact):
            outputs["pooler_output"] = np.asarray(base["pooler_output"])
        outputs |= {head.output: _output_of(head, run.outputs) for head in self.task.heads}
        return replace(run, outputs=outputs)

    def facts(self, model: Any, config: Any, artifact: Artifact, samples: Samples) -> dict[str, Any]:
        stated = config.to_dict()
        settings = {
            "is_decoder": bool(stated.get("is_decoder")),
            "position_embedding_type": stated.get("position_embedding_type") or "absolute",
            "is_multi_label": stated.get("problem_type") == "multi_label_classification",
        }
        labels = [label for _, label in sorted(config.id2label.items())]
        return {SETTINGS: settings, LABELS: labels, **found_ids(artifact, config, samples.texts, trusted=self.trusted)}

    def _heads_in(self, artifact: Artifact) -> list[Head]:
        """Returns the heads whose tensors the artifact has. A bare encoder is saved without its prefix."""
        prefix = self.family.modules["words"].partition(".")[0]
        names = [*artifact.tensors, *(f"{prefix}.{name}" for name in artifact.tensors)]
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
class _InBert4torch(Bert4torchRuntime):
    is_the_only_runtime: bool
    trusted: bool

    def applies_to(self, artifact: Artifact) -> bool:
        return self.is_the_only_runtime or (artifact.folder / CONFIG).is_file()

    def facts(self, artifact: Artifact, samples: Samples) -> dict[str, Any]:
        """Returns the tokenizer's facts if no other runtime does. bert4torch's users load it with transformers."""
        return dict(found_ids(artifact, None, samples.texts, trusted=self.trusted)) if self.is_the_only_runtime else {}


def transformers_runtimes(family: Family, heads: list[Head], *, trusted: bool) -> list[Runtime]:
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


def bert4torch_runtime(encoder: Encoder, heads: list[Head], *, is_the_only_runtime: bool, trusted: bool) -> Runtime:
    outputs = ("last_hidden_state", *(head.output for head in heads))
    options = bert4torch_options(encoder, heads)
    return _InBert4torch(options, outputs, is_the_only_runtime=is_the_only_runtime, trusted=trusted)
