"""The example on a transformers model's card: what to load it with, and a real input for its task."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from hubtool.cards.markdown import python_string

_SENTENCES = ["The weather is lovely today.", "It is warm and sunny outside.", "He drove to the stadium."]
_AUDIO = '"speech.wav"'
_NEEDS_FFMPEG = "  # your recording; reading a file needs ffmpeg"
_YOUR_PICTURE = "  # your picture, or its URL"
_EACH_LABEL = '\n    print(guess["label"], round(guess["score"], 3))'
_WITH_TEXT = {
    "text-generation": 'print(pipe("Once upon a time", max_new_tokens=40)[0]["generated_text"])',
    "text-classification": f'for guess in pipe("What a fine day.", top_k=5):{_EACH_LABEL}',
    "token-classification": (
        'for span in pipe("Ada Lovelace was born in London."):\n'
        '    print(span["word"], span["entity_group"], round(float(span["score"]), 3))'
    ),
    "fill-mask": (
        'for guess in pipe(f"Paris is the {pipe.tokenizer.mask_token} of France."):\n'
        '    print(guess["token_str"], round(guess["score"], 3))'
    ),
}
_WITH_MEDIA = {
    "automatic-speech-recognition": f'print(pipe({_AUDIO})["text"]){_NEEDS_FFMPEG}',
    "audio-classification": f"for guess in pipe({_AUDIO}):{_NEEDS_FFMPEG}{_EACH_LABEL}",
    "image-classification": f'for guess in pipe("photo.jpg"):{_YOUR_PICTURE}{_EACH_LABEL}',
    "object-detection": f'for found in pipe("photo.jpg"):{_YOUR_PICTURE}\n    print(found["label"], found["box"])',
}
_REPLY = 'print(pipe(%s, max_new_tokens=100)[0]["generated_text"][-1]["content"])'
_CHAT = (
    'messages = [{"role": "user", "content": "Explain in two sentences why the sky is blue."}]\n' + _REPLY % "messages"
)
_CHAT_ABOUT_A_PICTURE = (
    'content = [{"type": "image", "url": "photo.jpg"}, {"type": "text", "text": "What is in this picture?"}]\n'
    'messages = [{"role": "user", "content": content}]\n' + _REPLY % "text=messages"
)
_TEXT_TO_TEXT = """\
inputs = tokenizer("The house is wonderful.", return_tensors="pt", return_token_type_ids=False)
output = model.generate(**inputs, max_new_tokens=40)
print(tokenizer.decode(output[0], skip_special_tokens=True))"""
_ANSWER = """\
inputs = tokenizer("Where was Ada born?", "Ada Lovelace was born in London.", return_tensors="pt")
output = model(**inputs)
print(tokenizer.decode(inputs.input_ids[0, output.start_logits.argmax() : output.end_logits.argmax() + 1]))"""
_VECTORS = """\
inputs = tokenizer("The weather is lovely today.", return_tensors="pt")
print(model(**inputs).last_hidden_state.shape)  # one vector for each token"""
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


def transformers_example(task: str | None, names: Collection[str], *, is_chat: bool, is_seq2seq: bool) -> Example:
    """Returns the example for a task. If no file in `names` can prepare an input, it only loads the model."""
    has_tokenizer = "tokenizer_config.json" in names or "tokenizer.json" in names
    has_processor = "preprocessor_config.json" in names or "processor_config.json" in names
    if task in _WITH_MEDIA and has_processor and (has_tokenizer or task != "automatic-speech-recognition"):
        return Example("pipeline", task, _WITH_MEDIA[task])
    if not has_tokenizer:
        return Example("model")
    if task == "image-text-to-text" and has_processor and is_chat:
        return Example("pipeline", task, _CHAT_ABOUT_A_PICTURE)
    if task == "text-generation" and is_seq2seq:
        return Example("tokenizer", code=_TEXT_TO_TEXT)
    if task == "text-generation" and is_chat:
        return Example("pipeline", task, _CHAT)
    if task in _WITH_TEXT:
        options = ', aggregation_strategy="simple"' if task == "token-classification" else ""
        return Example("pipeline", task, _WITH_TEXT[task], options)
    if task == "question-answering":
        return Example("tokenizer", code=_ANSWER)
    if task == "feature-extraction" and not (has_processor or is_seq2seq):
        return Example("tokenizer", code=_VECTORS)
    return Example("model")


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
