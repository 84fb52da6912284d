"""The table of formats. It imports no exporter, so `--help` can read it without delay."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from hubtool.common.errors import InputError, did_you_mean


@dataclass(frozen=True, kw_only=True)
class FormatSpec:
    exporter: str
    """The subclass of `Exporter`, as `module:Class`."""
    title: str
    """The format's name on a card."""
    runtime: str
    """The library or program that runs its files."""
    suffix: str
    """What is added to the model's name, since each format gets a repo of its own."""
    weights: str
    """The pattern of its weights files' names."""
    runtime_files: tuple[str, ...] = ()
    """Other files that change what the runtime does, if they are in a release of this format."""
    machine_dependent: tuple[str, ...] = ()
    """Files whose bytes may differ between processors. A later build of the same release takes the published ones."""
    reader: str | None = None
    """For `inspect` and `diff`: the function from a weights file to its `FileContents`, as `module:function`."""
    reader_modules: tuple[str, ...] = ()
    companion: str = "*"
    """The pattern of a file that lies beside its weights, if their names alone do not tell the format."""
    load_call: str | None = None
    """The Python function that takes the release's repo or folder, where the model's own class does not."""
    template: str = "exported.md.jinja"
    quantize_help: str | None = None
    """Its usual quantization types, for `--help`."""
    extra: str | None = None
    modules: tuple[str, ...] = ()
    """What the extra installs for writing the files, by the names that they are imported under."""
    runtime_modules: tuple[str, ...] = ()
    """The same, for verifying the files."""
    programs: tuple[str, ...] = ()
    keeps_adapter: bool = False
    """Whether the release holds the adapter itself, and not the merged model."""
    is_one_file: bool = False
    """Whether one file is a whole model, which `verify` and `publish` can be given."""
    disk_ratio: int = 1
    """About how many bytes a build writes for each byte of a 16-bit source."""


DEFAULT_FORMAT = "safetensors"
# Releases are built and committed in this order.
FORMATS = {
    "safetensors": FormatSpec(
        exporter="hubtool.formats.safetensors.exporter:SafetensorsExporter",
        title="safetensors",
        runtime="transformers",
        suffix="",
        weights="model*.safetensors",
    ),
    "adapter": FormatSpec(
        exporter="hubtool.formats.adapter.exporter:AdapterExporter",
        title="PEFT adapter",
        runtime="peft",
        suffix="-lora",
        weights="adapter_model.safetensors",
        keeps_adapter=True,
        disk_ratio=0,
    ),
    "gguf": FormatSpec(
        exporter="hubtool.formats.gguf.exporter:GgufExporter",
        title="GGUF",
        runtime="llama.cpp",
        suffix="-GGUF",
        weights="*.gguf",
        reader="hubtool.formats.gguf.file:read_contents",
        reader_modules=("gguf",),
        runtime_files=("template", "system", "params"),
        machine_dependent=("imatrix.dat",),
        template="gguf.md.jinja",
        quantize_help="q4_k_m, q8_0 or another of llama.cpp's types",
        extra="gguf",
        modules=("gguf",),
        programs=("llama.cpp", "convert_hf_to_gguf.py", "Ollama"),
        is_one_file=True,
        disk_ratio=2,
    ),
    "ctranslate2": FormatSpec(
        exporter="hubtool.formats.ctranslate2.exporter:CTranslate2Exporter",
        title="CTranslate2",
        runtime="faster-whisper",
        suffix="-ct2",
        weights="model.bin",
        reader="hubtool.formats.ctranslate2.model_file:read_contents",
        companion="vocabulary.*",
        load_call="faster_whisper.WhisperModel",
        template="ctranslate2.md.jinja",
        extra="ctranslate2",
        modules=("ctranslate2", "torch", "transformers"),
        runtime_modules=("faster_whisper",),
        disk_ratio=4,
    ),
    "whisper.cpp": FormatSpec(
        exporter="hubtool.formats.whisper_cpp.exporter:WhisperCppExporter",
        title="GGML",
        runtime="whisper.cpp",
        suffix="-ggml",
        weights="ggml-*.bin",
        reader="hubtool.formats.whisper_cpp.model_file:read_contents",
        reader_modules=("gguf",),
        template="whisper_cpp.md.jinja",
        quantize_help="q8_0, q5_0 or q5_1",
        extra="whisper-cpp",
        modules=("torch", "transformers", "gguf"),
        programs=("whisper.cpp",),
        disk_ratio=2,
    ),
    "onnx": FormatSpec(
        exporter="hubtool.formats.onnx.exporter:OnnxExporter",
        title="ONNX",
        runtime="onnxruntime",
        suffix="-ONNX",
        weights="onnx/model*.onnx*",
        reader="hubtool.formats.onnx.model_file:read_contents",
        reader_modules=("onnx_ir",),
        template="onnx.md.jinja",
        quantize_help="int8",
        extra="onnx",
        modules=("torch", "onnx", "onnxscript", "onnxruntime"),
        disk_ratio=3,
    ),
    "mlx": FormatSpec(
        exporter="hubtool.formats.mlx.exporter:MlxExporter",
        title="MLX",
        runtime="mlx-lm",
        suffix="-MLX",
        weights="model*.safetensors",
        load_call="mlx_lm.load",
        template="mlx.md.jinja",
        quantize_help="4bit or 8bit",
        extra="mlx",
        modules=("mlx_lm", "torch", "transformers"),
        disk_ratio=2,
    ),
}


def format_of_file(path: Path) -> str | None:
    """Returns the format in which this file is a whole model, if there is one."""
    fitting = (
        name for name, spec in FORMATS.items() if spec.is_one_file and fnmatchcase(path.name.lower(), spec.weights)
    )
    return next(fitting, None) if path.is_file() else None


def formats_in(listed: str) -> list[str]:
    """Returns the formats of a list with commas, in the table's order. Raises if one is not known."""
    names = listed.split(",")
    for name in names:
        if name not in FORMATS:
            hint = did_you_mean(name, FORMATS)
            raise InputError(f"There is no format '{name}'.{hint} The formats are {', '.join(FORMATS)}.")
    return [name for name in FORMATS if name in names]


def with_suffix(name: str, format: str, formats: Sequence[str]) -> str:
    """Returns the name of one of a model's releases. A suffix is not doubled, unless two would then share a name."""
    suffix = FORMATS[format].suffix
    is_name_taken = any(other != format and name.endswith(FORMATS[other].suffix) for other in formats)
    return name if name.endswith(suffix) and not is_name_taken else name + suffix


def place_of(place: str, format: str, formats: Sequence[str]) -> str:
    """Returns a release's repo or folder, given the one that the user named. A single release goes exactly there."""
    return place if len(formats) == 1 else with_suffix(place, format, formats)
