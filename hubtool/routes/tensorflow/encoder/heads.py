"""An encoder's heads: the classes of transformers that compute them, and the labels of a classifier."""

from typing import NamedTuple

from hubtool.common.errors import InputError
from hubtool.common.progress import log
from hubtool.routes.tensorflow.encoder.family import Family
from hubtool.routes.tensorflow.encoder.parts import (
    ANSWER_SPAN,
    CLASSIFIER,
    DISCRIMINATOR,
    MASKED_LM,
    NEXT_SENTENCE,
    POOLER,
    Head,
)
from hubtool.routes.tensorflow.source import TfSource


class Task(NamedTuple):
    suffix: str
    """The end of the class's name."""
    heads: tuple[Head, ...]
    auto_class: str
    pipeline_tag: str

    def gives(self, head: Head) -> bool:
        if head == POOLER:
            return not self.heads or any(own.reads_pooler for own in self.heads)
        return head in self.heads


TASKS = (
    Task("ForSequenceClassification", (CLASSIFIER,), "AutoModelForSequenceClassification", "text-classification"),
    Task("ForQuestionAnswering", (ANSWER_SPAN,), "AutoModelForQuestionAnswering", "question-answering"),
    Task("ForPreTraining", (DISCRIMINATOR,), "AutoModelForPreTraining", "feature-extraction"),
    Task("ForPreTraining", (MASKED_LM, NEXT_SENTENCE), "AutoModelForMaskedLM", "fill-mask"),
    Task("ForMaskedLM", (MASKED_LM,), "AutoModelForMaskedLM", "fill-mask"),
    Task("ForNextSentencePrediction", (NEXT_SENTENCE,), "AutoModel", "feature-extraction"),
    Task("Model", (), "AutoModel", "feature-extraction"),
)


def tasks_for(heads: list[Head]) -> list[Task]:
    """Returns the tasks that together compute every head. The first is the release's own."""
    chosen: list[Task] = []
    wanted = heads
    for task in TASKS:
        if all(head in heads for head in task.heads) and (not chosen or any(map(task.gives, wanted))):
            chosen.append(task)
            wanted = [head for head in wanted if not task.gives(head)]
    return chosen


def refuse_token_classifier(source: TfSource, family: Family) -> None:
    """Refuses a token tagger. Its head has a classifier's name, but Adam has no state for its untrained pooler."""
    encoder, pooler = (family.variables[part].format(0) + "/kernel/adam_m" for part in ("output", "pooler"))
    if source.has(encoder) and not source.has(pooler):
        raise InputError(
            f"{source.checkpoint.prefix} has optimizer state for its layers but not for its pooler, so its head is not "
            "run_classifier's, and probably tags each token. Remove the head's variables to release the encoder alone."
        )


def class_names(source: TfSource, classes: int | None) -> list[str] | None:
    given = source.recipe.labels
    if classes is None:
        if given:
            raise InputError(
                f"labels names a classifier's classes, and {source.checkpoint.prefix} has none. Remove it."
            )
        return None
    stated = _in_config(source, classes) or [f"LABEL_{index}" for index in range(classes)]
    if given and are_named(stated) and stated != given:
        raise InputError(
            f"labels is {given}, but id2label in {source.origin('id2label')} gives {stated}. Remove the wrong one."
        )
    labels = given or stated
    if len(labels) != classes or len(set(labels)) != classes:
        raise InputError(
            f"There are {len(set(labels))} different labels in {len(labels)}, but {source.checkpoint.prefix} has "
            f"{classes} classes. Give one for each, in the order of the training script's get_labels()."
        )
    if not are_named(labels):
        log.warning(f"The {classes} classes have no names. Give them, in their order, with --set labels=NAME,NAME,...")
    return labels


def are_named(labels: list[str] | None) -> bool:
    return any(label != f"LABEL_{index}" for index, label in enumerate(labels or ()))


def _in_config(source: TfSource, classes: int) -> list[str] | None:
    if (by_id := source.config.get("id2label")) is None:
        return None
    if not isinstance(by_id, dict) or by_id.keys() != {str(index) for index in range(classes)}:
        raise InputError(
            f"id2label in {source.origin('id2label')} must name each class from 0 to {classes - 1}. Correct it."
        )
    return [str(by_id[str(index)]) for index in range(classes)]
