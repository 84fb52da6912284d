"""The weights of a merge: streamed where there is a rule for the method, and else made by peft."""

from dataclasses import dataclass, field, replace
from typing import Any

from hubtool.checkpoints.weights import read_folder
from hubtool.common import extras
from hubtool.common.errors import InputError, first_few
from hubtool.common.progress import log, step
from hubtool.common.resources import require_memory
from hubtool.common.workers import TORCH
from hubtool.models.as_trained import AsTrained
from hubtool.models.layout import Layout
from hubtool.models.settings import release_config
from hubtool.routes.adapter.in_peft.peft_merge import merge_in_memory
from hubtool.routes.adapter.in_peft.unmerged import TrainedAdapter
from hubtool.routes.adapter.layouts import find_layout, layout_from_transformers
from hubtool.routes.adapter.merging import experts
from hubtool.routes.adapter.merging.layout import untrained_names
from hubtool.routes.adapter.merging.merge import Merger, in_the_base_files_names, skipped_in_merge
from hubtool.routes.adapter.merging.methods import METHODS
from hubtool.routes.adapter.saved.config import CONFIG_NAME, KEEP_AS_ADAPTER, AdapterConfig
from hubtool.routes.adapter.saved.keys import AdapterTensors
from hubtool.routes.adapter.saved.side_weights import SideWeights, take_side_weights
from hubtool.routes.adapter.saved.sources import Sources
from hubtool.routes.base import Request
from hubtool.tensors.lazy import LazyTensor
from hubtool.tensors.ops import rounding_without_bias, same_values
from hubtool.verification.stored import counterparts

FRAMEWORKS = ("torch", "transformers", "peft")


@dataclass(frozen=True, kw_only=True)
class MergedModel:
    """The result of a merge, with tensors under their names in the release."""

    layout: Layout
    tensors: dict[str, LazyTensor]
    before_merge: dict[str, LazyTensor]
    source_tensors: list[str]
    """The tensors that the converted model must account for. `load_unmerged` accounts for those that peft reads."""
    skipped: dict[str, str]
    trained: TrainedAdapter
    is_untied: bool
    untied_head: str | None
    is_reproducible: bool
    trained_tokens: list[int] = field(default_factory=list)
    config_changes: dict[str, Any] = field(default_factory=dict)


def require_peft_path(request: Request, reason: str) -> None:
    extras.require("adapter", FRAMEWORKS, f"Merging an adapter with {reason}")
    if request.level != "forward":
        raise InputError(
            f"An adapter with {reason} is merged by peft, whose merge can be wrong with no error, so it needs the "
            f"forward check. Leave out --verify {request.level}."
        )


def merge_lazily(request: Request, sources: Sources) -> MergedModel:
    config, base = sources.config, sources.base
    layout = find_layout(request, sources)
    saved, on_parameters = experts.split_off(sources.adapter, config, layout)
    _refuse_stray_modules(saved, config)
    side = take_side_weights(sources.side_weights, sources.adapter, layout, base)
    adapter = replace(saved, in_place=saved.in_place | side.trained).renamed(lambda n: layout.renamed.get(n, n))
    if (
        adapter.weight_names() & layout.fused
        or any(f"{module}.in_proj_weight" in layout.shapes for module in adapter.parts)
        or on_parameters.keys() - layout.experts.keys()
    ):
        require_peft_path(request, "fused weights")
        return merge_in_peft(request, sources, "fused weights")

    updates = [METHODS[config.peft_type].update(module, parts, config) for module, parts in saved.parts.items()]
    merger = Merger(config, adapter, dict(zip(adapter.parts, updates, strict=True)), layout, base)
    merge = merger.run()
    if absent := untrained_names(config, adapter, layout):
        raise InputError(
            f"The adapter is partial: its config calls for {first_few(absent)}, which its weights lack. Save the "
            "whole adapter again or, if it was trained on another model, name that with --base."
        )
    if merger.is_untrained() and not any(parts["lora_B"].whole().any() for parts in on_parameters.values()):
        raise InputError(f"{sources.label} is untrained: it has no effect. Use a checkpoint from later in training.")

    is_new_class = layout.is_new_to(sources.base_config)
    tensors, stored_name = in_the_base_files_names(merge.tensors, layout, base, is_new_class=is_new_class)
    before = {
        stored_name[name]: original
        for name, tensor in merge.tensors.items()
        if (original := merger.base.get(name)) and original.shape == tensor.shape
    }
    for name, parts in on_parameters.items():
        for disk_name, tensor in experts.merge_experts(name, parts, config, layout, base).items():
            stored = stored_name.get(name, disk_name)
            tensors[stored], before[stored] = tensor, base[disk_name]
    base_sources = {source for tensor in base.values() for source in tensor.sources}
    changed = [name for name, tensor in tensors.items() if not tensor.sources <= base_sources]
    side_keys = [key for file in sources.side_weights.values() for tensor in file.values() for key in tensor.sources]
    return MergedModel(
        layout=layout,
        tensors=tensors | {name: rounding_without_bias(tensors[name], name) for name in changed},
        before_merge=before,
        source_tensors=[*base, *sources.raw_adapter, *side_keys],
        skipped=adapter.skipped | side.skipped | skipped_in_merge(tensors, layout, adapter),
        trained=_trained(request, sources, layout, side),
        is_untied=merge.untied,
        untied_head=stored_name.get(layout.head or "") if merge.untied else None,
        is_reproducible=True,
        trained_tokens=[token for indices, _ in merger.token_rows.values() for token in indices],
    )


