"""How an adapter's names meet the base's, worked out from the files alone wherever they are enough."""

from dataclasses import dataclass, field
from typing import Any

from hubtool.gate.stock import StockClass
from hubtool.gate.stored import plain_spelling
from hubtool.routes.adapter.config import AdapterConfig
from hubtool.routes.adapter.keys import AdapterTensors
from hubtool.runtime.errors import first_few
from hubtool.tensors.lazy import Shape

# Model types whose layers of these names are Conv1D, which stores [in, out]. `fan_in_fan_out` can be wrong.
CONV1D_MODEL_TYPES = frozenset(
    {"clvp", "clvp_decoder", "clvp_encoder", "decision_transformer", "gpt2", "imagegpt", "openai-gpt"}
)
CONV1D_LAYERS = ("c_attn", "c_fc", "c_proj", "q_attn")

# peft's task types: the auto class for each, and how the names of its classes end.
TASKS = {
    "CAUSAL_LM": ("AutoModelForCausalLM", ("ForCausalLM", "LMHeadModel")),
    "SEQ_2_SEQ_LM": ("AutoModelForSeq2SeqLM", ("ForConditionalGeneration", "MTModel")),
    "SEQ_CLS": ("AutoModelForSequenceClassification", ("ForSequenceClassification",)),
    "TOKEN_CLS": ("AutoModelForTokenClassification", ("ForTokenClassification",)),
    "QUESTION_ANS": ("AutoModelForQuestionAnswering", ("ForQuestionAnswering",)),
    "FEATURE_EXTRACTION": ("AutoModel", ()),
}


@dataclass(frozen=True)
class Layout:
    """The model that the adapter was trained on. Names are the model's own, unless they say otherwise."""

    stock: StockClass
    class_name: str
    shapes: dict[str, Shape]
    on_disk: dict[str, str]
    """The base's stored name for each tensor that it has."""
    conv1d: frozenset[str]
    config_changes: dict[str, int] = field(default_factory=dict)
    """A new `vocab_size` or `num_labels`."""
    adapter_names: dict[str, str] = field(default_factory=dict)
    """For an adapter that was saved before transformers renamed the modules."""
    ties: list[list[str]] = field(default_factory=list)
    optional: frozenset[str] = frozenset()
    fused: frozenset[str] = frozenset()
    """Made from several stored tensors on load, or from a part of one."""
    unused_on_disk: tuple[str, ...] = ()
    head: str | None = None
    tied_head_scale: float | None = 1.0
    """What the class multiplies a tied head's input by, and an untied one's not. None where that is unknown."""


def stated_class(base_config: dict[str, Any]) -> str | None:
    architectures = base_config.get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else None


def layout_from_files(
    config: AdapterConfig, adapter: AdapterTensors, base_config: dict[str, Any], stored: dict[str, Shape]
) -> Layout | str:
    """The layout, or the reason why it takes a transformers model to tell."""
    class_name = stated_class(base_config)
    trained_on = config.auto_mapping.get("base_model_class")
    endings = TASKS.get(config.task_type or "", ("", ("",)))[1]
    if class_name is None or not (trained_on == class_name if trained_on else class_name.endswith(endings)):
        return "The adapter was trained on another class than the base's"
    nested = [value for value in base_config.values() if isinstance(value, dict)]
    uses_conv1d = base_config.get("model_type") in CONV1D_MODEL_TYPES
    if "auto_map" in base_config or any(part.get("model_type") in CONV1D_MODEL_TYPES for part in nested):
        return "The base has its own code, or is made of several models"
    if config.fan_in_fan_out and not uses_conv1d:
        return "The adapter says that the base stores its weights transposed"

    touched = adapter.weight_names()
    on_disk = {plain_spelling(name): name for name in stored}
    prefixes = {name.partition(".")[0] for name in touched}
    if len(prefixes) == 1 and not touched & on_disk.keys() and ("For" in class_name or "Head" in class_name):
        on_disk = {f"{min(prefixes)}.{name}": disk_name for name, disk_name in on_disk.items()}
    if unmatched := sorted(touched - on_disk.keys()):
        return f"The base's files have no {first_few(unmatched, 2)}, which may be tied, renamed or new"
    shapes = {name: stored[disk_name] for name, disk_name in on_disk.items()}
    conv1d = [module for module in adapter.parts if uses_conv1d and module.rpartition(".")[2] in CONV1D_LAYERS]
    layout = Layout(StockClass(class_name), class_name, shapes, on_disk, frozenset(conv1d))

    if any(tensor.shape != shapes[name] for name, tensor in (adapter.saved | adapter.in_place).items()):
        return "The adapter changes the size of a tensor"
    vocab_sizes = [part.get("vocab_size") for part in (base_config, *nested)]
    outside_blocks = [name for name in touched if not any(part.isdigit() for part in name.split("."))]
    if per_token := [name for name in outside_blocks if shapes[name] and shapes[name][0] in vocab_sizes]:
        never_tied = base_config.get("tie_word_embeddings") is False and not base_config.get("is_encoder_decoder")
        if not never_tied or any(
            rows != shapes[name][0] for name, rows in implied_rows(adapter).items() if name in per_token
        ):
            return f"The adapter changes {per_token[0]}, which may be tied or resized"
    if absent := untrained_names(config, adapter, layout):
        return f"The adapter seems partial, as it lacks {first_few(absent, 2)}"
    return layout


def implied_rows(adapter: AdapterTensors) -> dict[str, int]:
    """How many rows each weight had in training, where the adapter shows it."""
    rows = {name: tensor.rows for name, tensor in (adapter.in_place | adapter.saved).items()}
    for module, parts in adapter.parts.items():
        if "lora_embedding_A" in parts:
            rows[f"{module}.weight"] = parts["lora_embedding_A"].width
        elif "lora_B" in parts:
            rows[f"{module}.weight"] = parts["lora_B"].rows
    return rows


def untrained_names(config: AdapterConfig, adapter: AdapterTensors, layout: Layout) -> list[str]:
    """What the config says was trained, and the adapter's file does not hold."""
    replaced = {*adapter.saved, *adapter.in_place}
    replaced |= {name for group in layout.ties if replaced & set(group) for name in group}
    absent = []
    for name, shape in layout.shapes.items():
        module, _, leaf = name.rpartition(".")
        # An adapter with older names chose its targets by those, which are the ones in the base's files.
        as_trained = layout.on_disk.get(name, name).rpartition(".")[0] if layout.adapter_names else module
        if leaf == "weight" and len(shape) > 1 and config.targets(as_trained) and name not in layout.fused:
            absent += [module] * (module not in adapter.parts)
        trained_bias = config.bias == "all" or (config.bias == "lora_only" and module in adapter.parts)
        is_bias = leaf == "bias" and len(shape) == 1
        if (is_bias and trained_bias) or ((is_bias or leaf == "weight") and config.saves(module)):
            absent += [name] * (name not in replaced)
    if config.trainable_token_indices and not adapter.tokens:
        absent.append("its trainable tokens")
    return absent
