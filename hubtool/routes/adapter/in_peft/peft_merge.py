"""In a worker: peft's own merge, in memory, for methods that have no streamed rule. Verification checks the result."""

from pathlib import Path
from typing import Any

from hubtool.common.errors import InputError, summary_of
from hubtool.common.frameworks import torch
from hubtool.routes.adapter.in_peft.unmerged import TrainedAdapter, load_unmerged
from hubtool.routes.adapter.saved.config import KEEP_AS_ADAPTER

# What `layer_replication` changes.
_DEPTH_KEYS = ("num_hidden_layers", "n_layer", "layer_types")


def merge_in_memory(trained: TrainedAdapter, folder: Path) -> tuple[dict[str, Any], bool]:
    """Saves the merged model in float32. Returns changes to the base's config, and whether weights came untied."""
    model = load_unmerged(trained, whole=True)
    ties = dict(model.get_base_model().all_tied_weights_keys)
    _give_each_module_its_own_weights(model)
    try:
        merged = model.merge_and_unload()
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"peft cannot merge this adapter ({summary_of(error)}). {KEEP_AS_ADAPTER}") from None

    state = merged.state_dict()
    untied = any(not torch.equal(state[copy], state[original]) for copy, original in ties.items())
    if not untied:
        state = {name: tensor for name, tensor in state.items() if name not in ties}
    merged.save_pretrained(folder, state_dict=state)
    before, after = trained.model.read_config().to_dict(), merged.config.to_dict()
    return {key: after[key] for key in _DEPTH_KEYS if key in after and after[key] != before.get(key)}, untied


def _give_each_module_its_own_weights(model: Any) -> None:
    """Copies shared weights. peft merges in place, so a delta would change every module that shares one."""
    seen = set()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.data_ptr() in seen:
                setattr(module, name, torch.nn.Parameter(weight.detach().clone()))
            seen.add(weight.data_ptr())