def merge_in_peft(request: Request, sources: Sources, reason: str) -> MergedModel:
    base, saved = sources.base, sources.adapter
    need = 2 * 4 * sum(tensor.size for tensor in base.values())
    require_memory(need, f"peft merges this adapter ({reason}) with the whole model in memory. That", KEEP_AS_ADAPTER)
    log.warning(
        f"peft merges this adapter ({reason}) with the whole model in memory. A rebuild may differ in the last bits."
    )
    whole = {name: t for name, t in (saved.saved | saved.in_place).items() if name.endswith((".weight", ".bias"))}
    layout = layout_from_transformers(request, sources, AdapterTensors(saved.parts, in_place=whole))
    side = take_side_weights(sources.side_weights, saved, layout, base)
    trained, folder = _trained(request, sources, layout, side), request.fetcher.scratch / "merged"
    with step("Merging with peft"):
        config_changes, is_untied = TORCH.call(merge_in_memory, trained, folder)
    tensors = read_folder(folder)
    originals = {name: base[old] for name, old in counterparts(tensors, base).items()}
    changed = [
        name for name, tensor in tensors.items() if not (name in originals and same_values(tensor, originals[name]))
    ]
    before = {
        name: originals[name] for name in changed if name in originals and originals[name].shape == tensors[name].shape
    }
    tensors |= {name: rounding_without_bias(tensors[name], name) for name in changed}
    unused = {name: base[name] for name in layout.unused_on_disk}
    is_new_class = layout.is_new_to(sources.base_config)
    return MergedModel(
        layout=layout,
        tensors=tensors if is_new_class else unused | tensors,
        before_merge=before,
        source_tensors=list(unused),
        skipped=side.skipped | dict.fromkeys(unused if is_new_class else (), "not a part of the adapter's class"),
        trained=trained,
        is_untied=is_untied,
        untied_head=layout.head if is_untied and layout.head in tensors else None,
        is_reproducible=False,
        config_changes=config_changes,
    )


def _refuse_stray_modules(adapter: AdapterTensors, config: AdapterConfig) -> None:
    if stray := [m for m in adapter.parts if config.targets(m) is False and not config.ensure_weight_tying]:
        raise InputError(
            f"The adapter has weights for {first_few(stray)}, which its config does not target, so peft would "
            f"ignore them. Use the {CONFIG_NAME} that was saved with these weights."
        )


def _trained(request: Request, sources: Sources, layout: Layout, side: SideWeights) -> TrainedAdapter:
    model = AsTrained(
        stock=layout.stock,
        tensors=sources.trained_base.in_library,
        config=release_config(sources.trained_config, layout, request.recipe),
        own_files=sources.own_files,
        base_files=sources.base_files,
        recipe=request.recipe,
    )
    return TrainedAdapter(
        model=model,
        config_file=sources.own_files[CONFIG_NAME],
        tensors=sources.raw_adapter,
        beside=tuple(sources.side_weights.values()) if side.trained else (),
        is_resized="vocab_size" in layout.size_changes,
        switched_on=tuple(sources.config.switched_on()),
    )
