"""The table of tasks: the classes of each, its `pipeline_tag`, and the code on the card that runs it."""

import re
from dataclasses import dataclass
from typing import Any

_FFMPEG = "  # your recording; reading a file needs ffmpeg"
_PICTURE = "  # your picture, or its URL"
_EACH_LABEL = '\n    print(guess["label"], round(guess["score"], 3))'
_EACH_BOX = '\n    print(found["label"], found["box"])'
_CANDIDATES = 'candidate_labels=["a cat", "a dog"]'
_ANSWER = """\
inputs = tokenizer("Where was Ada born?", "Ada Lovelace was born in London.", return_tensors="pt")
output = model(**inputs)
print(tokenizer.decode(inputs.input_ids[0, output.start_logits.argmax() : output.end_logits.argmax() + 1]))"""
_VECTORS = """\
inputs = tokenizer("The weather is lovely today.", return_tensors="pt")
print(model(**inputs).last_hidden_state.shape)  # one vector for each token"""


@dataclass(frozen=True)
class Task:
    tag: str
    classes: str
    """A pattern for the end of a class's name."""
    code: str = ""
    needs: tuple[str, ...] = ("tokenizer",)
    """What must be in the release for the code to run: a tokenizer, a processor, or both."""
    config_keys: tuple[str, ...] = ()
    """If there are any, the model's config must have one of them."""
    purpose: str = ""
    """How the card says what the model is for, where the tag does not."""
    is_pipeline: bool = True
    options: str = ""


_PROCESSOR, _BOTH = ("processor",), ("tokenizer", "processor")
_OF_SOUND = ("num_mel_bins", "conv_dim")
_GENERATES = "ForCausalLM|LMHeadModel|ForConditionalGeneration|MarianMTModel"
_TRANSCRIBE = f'print(pipe("speech.wav")["text"]){_FFMPEG}'
_LABEL_A_SOUND = f'for guess in pipe("speech.wav"):{_FFMPEG}{_EACH_LABEL}'
# The first that fits is the model's.
TASKS = (
    Task(
        "text-to-speech",
        "^VitsModel|^BarkModel|WithHifiGan",
        'speech = pipe("The weather is lovely today.")\nprint(speech["audio"].shape, speech["sampling_rate"])',
    ),
    Task("text-to-speech", "ForTextToSpeech|FastSpeech2ConformerModel"),  # these need a vocoder or a voice as well
    Task("text-to-audio", r"^Musicgen\w+"),
    Task("image-text-to-text", _GENERATES, config_keys=("vision_config",), purpose="questions about pictures"),
    Task("image-to-text", "VisionEncoderDecoderModel", purpose="turning pictures into text"),
    Task("automatic-speech-recognition", _GENERATES, _TRANSCRIBE, _BOTH, _OF_SOUND),
    Task("automatic-speech-recognition", "ForCTC|ForSpeechToText|SpeechEncoderDecoderModel", _TRANSCRIBE, _BOTH),
    Task(
        "text-generation",
        f"{_GENERATES}|^EncoderDecoderModel",
        'print(pipe("Once upon a time", max_new_tokens=40)[0]["generated_text"])',
    ),
    Task(
        "fill-mask",
        "ForMaskedLM",
        'for guess in pipe(f"Paris is the {pipe.tokenizer.mask_token} of France."):\n'
        '    print(guess["token_str"], round(guess["score"], 3))',
        purpose="filling in masked words",
    ),
    Task("audio-classification", "ForSequenceClassification", _LABEL_A_SOUND, _PROCESSOR, _OF_SOUND),
    Task("audio-classification", "ForAudioClassification", _LABEL_A_SOUND, _PROCESSOR),
    Task(
        "text-classification",
        "ForSequenceClassification",
        f'for guess in pipe("What a fine day.", top_k=5):{_EACH_LABEL}',
    ),
    Task(
        "token-classification",
        "ForTokenClassification",
        'for span in pipe("Ada Lovelace was born in London."):\n'
        '    print(span["word"], span["entity_group"], round(float(span["score"]), 3))',
        options=', aggregation_strategy="simple"',
    ),
    Task("question-answering", "ForQuestionAnswering", _ANSWER, is_pipeline=False),
    Task(
        "image-classification",
        "ForImageClassification(WithTeacher)?",
        f'for guess in pipe("photo.jpg"):{_PICTURE}{_EACH_LABEL}',
        _PROCESSOR,
    ),
    Task(
        "video-classification",
        "ForVideoClassification",
        f'for guess in pipe("clip.mp4"):  # your video; reading a file needs av and torchcodec{_EACH_LABEL}',
        _PROCESSOR,
    ),
    Task(
        "zero-shot-object-detection",
        "ForObjectDetection",
        f'for found in pipe("photo.jpg", {_CANDIDATES}):{_PICTURE}{_EACH_BOX}',
        _BOTH,
        ("text_config",),
    ),
    Task("object-detection", "ForObjectDetection", f'for found in pipe("photo.jpg"):{_PICTURE}{_EACH_BOX}', _PROCESSOR),
    Task(
        "image-segmentation",
        "For(Semantic|Instance|Universal)?Segmentation",
        f'for segment in pipe("photo.jpg"):{_PICTURE}\n    print(segment["label"], segment["mask"].size)',
        _PROCESSOR,
    ),
    Task(
        "depth-estimation", "ForDepthEstimation", f'pipe("photo.jpg")["depth"].save("depth.png"){_PICTURE}', _PROCESSOR
    ),
    Task(
        "zero-shot-image-classification",
        "(CLIP|Clip2|Siglip2?|Align|Blip)Model",
        f'for guess in pipe("photo.jpg", {_CANDIDATES}):{_PICTURE}{_EACH_LABEL}',
        _BOTH,
        ("vision_config",),
    ),
    Task("time-series-forecasting", "ForPrediction"),
    Task("feature-extraction", "Model", _VECTORS, is_pipeline=False),
)


def task_of(class_name: str, config: dict[str, Any]) -> Task | None:
    for task in TASKS:
        has_key = not task.config_keys or any(key in config for key in task.config_keys)
        if has_key and re.search(f"({task.classes})$", class_name):
            return task
    return None


def purpose_of(tag: str) -> str:
    return next((task.purpose for task in TASKS if task.tag == tag and task.purpose), tag.replace("-", " "))
