"""What is timed: for each job, the command of each contender."""

import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import checkpoints, gguf_job, inputs
from benchmarks.measure import EMPTY_CACHE, Command, run_once
from hubtool.common.files import sha256_of
from hubtool.release.file_kinds import holds_weights
from hubtool.release.formats import FORMATS

OUT = inputs.FOLDER / "work" / "out"
HUBTOOL = Path(sys.executable).with_name("hubtool")
_HERE = Path(__file__).parent


def _script(name: str, *arguments: str | Path) -> Command:
    return [sys.executable, "-P", _HERE / f"{name}.py", *arguments, OUT]


def usual_merge(adapter: Path, model_class: str = "AutoModelForCausalLM") -> Command:
    return _script("usual/merge", model_class, adapter)


def converting(*arguments: str | Path, is_first_build: bool = True) -> dict[str, Command]:
    """A first build hashes its base. A later one finds the hashes in hubtool's cache."""
    cache = ["env", f"HUBTOOL_CACHE={OUT.parent / EMPTY_CACHE}"] if is_first_build else []
    verified = [*cache, HUBTOOL, "convert", *arguments, "--out", OUT]
    return {"hubtool": [*verified, "--verify", "none"], "verified": verified}


def _whisper() -> dict[str, Command]:
    adapter, base = inputs.whisper()
    script = usual_merge(adapter, "WhisperForConditionalGeneration")
    return converting(adapter, is_first_build=False) | {"script": script, "floor": _script("floor", base)}


def _t5() -> dict[str, Command]:
    source = inputs.t5()
    return converting("t5-pegasus-base", "--source", source) | {
        "script": _script("usual/t5", source / "model.ckpt"),
        "floor": _script("floor", source),
    }


def _text() -> dict[str, Command]:
    release, text = inputs.resnet()
    return {
        "hubtool": [HUBTOOL, "export", release, "--format", "text", "--out", OUT],
        "script": _script("usual/text", release / "model.safetensors"),
        "floor": _script("floor", text),
    }


def _llama(size: str) -> dict[str, Command]:
    adapter, base = inputs.llama(size)
    commands = converting(adapter) | {"floor": _script("floor", base)}
    return commands if size == "7B" else commands | {"script": usual_merge(adapter)}  # it holds the whole model


def _formats() -> dict[str, Command]:
    """One build of three formats. Its peer is three builds, which must give the same weights."""
    adapter, _ = inputs.whisper()
    formats, convert = ("safetensors", "adapter", "ctranslate2"), [HUBTOOL, "convert", adapter, "--format"]
    together = [*convert, ",".join(formats), "--out", OUT / "model"]
    each = [shlex.join(map(str, [*convert, name, "--out", OUT / f"model{FORMATS[name].suffix}"])) for name in formats]
    commands = {"verified": together, "script": ["sh", "-c", " && ".join(each)]}
    hashes = []
    for command in commands.values():
        run_once(command, OUT)
        hashes.append({path: sha256_of(path) for path in OUT.rglob("*") if holds_weights(path.name)})
    if hashes[0] != hashes[1] or len(hashes[0]) != len(formats):
        raise SystemExit("One build of three formats gives other weights than three builds.")
    return commands


def _qlora() -> dict[str, Command]:
    adapter, base = inputs.llama("5 GB")
    commands = converting(adapter, "--base-quantization", "nf4")
    return commands | {"script": _script("usual/qlora", adapter), "floor": _script("floor", base)}


def _fp8() -> dict[str, Command]:
    adapter, base = inputs.llama_in_fp8()
    return converting(adapter) | {"script": _script("usual/fp8", adapter), "floor": _script("floor", base)}


def _experts() -> dict[str, Command]:
    adapter, base = inputs.mixture_of_experts()
    return {
        "verified": converting(adapter)["verified"],
        "script": usual_merge(adapter),
        "floor": _script("floor", base),
    }


def _full(kind: str) -> dict[str, Command]:
    source, weights = checkpoints.full_checkpoint(kind)
    if kind == "ranks":
        return converting(source) | {"script": _script("usual/ranks", source), "floor": _script("floor", weights)}
    script = _script("usual/full", kind, source, checkpoints.deepspeed())
    return converting(source) | {"script": script, "floor": _script("floor", weights)}


