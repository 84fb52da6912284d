"""Tells, by its name, whether a file holds weights and whether a loader would read it."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

from hubtool.checkpoints.weights import is_loaded_as_weights
from hubtool.release.formats import DEFAULT_FORMAT, FORMATS

_SETTINGS = re.compile(
    r"""(generation_|tokenizer_|\w*processor_|bert4torch_|quantize_|hf_quant_|sentence_\w+_)?config\.json
    |config_sentence_transformers\.json|modules\.json
    |chat_template\.(jinja|json)|additional_chat_templates/[^/]+
    |(tokenizer|special_tokens_map|added_tokens|normalizer|tekken|vocab|vocabulary)\.json
    |(vocab|vocabulary|merges)\.txt|(tokenizer|spiece|spm|sentencepiece\.bpe)\.model""",
    re.X,
)
_MODEL_FOR_A_RUNTIME = re.compile(
    r""".*\.(gguf|ggml|llamafile|onnx|onnx[._]data(_\d+)?|ort|tflite|litertlm|mlmodel|engine|pte|keras|rknn|nemo)
    |.*\.(mlpackage|mlmodelc)/.*|(.*/)?saved_model\.pb
    |(.*/)?(model|weights|ggml|openvino|consolidated|(tf|flax|rust|pytorch)_model)[^/]*\.(bin|safetensors|h5|msgpack|ot|pth?|npz)""",
    re.X,
)
_OF_A_CHECKPOINT = re.compile(r"(checkpoint|epoch|step|global_step)[_-]?\d+/[^/]*\.(safetensors|bin|pth?)$")
_OTHER_WEIGHTS = re.compile(
    r".*\.(gguf|ggml|llamafile|onnx|onnx_data|ort|safetensors|bin|pt|pth|ckpt|h5|keras|msgpack|ot|tflite|mlmodel|engine|distcp|tar|data-\d+-of-\d+)"
)

STATE_NAME = "trainer_state.json"
PROCESSOR_CONFIGS = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
LICENSE_FILE = re.compile(r"(LICENSE([-_](MODEL|CODE|WEIGHTS|APACHE|MIT))?|NOTICE|USE_POLICY)(\.(txt|md|pdf))?")


def is_loaded_as_settings(name: str) -> bool:
    """Returns whether a stock loader reads this file as a config, tokenizer or template, perhaps instead of ours."""
    return bool(_SETTINGS.fullmatch(name))


def is_read_by_runtime(name: str, format: str) -> bool:
    """Returns whether some runtime would take the file for the model. Most look in every folder."""
    if _OF_A_CHECKPOINT.match(name):
        return False
    spec = FORMATS.get(format, FORMATS[DEFAULT_FORMAT])
    is_of_format = name.lower() in spec.runtime_files or fnmatchcase(name.lower(), spec.weights)
    return is_of_format or bool(_MODEL_FOR_A_RUNTIME.fullmatch(name.lower()))


def is_loaded(name: str, format: str = DEFAULT_FORMAT) -> bool:
    """Returns whether a stock loader or a runtime reads this file, in a release of this format."""
    return is_loaded_as_weights(name) or is_loaded_as_settings(name) or is_read_by_runtime(name, format)


def holds_weights(name: str) -> bool:
    """Returns whether the name is that of a weights file, in any format and any folder."""
    is_of_a_format = any(fnmatchcase(name.lower(), spec.weights) for spec in FORMATS.values())
    return (is_of_a_format or bool(_OTHER_WEIGHTS.fullmatch(name.lower()))) and not name.endswith("training_args.bin")


def reason_for(name: str, included: Collection[str], format: str) -> str:
    """Returns why a file is in a release, whose recipe `included` some."""
    reasons = (
        (name in included, "you included it"),
        (name.startswith("adapter/"), "you asked for the adapter"),
        (name == "README.md", "the model card"),
        (name == "hubtool.json", "the manifest, for checking the release"),
        (LICENSE_FILE.fullmatch(name), "the licence goes with the weights"),
        (name.endswith(".py"), "code that auto_map names or imports"),
        (holds_weights(name) or name.endswith(".index.json"), "the weights"),
        (format in FORMATS and name in FORMATS[format].machine_dependent, "a rebuild needs it for the same bytes"),
        (format in FORMATS and FORMATS[format].extra, "the runtime reads it"),
        (name.endswith("processor_config.json"), "the processor reads it"),
        (
            name == "modules.json"
            or (name.endswith("config.json") and "tokenizer" not in name)
            or name.startswith("config"),
            "the model's class reads it",
        ),
    )
    return next((reason for applies, reason in reasons if applies), "the tokenizer reads it")
