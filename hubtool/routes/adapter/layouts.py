"""Finds the class that an adapter was trained on, and its layout: from the files, or else from transformers."""

from dataclasses import replace
from typing import Any

from hubtool.checkpoints.recording import NotedQuantization
from hubtool.common import extras
from hubtool.common.errors import InputError
from hubtool.common.progress import step
from hubtool.common.workers import TORCH
from hubtool.models.in_bitsandbytes import layers_to_quantize
from hubtool.models.layout import Layout, stated_class
from hubtool.models.layout_query import LayoutQuery, layout_from_model
from hubtool.models.settings import text_part
from hubtool.models.stock import StockClass
from hubtool.routes.adapter.merging import experts
from hubtool.routes.adapter.merging.layout import (
    CONV1D_MODEL_TYPES,
    TASKS,
    NeedsTheModel,
    implied_rows,
    layout_from_files,
)
from hubtool.routes.adapter.saved.keys import AdapterTensors
from hubtool.routes.adapter.saved.run import Run
from hubtool.routes.adapter.saved.side_weights import names_in
from hubtool.routes.adapter.saved.sources import Sources
from hubtool.routes.adapter.trainers.table import first_answer
from hubtool.routes.base import Request

# Tried last, for an adapter that names no class and was trained with a head that its base lacks.
_OTHER_CLASSES = (
    *("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModel", "AutoModelForSequenceClassification"),
    *("AutoModelForCTC", "AutoModelForImageClassification", "AutoModelForMaskedLM"),
)


def find_layout(request: Request, sources: Sources) -> Layout:
    try:
        if sources.side_weights or _has_other_sizes(sources.trained_config, sources.base_config):
            raise NeedsTheModel("Training saved further weights, or a config with other sizes")
        shapes = {name: tensor.shape for name, tensor in sources.base.items()}
        return layout_from_files(sources.config, sources.adapter, sources.base_config, shapes)
    except NeedsTheModel as reason:
        extras.require("adapter", ("torch", "transformers"), f"{reason}. Asking transformers about that")
    layout = layout_from_transformers(request, sources, sources.adapter)
    # Older versions of transformers kept apart what today's fuses, so their adapters fit the files as they are.
    as_stored = {name for name, current in layout.renamed.items() if current in layout.fused and name in sources.base}
    return replace(
        layout,
        shapes=layout.shapes | {name: sources.base[name].shape for name in sorted(as_stored)},
        on_disk=layout.on_disk | {name: name for name in as_stored},
        renamed={name: current for name, current in layout.renamed.items() if name not in as_stored},
    )


def _has_other_sizes(trained: dict[str, Any], base: dict[str, Any]) -> bool:
    """Whether training changed an integer setting of the config, or the number of labels."""
    for own, original in ((trained, base), (text_part(trained), text_part(base))):
        numbers = {key: value for key, value in own.items() if isinstance(value, int) and not key.endswith("token_id")}
        if any(original.get(key, value) != value for key, value in numbers.items()):
            return True
    return _label_count(trained) != _label_count(base)


def _label_count(config: dict[str, Any]) -> int:
    return len(config.get("id2label") or ()) or 2  # transformers' default


def layout_from_transformers(request: Request, sources: Sources, adapter: AdapterTensors) -> Layout:
    config, base_config = sources.config, sources.base_config
    trust = request.trust_remote_code and "auto_map" in base_config
    task_class = TASKS.get(config.task_type or "", (None,))[0]
    if trust:
        names = [task_class, *sorted((name for name in base_config["auto_map"] if "Model" in name), reverse=True)]
    else:
        names = [config.base_class, task_class, stated_class(base_config)]
    question = LayoutQuery(
        folder=sources.base_folder,
        config=sources.trained_config,
        candidates=[StockClass(str(name), trust) for name in dict.fromkeys(names) if name],
        last_resorts=() if trust else tuple(map(StockClass, _OTHER_CLASSES)),
        stored=list(sources.base),
        trained=experts.trained_names(adapter, config) | names_in(sources.side_weights),
        heights=implied_rows(adapter),
    )
    with step("Reading the base model's structure in transformers"):
        layout = TORCH.call(layout_from_model, question)
    size = text_part(sources.trained_config).get("vocab_size")
    if isinstance(size, int) and size != text_part(base_config).get("vocab_size", size):
        return replace(layout, size_changes={"vocab_size": size} | layout.size_changes)
    return layout


def quantized_weights(request: Request, run: Run, sources: Sources, noted: NotedQuantization | None) -> list[str]:
    """Returns the stored names of the base's weights that training quantized."""
    if sources.base_config.get("model_type") in CONV1D_MODEL_TYPES:
        raise InputError(
            "bitsandbytes transposes this model's weights to quantize them, which hubtool cannot reproduce. For the "
            "usual merge, which is not the trained model, pass --merge-into original."
        )
    has_experts = any(".experts." in name for name in sources.base)
    layers = noted.layers if noted else None
    if layers and not has_experts and sources.base.keys() >= (names := {f"{layer}.weight" for layer in layers}):
        return sorted(names)
    extras.require("adapter", ("torch", "transformers"), "Finding the layers that training quantized")
    experts = _quantized_experts(request, run, sources, noted) if has_experts else "none"
    stock = find_layout(request, sources).stock
    with step("Finding the quantized layers in transformers"):
        return TORCH.call(
            layers_to_quantize, sources.base_folder, stock, sources.trained_config, list(sources.base), noted, experts
        )


def _quantized_experts(request: Request, run: Run, sources: Sources, noted: NotedQuantization | None) -> str:
    """Returns which parts of a mixture of experts were quantized, beyond those that the recorder listed."""
    if stated := request.recipe.quantized_experts:
        return stated
    if noted and noted.layers and (noted.parameters is not None or any(".experts." in name for name in noted.layers)):
        return "none"
    answer = first_answer(run, lambda trainer: trainer.quantized_experts(run, sources.base_config, sources.base))
    if answer or request.fetcher.from_manifest:  # a release that states nothing was built with none
        return answer or "none"
    raise InputError(
        "The base is a mixture of experts, and nothing says whether training quantized them. Pass --set "
        "quantized_experts=none for transformers 5, --set quantized_experts=experts for Unsloth, or --set "
        "quantized_experts=experts-and-routers for transformers 4."
    )
