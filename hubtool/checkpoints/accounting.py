"""Accounts for every file of a source: it is used, known by a named rule to be harmless, or ignored by the recipe.

A file that nobody reads can hold trained weights, and then the truth would lack them just as the release does.
"""

import fnmatch
import posixpath
import re
from collections.abc import Collection, Sequence

from hubtool.checkpoints.tree import Tree, fetch_one
from hubtool.common.errors import InputError, first_few
from hubtool.common.files import read_text
from hubtool.common.nesting import parse_json

_WEIGHTS = r"\.(safetensors|bin|pt|pth|pkl)"
# Each is matched against a file's whole name, in lower case.
HARMLESS = {
    "training state": (
        rf"(optimizer|optim|scheduler|lr_scheduler|scaler|sampler|rng_state|random_states?|dl_state_dict|training_args"
        rf"|trainer_state|extra_state|amp)([_-]\w+)?{_WEIGHTS}|data(_\d+)?\.pt|optimizer\.pt_rank.*|latest"
    ),
    "the trainer's own copy, to resume from": (
        r"(global_step\d+|optimizer_\d+|pytorch_model_fsdp_\d+)/.*|pytorch_model_fsdp(_\d+)?\.bin"
    ),
    "other checkpoints of the run": (
        r"((tmp-|last[_-]|final[_-])?(checkpoint|ckpt|epoch|step|iter)[^/]*|best[^/]*|[^/]*merged[^/]*"
        r"|(final|last)([_-](model|adapter|lora|weights)[^/]*)?)/.*"
    ),
    "PiSSA's starting point, and its copy as plain LoRA": r"(pissa_(init|backup|converted)|initial_model|converted)/.*",
    "the frozen reference of preference training": r"(ref|reference)/adapter_.*",
    "logs": (
        r"(runs|logs?|wandb|mlruns|swanlog|tensorboard|lightning_logs|completions)/.*|.*events\.out\.tfevents.*"
        r"|.*\.(log\.\d+|[oe]\d+)|snapshot\.pickle|mlflow\.db"
    ),
    "backups, and marks of copying": r".*\.(json\.(bak|orig|old)|sagemaker-uploaded)|.*(json~|zone\.identifier)",
    "notes, scores, data and pictures": (
        r".*\.(md|rst|txt|log|out|err|csv|tsv|jsonl|parquet|arrow|html|pdf|png|jpe?g|gif|svg|webp|wav|flac|mp3)"
        r"|(.*/)?(license|licence|notice|readme|thumbs\.db|desktop\.ini|makefile|dockerfile)[^/]*"
    ),
    "training scripts and their settings": (
        r".*\.(sh|slurm|sbatch|ipynb|ya?ml|toml|ini|cfg|pyc)|(?!(.*/)?(modeling|configuration|tokenization)_).*\.py"
        r"|(additional|lora|peft)_config\.json"
    ),
    "exports for other runtimes": (
        r"(onnx|openvino|coreml|original)/.*|.*\.(onnx|onnx_data|gguf|tflite)|(tf_model|flax_model|rust_model)[^/]*"
        r"|modelfile"
    ),
    "hidden files, such as git's": r"\..*",
    "hubtool's own files": r"hubtool\.(json|lock)|trained_outputs\.safetensors|_trained_outputs\.record",
}
_RULES = [re.compile(pattern, re.DOTALL) for pattern in HARMLESS.values()]
# JSON is mostly scores and arguments, so only a file that could be a model's config is opened.
_MAY_DEFINE_THE_MODEL = re.compile(r"(.*/)?(modules|[^/]*config[^/]*)\.json")
_TRAINING_CONFIG = re.compile(
    r"train|run|^ds|deepspeed|zero|accelerate|fsdp|wandb|sft|dpo|grpo|experiment|eval|data|args|hydra|sweep|^configuration"
)
_MODEL_KEYS = {"model_type", "architectures", "auto_map", "peft_type", "quant_method", "bits"}
_OPTIMIZER_KEYS = {"learning_rate", "lr", "num_train_epochs", "epochs"}


def unaccounted(tree: Tree, used: Collection[str], ignore: Sequence[str]) -> list[str]:
    """Returns the files that are not used, ignored or known to be harmless.

    Call it only for a folder: if the user named one file, the files beside it are not part of the source.
    """
    names = [name for name in tree.names if name not in used and not is_ignored(name, ignore)]
    return [name for name in names if not _is_harmless(tree, name)]


def is_ignored(name: str, patterns: Sequence[str]) -> bool:
    """Whether a pattern matches the name or one of its parent folders."""
    cleaned = [pattern.replace("\\", "/").removeprefix("./").rstrip("/") for pattern in patterns]
    return any(name == each or fnmatch.fnmatchcase(name, each) or name.startswith(f"{each}/") for each in cleaned)


def refuse_unaccounted(tree: Tree, names: Sequence[str]) -> None:
    if names:
        raise InputError(
            f"{tree.label} also holds {first_few(names, 6)}, which may be a part of the trained model, but hubtool "
            f"cannot use it. If the model does not need it, pass {advice_to_ignore(names)}"
        )


def advice_to_ignore(names: Sequence[str]) -> str:
    import shlex

    return "--set " + shlex.quote(f"ignore={','.join(dict.fromkeys(name.partition('/')[0] for name in names))}")


def is_training_arguments(values: object) -> bool:
    """Whether parsed JSON is a training script's settings, which may even be saved as config.json."""
    return isinstance(values, dict) and bool(_OPTIMIZER_KEYS & values.keys()) and "transformers_version" not in values


def _is_harmless(tree: Tree, name: str) -> bool:
    lowered = name.lower()
    if any(rule.fullmatch(lowered) for rule in _RULES):
        return True
    folder, _, inner = name.partition("/")
    if folder in ("tokenizer", "processor") and inner in tree.names:  # a second copy, as axolotl leaves one
        return True
    if folder == "adapter" and "hubtool.json" in tree.names:  # a release's copy of the adapter that was merged
        return True
    if not lowered.endswith(".json"):
        return False
    if not _MAY_DEFINE_THE_MODEL.fullmatch(lowered):
        return True
    is_named_for_training = bool(_TRAINING_CONFIG.search(posixpath.basename(lowered)))
    try:
        values = parse_json(read_text(fetch_one(tree, name)))
    except (ValueError, InputError):
        return is_named_for_training
    describes_a_model = isinstance(values, dict) and bool(_MODEL_KEYS & values.keys())
    return is_training_arguments(values) or (is_named_for_training and not describes_a_model)
