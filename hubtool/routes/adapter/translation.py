"""Reads an adapter as today's peft would have saved it. The merge and its reference then both start from that."""

import tempfile
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from hubtool.common.errors import InputError
from hubtool.common.files import json_bytes
from hubtool.routes.adapter.layouts import find_layout
from hubtool.routes.adapter.merging.experts import split_off
from hubtool.routes.adapter.saved.config import CONFIG_NAME
from hubtool.routes.adapter.saved.keys import sort_tensors
from hubtool.routes.adapter.saved.run import Run, Values
from hubtool.routes.adapter.saved.sources import Sources
from hubtool.routes.adapter.trainers.base import AdaptedExperts, Adapter, Base
from hubtool.routes.adapter.trainers.table import todays_adapter
from hubtool.routes.base import Request


def translated(request: Request, run: Run, config: Values, sources: Sources) -> tuple[Sources, Adapter]:
    """Returns the sources with the adapter in today's form, and that adapter. `config` has today's keys already."""
    saved = Adapter(config, sources.raw_adapter)
    base = Base(sources.base_config, sources.base, cache(partial(_adapted_experts, request, sources)))
    adapter = todays_adapter(saved, run, base)
    if adapter is not saved and request.recipe.include_adapter:
        raise InputError(
            f"Today's peft would not load {sources.label} as it was trained, so include_adapter cannot copy it. "
            "Remove that key. --format adapter publishes the adapter in a form that peft reads correctly."
        )
    if adapter.config != run.adapter_config:
        path = Path(tempfile.mkdtemp(dir=request.fetcher.scratch), CONFIG_NAME)
        path.write_bytes(json_bytes(adapter.config, sort_keys=False))  # patterns are tried in the file's order
        sources = replace(sources, own_files=sources.own_files | {CONFIG_NAME: path})
    # The sources' auto_mapping names the class that the recipe or the recorder gave.
    changes = {
        key: value for key, value in adapter.config.items() if value != config.get(key) and key != "auto_mapping"
    }
    parsed = sources.config.model_copy(update=changes)
    by_role = sort_tensors(adapter.tensors, parsed.saves)
    by_role.skipped |= adapter.skipped
    return replace(sources, config=parsed, raw_adapter=adapter.tensors, adapter=by_role), adapter


def _adapted_experts(request: Request, sources: Sources) -> list[AdaptedExperts]:
    if not sources.config.target_parameters:
        return []
    layout = find_layout(request, sources)
    return [
        AdaptedExperts(
            name,
            layout.shapes[name],
            keeps_inputs_first=name.rpartition(".")[0] in layout.conv1d,
            down_key=min(parts["lora_A"].sources),
            up_key=min(parts["lora_B"].sources),
        )
        for name, parts in split_off(sources.adapter, sources.config, layout)[1].items()
        if len(layout.shapes[name]) == 3 and parts.keys() >= {"lora_A", "lora_B"}
    ]
