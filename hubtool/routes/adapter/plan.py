"""The plan of a merged release."""

from dataclasses import dataclass, field
from typing import Any

from hubtool.checkpoints.weights import read_folder
from hubtool.gate.stored import counterparts, require_finite
from hubtool.loaders.transformers import TransformersLoader
from hubtool.models.as_trained import AsTrained
from hubtool.models.ask_model import Question, layout_from_model
from hubtool.models.card_facts import card_facts
from hubtool.models.layout import Layout, stated_class
from hubtool.models.settings import release_config
from hubtool.models.side_files import carried_files
from hubtool.models.stock import StockClass
from hubtool.models.untying import tied_head_scale, untied
from hubtool.release.manifest import LoaderRecord
from hubtool.routes.adapter.in_peft.peft_merge import merge_in_memory
from hubtool.routes.adapter.in_peft.truth import UnmergedTruth
from hubtool.routes.adapter.in_peft.unmerged import Trained
from hubtool.routes.adapter.merging.layout import (
    TASKS,
    NeedsTheModel,
    implied_rows,
    layout_from_files,
    untrained_names,
)
from hubtool.routes.adapter.merging.merge import Merger
from hubtool.routes.adapter.merging.methods import METHODS
from hubtool.routes.adapter.merging.stored_names import in_the_base_files_names, skipped_in_merge
from hubtool.routes.adapter.saved.config import CONFIG_NAME, KEEP_AS_ADAPTER
from hubtool.routes.adapter.saved.keys import AdapterTensors
from hubtool.routes.adapter.saved.sources import Sources
from hubtool.routes.base import Plan, Request
from hubtool.runtime import extras
from hubtool.runtime.errors import InputError, first_few
from hubtool.runtime.files import json_bytes, read_text
from hubtool.runtime.progress import log, step
from hubtool.runtime.resources import require_memory
from hubtool.runtime.workers import TORCH
from hubtool.tensors import ops
from hubtool.tensors.dtypes import is_float
from hubtool.tensors.lazy import LazyTensor, main_dtype

FRAMEWORKS = ("torch", "transformers", "peft")


@dataclass(frozen=True, kw_only=True)
class _Merged:
    """The weights of a merge, under the names that the release stores them by."""

    layout: Layout
    tensors: dict[str, LazyTensor]
    before: dict[str, LazyTensor]
    skipped: dict[str, str]
    untied_head: str | None
    reach: list[int] = field(default_factory=list)
    config_changes: dict[str, Any] = field(default_factory=dict)
    is_untied: bool
    is_streamed: bool


def require_peft_path(request: Request, reason: str) -> None:
    extras.require("adapter", FRAMEWORKS, f"Merging an adapter with {reason}")
    if request.level != "forward":
        raise InputError(
            f"An adapter with {reason} is merged by peft, whose merge can be wrong with no error, so it needs the "
            f"forward check. Leave out --verify {request.level}."
        )


