"""The example on a transformers model's card: what to load it with, and a real input for its task."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from hubtool.cards.markdown import python_string
from hubtool.cards.tasks import Task

_SENTENCES = ["The weather is lovely today.", "It is warm and sunny outside.", "He drove to the stadium."]
_REPLY = 'print(pipe(%s, max_new_tokens=100)[0]["generated_text"][-1]["content"])'
_CHAT = (
    'messages = [{"role": "user", "content": "Explain in two sentences why the sky is blue."}]\n' + _REPLY % "messages"
)
_CHAT_ABOUT_A_PICTURE = (
    'content = [{"type": "image", "url": "photo.jpg"}, {"type": "text", "text": "What is in this picture?"}]\n'
    'messages = [{"role": "user", "content": content}]\n' + _REPLY % "text=messages"
)
_CHAT_IN_PARTS = (
    'content = [{"type": "text", "text": "Explain in two sentences why the sky is blue."}]\n'
    'messages = [{"role": "user", "content": content}]\n' + _REPLY % "text=messages"
)
_TEXT_TO_TEXT = """\
inputs = tokenizer("The house is wonderful.", return_tensors="pt", return_token_type_ids=False)
output = model.generate(**inputs, max_new_tokens=40)
print(tokenizer.decode(output[0], skip_special_tokens=True))"""
_SIMILARITY = "embeddings = model.encode(sentences)\nprint(model.similarity(embeddings, embeddings))"
_SEARCH = """\
query, documents = model.encode_query(sentences[0]), model.encode_document(sentences[1:])  # each with its prompt
print(model.similarity(query, documents))"""


@dataclass(frozen=True)
class Example:
    kind: Literal["pipeline", "sentence-transformers", "tokenizer", "model"]
    task: str = ""
    """The pipeline's task, or the class of sentence-transformers."""
    code: str = ""
    options: str = ""


def transformers_example(
    task: Task | None, names: Collection[str], *, is_chat: bool, is_seq2seq: bool, with_picture: bool
) -> Example:
    """Returns the example for a task. If no file in `names` can prepare an input, it only loads the model."""
    has = {
        "tokenizer": "tokenizer_config.json" in names or "tokenizer.json" in names,
        "processor": "preprocessor_config.json" in names or "processor_config.json" in names,
    }
    if task is None or not all(has[need] for need in task.needs):
        return Example("model")
    if task.tag == "image-text-to-text" and has["processor"] and is_chat:
        return Example("pipeline", task.tag, _CHAT_ABOUT_A_PICTURE if with_picture else _CHAT_IN_PARTS)
    if task.tag == "text-generation" and is_seq2seq:
        return Example("tokenizer", code=_TEXT_TO_TEXT)
    if task.tag == "text-generation" and is_chat:
        return Example("pipeline", task.tag, _CHAT)
    if not task.code or (task.tag == "feature-extraction" and (has["processor"] or is_seq2seq)):
        return Example("model")
    if task.is_pipeline:
        return Example("pipeline", task.tag, task.code, task.options)
    return Example("tokenizer", code=task.code)


def sentence_example(class_name: str, widget: Any, *, is_for_search: bool) -> Example:
    """Returns a sentence-transformers example. It prefers the training sentences in the README's `widget`."""
    try:
        sentences = [widget[0]["source_sentence"], *widget[0]["sentences"][:2]]
    except (LookupError, TypeError):
        sentences = _SENTENCES
    if not all(isinstance(sentence, str) and len(sentence) < 200 for sentence in sentences):
        sentences = _SENTENCES
    listed = "sentences = [\n" + "".join(f"    {python_string(sentence)},\n" for sentence in sentences) + "]\n"
    if class_name == "CrossEncoder":
        return Example("sentence-transformers", class_name, listed + "print(model.rank(sentences[0], sentences[1:]))")
    code = _SEARCH if is_for_search else _SIMILARITY
    return Example("sentence-transformers", class_name, listed + code)
