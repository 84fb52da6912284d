"""Plans the merged model."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from hubtool.cards.carried import inherited_card
from hubtool.cards.transformers import ReleasedModel, card_facts
from hubtool.common.errors import InputError
from hubtool.common.progress import step
from hubtool.common.workers import TORCH
from hubtool.models.languages import language_of
from hubtool.models.layout import Layout, stated_class
from hubtool.models.older_readers import oldest_reader
from hubtool.models.release_files import release_files
from hubtool.models.settings import text_part
from hubtool.models.side_files import BERT4TORCH_CONFIG
from hubtool.models.untying import tied_head_scale, untied
from hubtool.routes.adapter.in_peft.reference import UnmergedReference
from hubtool.routes.adapter.in_peft.unmerged import load_base_alone
from hubtool.routes.adapter.merging.methods import METHODS
from hubtool.routes.adapter.saved.config import KEEP_AS_ADAPTER
from hubtool.routes.adapter.saved.sources import Sources
from hubtool.routes.adapter.weights import merge_in_peft, merge_lazily
from hubtool.routes.base import ConvertedModel, Request
from hubtool.routes.finite import require_finite
from hubtool.routes.language import with_language
from hubtool.runtimes.transformers import runtime_for
from hubtool.tensors import ops
from hubtool.tensors.dtypes import is_float
from hubtool.verification.stored import counterparts


def plan_merge(request: Request, sources: Sources, reason_for_peft: str | None) -> ConvertedModel:
    adapter = sources.adapter
    require_finite(adapter.saved | adapter.in_place | adapter.tokens)  # the merge checks the factors
    merged = merge_in_peft(request, sources, reason_for_peft) if reason_for_peft else merge_lazily(request, sources)
    layout, tensors, before = merged.layout, dict(merged.tensors), dict(merged.before_merge)
    config = merged.trained.model.config | merged.config_changes
    scale = _tied_head_scale(sources, layout, config) if merged.is_untied and merged.untied_head else 1.0
    if merged.untied_head and scale != 1:
        tensors[merged.untied_head] = ops.scaled(tensors[merged.untied_head], scale)
        before.pop(merged.untied_head, None)
    config = untied(config) if merged.is_untied else config
    language = language_of(config, layout.class_name, request.recipe, sources.own_files, sources.base_files)
    recipe = language.applied_to(request.recipe)
    config, files = release_files(config, layout.class_name, recipe, sources.own_files, sources.base_files, tensors)
    runtime, loader_record = runtime_for(layout.stock, files)

    usual = sources.usual_dtype
    stored_as = {name: sources.base_dtypes[old] for name, old in counterparts(tensors, sources.base).items()}
    old_size = text_part(sources.base_config).get("vocab_size") or 0
    added = range(old_size, layout.size_changes.get("vocab_size", 0)) if old_size else ()
    peft_type = sources.config.peft_type
    method = METHODS[peft_type].title(sources.config) if peft_type in METHODS else peft_type
    model = ReleasedModel(
        class_name=layout.class_name,
        loader=loader_record,
        config=config,
        files=files,
        has_class_of_base=layout.class_name == stated_class(sources.base_config),
        oldest_reader=oldest_reader(config, tensors),
        has_seen_pictures="vision_config" in config and _changes_vision(sources),
    )
    carried = inherited_card(sources.own_files, sources.base_files, sources.base_id, request.recipe)
    converted = ConvertedModel(
        family="adapter",
        tensors=tensors,
        dtypes={name: stored_as.get(name, usual if is_float(t.dtype) else t.dtype) for name, t in tensors.items()},
        files=files,
        source_tensors=merged.source_tensors,
        skipped=merged.skipped,
        card=card_facts(model, carried, "transformers.md.jinja", method=method, untied=merged.is_untied),
        loader_record=loader_record,
        reference=UnmergedReference(
            replace(merged.trained, model=replace(merged.trained.model, recipe=recipe)),
            trained_tokens=(*merged.trained_tokens, *added),
            changes_base=sources.config.changes_base,
            held_bytes=_bytes_held_by_peft(sources),
            rescaled_head=layout.head if scale != 1 else None,
        ),
        runtimes=(runtime,),
        bert4torch_config=sources.own_files.get(BERT4TORCH_CONFIG),
        inferred={"method": method, "class": layout.class_name},
        before_merge=before,
        base_loader=lambda: partial(load_base_alone, merged.trained),
        reproducible=merged.is_reproducible,
    )
    return with_language(converted, language, config.get("model_type"))


def _changes_vision(sources: Sources) -> bool:
    """Text alone leaves each lora_B of the vision tower at zero, if the adapter has any there."""
    of_vision = {
        name: t for name, t in sources.raw_adapter.items() if re.search("vis(ion|ual)|projector|connector", name)
    }
    return any(block.any() for name, t in of_vision.items() if "lora_A" not in name for block in t.blocks())


def _tied_head_scale(sources: Sources, layout: Layout, config: dict[str, Any]) -> float:
    with step("Checking whether untying the embeddings changes the logits"):
        scale = TORCH.call(tied_head_scale, sources.base_folder, layout.stock, config)
    if scale is None:
        raise InputError(
            f"The adapter makes tied weights differ, and {layout.class_name} computes something else once they are "
            f"untied. {KEEP_AS_ADAPTER}"
        )
    return scale


def _bytes_held_by_peft(sources: Sources) -> int:
    """Returns the bytes that peft needs: the factors and, for DoRA, a few float64 copies of the largest weight."""
    modules = sources.adapter.parts.values()
    factors = 4 * sum(tensor.size for parts in modules for tensor in parts.values())
    sizes = [parts["lora_A"].width * parts["lora_B"].rows for parts in modules if {"lora_A", "lora_B"} <= parts.keys()]
    return factors + (32 * max(sizes, default=0) if sources.config.use_dora else 0)