def plan_merge(request: Request, sources: Sources, reason_for_peft: str | None) -> Plan:
    adapter = sources.adapter
    require_finite(adapter.saved | adapter.in_place | adapter.tokens)  # the merge checks the factors
    merged = _through_peft(request, sources, reason_for_peft) if reason_for_peft else _streamed(request, sources)
    layout, tensors, before = merged.layout, dict(merged.tensors), dict(merged.before)
    config = release_config(sources.base_config, layout, request.recipe, sources.own_files) | merged.config_changes
    scale = _tied_head_scale(sources, layout) if merged.is_untied and merged.untied_head else 1.0
    if merged.untied_head and scale != 1:
        tensors[merged.untied_head] = ops.scaled(tensors[merged.untied_head], scale)
        before.pop(merged.untied_head, None)
    config = untied(config) if merged.is_untied else config
    unchanged = read_text(sources.base_files["config.json"]).encode()
    files = carried_files(sources.base_files, sources.own_files)
    files["config.json"] = unchanged if config == sources.base_config else json_bytes(config, sort_keys=False)

    usual = main_dtype(sources.base)
    stored_as = {name: sources.base[old].dtype for name, old in counterparts(tensors, sources.base).items()}
    old_size = sources.base_config.get("vocab_size") or 0
    added = range(old_size, layout.size_changes.get("vocab_size", 0)) if old_size else ()
    peft_type = sources.config.peft_type
    method = METHODS[peft_type].title(sources.config) if peft_type in METHODS else peft_type
    return Plan(
        family="adapter",
        tensors=tensors,
        dtypes={name: stored_as.get(name, usual if is_float(t.dtype) else t.dtype) for name, t in tensors.items()},
        files=files,
        source_tensors=[*sources.base, *sources.own],
        skipped=merged.skipped,
        card=card_facts(
            method=method,
            layout=layout,
            config=config,
            files=files,
            own_files=sources.own_files,
            base_files=sources.base_files,
            base_id=sources.base_id,
            same_class=layout.class_name == stated_class(sources.base_config),
            untied=merged.is_untied,
        ),
        loader_record=LoaderRecord(
            library="transformers", name=layout.stock.name, trust_remote_code=layout.stock.trust_remote_code
        ),
        truth=UnmergedTruth(
            _trained(sources, layout, config),
            reach=(*merged.reach, *added),
            changes_base=sources.config.changes_base,
            held_bytes=_held_by_peft(sources),
            rescaled_head=layout.head if scale != 1 else None,
        ),
        loaders=(TransformersLoader(layout.stock),),
        inferred={"method": method, "class": layout.class_name},
        before=before,
        reproducible=merged.is_streamed,
    )


def _streamed(request: Request, sources: Sources) -> _Merged:
    config, saved = sources.config, sources.adapter
    _refuse_stray_modules(sources)
    try:
        shapes = {name: tensor.shape for name, tensor in sources.base.items()}
        layout = layout_from_files(config, saved, sources.base_config, shapes)
    except NeedsTheModel as reason:
        extras.require("adapter", FRAMEWORKS[:2], f"{reason}. Asking transformers about that")
        layout = _ask_model(request, sources, saved)
    adapter = saved.renamed(lambda name: layout.renamed.get(name, name))
    if adapter.weight_names() & layout.fused or any(f"{m}.in_proj_weight" in layout.shapes for m in adapter.parts):
        require_peft_path(request, "fused weights")
        return _through_peft(request, sources, "fused weights")

    updates = [METHODS[config.peft_type].update(module, parts, config) for module, parts in saved.parts.items()]
    merger = Merger(config, adapter, dict(zip(adapter.parts, updates, strict=True)), layout, sources.base)
    merge = merger.run()
    if absent := untrained_names(config, adapter, layout):
        raise InputError(
            f"The adapter is partial: its config calls for {first_few(absent)}, which its weights lack. "
            "Save it again, whole; or, if it was trained on another model, name that with --base."
        )
    if merger.is_untrained():
        raise InputError(f"{sources.label} is untrained: it has no effect. Use a checkpoint from later in training.")

    is_new_class = layout.class_name != stated_class(sources.base_config) and not layout.is_text_part
    tensors, stored_name = in_the_base_files_names(merge.tensors, layout, sources.base, is_new_class=is_new_class)
    return _Merged(
        layout=layout,
        tensors=tensors,
        before={
            stored_name[name]: original
            for name, tensor in merge.tensors.items()
            if (original := merger.base.get(name)) and original.shape == tensor.shape
        },
        skipped=adapter.skipped | skipped_in_merge(tensors, layout, adapter),
        untied_head=stored_name.get(layout.head or "") if merge.untied else None,
        reach=[token for indices, _ in merger.token_rows.values() for token in indices],
        is_untied=merge.untied,
        is_streamed=True,
    )


