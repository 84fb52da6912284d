"""Picks the task that a model is scored on."""

from hubtool.cards.tasks import task_of
from hubtool.common.errors import InputError
from hubtool.models import sentences
from hubtool.scoring.agreement import Embeddings, Reranking
from hubtool.scoring.base import SideFiles, Task
from hubtool.scoring.classification import ImageClassification, TextClassification
from hubtool.scoring.speech import SpeechRecognition
from hubtool.scoring.text_generation import TextGeneration

# By the Hub's name for the task.
_TASKS: dict[str, type[Task]] = {
    "text-generation": TextGeneration,
    "image-text-to-text": TextGeneration,
    "automatic-speech-recognition": SpeechRecognition,
    "text-classification": TextClassification,
    "image-classification": ImageClassification,
    "feature-extraction": Embeddings,
    "text-ranking": Reranking,
}


def task_for(files: SideFiles) -> Task:
    config = files.json("config.json")
    class_name = next(iter(config.get("architectures") or ()), "")
    row = task_of(class_name, config)
    tag = row.tag if row else "image-classification" if config.get("num_classes") else None
    if tag == "text-classification" and len(config.get("id2label") or "ab") == 1:
        tag = "text-ranking"
    elif (files.folder / sentences.MODULES).is_file():
        is_reranker = files.json(sentences.SETTINGS_FILE).get("model_type") == "CrossEncoder"
        tag = tag if is_reranker and tag == "text-classification" else None if is_reranker else "feature-extraction"
    if tag not in _TASKS:
        raise InputError(
            "hubtool scores text generation, speech recognition, text and image classification, embeddings and "
            f"rerankers, and this model{f', a {class_name},' if class_name else ''} does none of those. Leave out "
            "--samples."
        )
    return _TASKS[tag](tag, files)