def _gguf(types: str) -> dict[str, Command]:
    adapter, base = gguf_job.llama("5 GB")
    commands = converting(adapter, "--base", base, "--format", "gguf", "--quantize", types)
    if types != "q8_0":
        return {
            "verified": commands["verified"],
            "script": _script("usual/quantized", adapter, base),
            "floor": _script("floor", base),
        }
    gguf_job.require_same_bytes(
        commands["hubtool"], [HUBTOOL, "reproduce", OUT, "--source", adapter, "--base", base], OUT
    )
    return commands | {"floor": _script("floor", base)}


def _scored(count: int, *, has_peer: bool) -> dict[str, Command]:
    adapter, base = gguf_job.llama("5 GB")
    samples = gguf_job.samples(base, count)
    commands = converting(adapter, "--base", base, "--samples", samples, "--max-samples", str(count))
    peer = {"script": _script("usual/scores", adapter, base, samples)} if has_peer else {}
    return {"verified": commands["verified"], **peer}


def _exported(format: str, model_class: str, make_adapter: Callable[[], Path]) -> dict[str, Command]:
    adapter = make_adapter()
    commands = converting(adapter, "--format", format, is_first_build=False)
    return commands | {"script": _script("usual/exported", format, model_class, adapter)}


_BERT_LORA = partial(inputs.lora_for, "dslim/bert-base-NER", ["query", "value"])
_SMOLLM_LORA = partial(inputs.lora_for, "HuggingFaceTB/SmolLM2-135M-Instruct", ["q_proj", "v_proj"])

# By name: a title, and what makes the inputs and returns the commands.
JOBS: dict[str, tuple[str, Callable[[], dict[str, Command]]]] = {
    "whisper": ("whisper-small, rank-32 LoRA", _whisper),
    "formats": ("The same, as safetensors, adapter and CTranslate2", _formats),
    "t5": ("T5-PEGASUS base's shapes", _t5),
    "text": ("ResNet-50 as text", _text),
    "llama-0.5": ("Llama of 0.5 GB, rank-32 LoRA", partial(_llama, "0.5 GB")),
    "llama-5": ("Llama of 5 GB, rank-32 LoRA", partial(_llama, "5 GB")),
    "qlora-5": ("Llama of 5 GB, rank-32 LoRA, merged into nf4", _qlora),
    "fp8-5": ("Llama of 5 GB in FP8 (9.1 GB merged), rank-32 LoRA", _fp8),
    "llama-7b": ("Llama of 7B (13.5 GB), rank-32 LoRA", partial(_llama, "7B")),
    "experts": ("Mixture of experts of 5 GB, rank-8 LoRA on each", _experts),
    **{kind: (f"Llama of about 1B, from {title}", partial(_full, kind)) for kind, title in checkpoints.KINDS.items()},
    "gguf-5": ("Llama of 5 GB, rank-32 LoRA, as Q8_0 GGUF", partial(_gguf, "q8_0")),
    "gguf-types": ("Llama of 5 GB, rank-32 LoRA, as Q8_0 and Q4_K_M", partial(_gguf, "q8_0,q4_k_m")),
    "samples": ("Llama of 5 GB, rank-32 LoRA, scored on 2,000 tokens", partial(_scored, 20, has_peer=True)),
    "samples-10": ("Llama of 5 GB, rank-32 LoRA, scored on 20,000 tokens", partial(_scored, 200, has_peer=False)),
    "onnx": (
        "bert-base-NER, rank-32 LoRA, as ONNX",
        partial(_exported, "onnx", "BertForTokenClassification", _BERT_LORA),
    ),
    "mlx": ("SmolLM2-135M, rank-32 LoRA, as MLX", partial(_exported, "mlx", "AutoModelForCausalLM", _SMOLLM_LORA)),
    "whisper.cpp": (
        "whisper-small, rank-32 LoRA, for whisper.cpp",
        partial(_exported, "whisper.cpp", "WhisperForConditionalGeneration", lambda: inputs.whisper()[0]),
    ),
}
# Timed runs after the sampled one. Any other job runs once.
ROUNDS = {"whisper": 5, "t5": 5, "formats": 3, "llama-0.5": 1, "llama-5": 5, "experts": 1, "zero3": 3, "bin": 5}