def _through_peft(request: Request, sources: Sources, reason: str) -> _Merged:
    base, saved = sources.base, sources.adapter
    need = 2 * 4 * sum(tensor.size for tensor in base.values())
    require_memory(need, f"peft merges this adapter ({reason}) with the whole model in memory. That", KEEP_AS_ADAPTER)
    log.warning(f"peft merges this adapter ({reason}) in memory: neither bounded in memory nor byte-reproducible.")
    whole = {name: t for name, t in (saved.saved | saved.in_place).items() if name.endswith((".weight", ".bias"))}
    layout = _ask_model(request, sources, AdapterTensors(saved.parts, in_place=whole))
    folder = request.fetcher.scratch / "merged"
    with step("Merging with peft"):
        config_changes, is_untied = TORCH.call(merge_in_memory, _trained(sources, layout, sources.base_config), folder)
    tensors = read_folder(folder)
    pairs = counterparts(tensors, base)
    # peft loads every tensor of the adapter, and every one of the base that the class has a place for, or it refuses.
    loaded = frozenset({*sources.own, *base}) - set(layout.unused_on_disk)
    tensors = {name: LazyTensor(t.shape, t.dtype, t.origin, loaded) for name, t in tensors.items()}
    is_new_class = layout.class_name != stated_class(sources.base_config) and not layout.is_text_part
    unused = {name: base[name] for name in layout.unused_on_disk}
    return _Merged(
        layout=layout,
        tensors=tensors if is_new_class else unused | tensors,
        before={name: base[old] for name, old in pairs.items() if base[old].shape == tensors[name].shape},
        skipped=dict.fromkeys(unused if is_new_class else (), "not a part of the adapter's class"),
        untied_head=layout.head if is_untied and layout.head in tensors else None,
        config_changes=config_changes,
        is_untied=is_untied,
        is_streamed=False,
    )


def _refuse_stray_modules(sources: Sources) -> None:
    config = sources.config
    if stray := [m for m in sources.adapter.parts if config.targets(m) is False and not config.ensure_weight_tying]:
        raise InputError(
            f"The adapter has weights for {first_few(stray)}, which its config does not target, so peft would "
            f"ignore them. Use the {CONFIG_NAME} that was saved with these weights."
        )


def _ask_model(request: Request, sources: Sources, adapter: AdapterTensors) -> Layout:
    config, base_config = sources.config, sources.base_config
    trust = request.trust_remote_code and "auto_map" in base_config
    task_class = TASKS.get(config.task_type or "", (None,))[0]
    if trust:
        names = [task_class, *sorted((name for name in base_config["auto_map"] if "Model" in name), reverse=True)]
    else:
        names = [config.auto_mapping.get("base_model_class"), task_class, stated_class(base_config)]
        names += ["AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"]
    question = Question(
        folder=sources.base_folder,
        config=base_config,
        candidates=[StockClass(str(name), trust) for name in dict.fromkeys(names) if name],
        stored=list(sources.base),
        trained=adapter.weight_names(),
        heights=implied_rows(adapter),
    )
    with step("Asking transformers how the base is laid out"):
        return TORCH.call(layout_from_model, question)


def _tied_head_scale(sources: Sources, layout: Layout) -> float:
    with step("Measuring what untying does to the logits"):
        scale = TORCH.call(tied_head_scale, sources.base_folder, layout.stock, sources.base_config)
    if scale is None:
        raise InputError(
            f"The adapter makes tied weights differ, and {layout.class_name} computes something else once they are "
            f"untied. {KEEP_AS_ADAPTER}"
        )
    return scale


def _trained(sources: Sources, layout: Layout, config: dict[str, Any]) -> Trained:
    config_file = sources.own_files[CONFIG_NAME]
    labels = {key: config[key] for key in ("id2label", "label2id", "problem_type") if key in config}
    model = AsTrained(
        stock=layout.stock,
        tensors=sources.base,
        folders=(config_file.parent, sources.base_folder),
        config=sources.base_config | labels,
        size_changes=layout.size_changes,
    )
    return Trained(model, config_file, sources.own, tuple(sources.config.switched_on()))


def _held_by_peft(sources: Sources) -> int:
    """The adapter's factors and, for DoRA's lengths, a few float64 copies of the largest weight that it adapts."""
    parts = sources.adapter.parts
    factors = 4 * sum(tensor.size for module in parts.values() for tensor in module.values())
    sizes = [
        parts_of["lora_A"].width * parts_of["lora_B"].rows
        for parts_of in parts.values()
        if {"lora_A", "lora_B"} <= parts_of.keys()
    ]
    return factors + (32 * max(sizes, default=0) if sources.config.use_dora else 0)
