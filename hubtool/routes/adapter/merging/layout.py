"""Matches an adapter's tensor names to the base's from the files alone, where those are enough."""

from typing import Any

from hubtool.common.errors import first_few
from hubtool.models.layout import Layout, stated_class
from hubtool.models.stock import StockClass
from hubtool.routes.adapter.saved.config import AdapterConfig
from hubtool.routes.adapter.saved.keys import AdapterTensors
from hubtool.tensors.lazy import Shape
from hubtool.verification.stored import with_current_norm_names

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


class NeedsTheModel(Exception):
    """The files alone do not tell the layout. The message says why."""


def layout_from_files(
    config: AdapterConfig, adapter: AdapterTensors, base_config: dict[str, Any], stored: dict[str, Shape]
) -> Layout:
    class_name = stated_class(base_config)
    trained_on = config.base_class
    endings = TASKS.get(config.task_type or "", ("", ("",)))[1]
    if class_name is None or not (trained_on == class_name if trained_on else class_name.endswith(endings)):
        raise NeedsTheModel("The adapter was trained on another class than the base's")
    nested = [value for value in base_config.values() if isinstance(value, dict)]
    uses_conv1d = base_config.get("model_type") in CONV1D_MODEL_TYPES
    if "auto_map" in base_config or any(part.get("model_type") in CONV1D_MODEL_TYPES for part in nested):
        raise NeedsTheModel("The base has its own code, or is made of several models")
    if config.target_parameters:
        raise NeedsTheModel("The adapter is on bare parameters, such as fused experts")
    if config.fan_in_fan_out and not uses_conv1d:
        raise NeedsTheModel("The adapter says that the base stores its weights transposed")

    touched = adapter.weight_names()
    on_disk = {with_current_norm_names(name): name for name in stored}
    prefixes = {name.partition(".")[0] for name in touched}
    if len(prefixes) == 1 and not touched & on_disk.keys() and ("For" in class_name or "Head" in class_name):
        on_disk = {f"{min(prefixes)}.{name}": disk_name for name, disk_name in on_disk.items()}
    if unmatched := sorted(touched - on_disk.keys()):
        raise NeedsTheModel(f"The base's files have no {first_few(unmatched, 2)}, which may be tied, renamed or new")
    shapes = {name: stored[disk_name] for name, disk_name in on_disk.items()}
    conv1d = [module for module in adapter.parts if uses_conv1d and module.rpartition(".")[2] in CONV1D_LAYERS]
    layout = Layout(
        stock=StockClass(class_name), class_name=class_name, shapes=shapes, on_disk=on_disk, conv1d=frozenset(conv1d)
    )

    if any(tensor.shape != shapes[name] for name, tensor in (adapter.saved | adapter.in_place).items()):
        raise NeedsTheModel("The adapter changes the size of a tensor")
    vocab_sizes = [part.get("vocab_size") for part in (base_config, *nested)]
    outside_blocks = [name for name in touched if not any(part.isdigit() for part in name.split("."))]
    if per_token := [name for name in outside_blocks if shapes[name] and shapes[name][0] in vocab_sizes]:
        never_tied = base_config.get("tie_word_embeddings") is False and not base_config.get("is_encoder_decoder")
        is_resized = any(rows != shapes[name][0] for name, rows in implied_rows(adapter).items() if name in per_token)
        if is_resized or not never_tied:
            raise NeedsTheModel(f"The adapter changes {per_token[0]}, which may be tied or resized")
    if absent := untrained_names(config, adapter, layout):
        raise NeedsTheModel(f"The adapter seems partial, as it lacks {first_few(absent, 2)}")
    return layout


def implied_rows(adapter: AdapterTensors) -> dict[str, int]:
    """Returns how many rows each weight had in training, where the adapter shows it."""
    rows = {name: tensor.rows for name, tensor in (adapter.in_place | adapter.saved).items()}
    for module, parts in adapter.parts.items():
        if "lora_embedding_A" in parts:
            rows[f"{module}.weight"] = parts["lora_embedding_A"].width
        elif "lora_B" in parts:
            rows[f"{module}.weight"] = parts["lora_B"].rows
    return rows


def untrained_names(config: AdapterConfig, adapter: AdapterTensors, layout: Layout) -> list[str]:
    """Returns the names that the config says were trained and the adapter's file lacks."""
    replaced = {*adapter.saved, *adapter.in_place}
    replaced |= {name for group in layout.ties if replaced & set(group) for name in group}
    absent = []
    for name, shape in layout.shapes.items():
        module, _, leaf = name.rpartition(".")
        # An adapter with older names chose its targets by those, which are the ones in the base's files.
        as_trained = layout.on_disk.get(name, name).rpartition(".")[0] if layout.renamed else module
        is_target = leaf == "weight" and len(shape) > 1 and config.targets(as_trained) and name not in layout.fused
        if is_target and module not in adapter.parts:
            absent.append(module)
        trained_bias = config.bias == "all" or (config.bias == "lora_only" and module in adapter.parts)
        is_bias = leaf == "bias" and len(shape) == 1
        is_saved = (is_bias and trained_bias) or ((is_bias or leaf == "weight") and config.saves(module))
        if is_saved and name not in replaced:
            absent.append(name)
    if config.trainable_token_indices and not adapter.tokens:
        absent.append("its trainable tokens")
    return absent
