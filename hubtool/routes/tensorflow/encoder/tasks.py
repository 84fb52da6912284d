"""transformers' classes for an encoder, by the heads that they compute."""

from typing import NamedTuple

from hubtool.routes.tensorflow.encoder.parts import (
    ANSWER_SPAN,
    CLASSIFIER,
    DISCRIMINATOR,
    MASKED_LM,
    NEXT_SENTENCE,
    POOLER,
    Head,
)


class Task(NamedTuple):
    suffix: str
    """Of the class's name."""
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
    """Those that together give every head. The first is the release's own."""
    chosen: list[Task] = []
    wanted = heads
    for task in TASKS:
        if all(head in heads for head in task.heads) and (not chosen or any(map(task.gives, wanted))):
            chosen.append(task)
            wanted = [head for head in wanted if not task.gives(head)]
    return chosen
