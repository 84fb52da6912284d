"""The tensors of a full checkpoint's release: under their class's names, with ties stored once."""

import re
from dataclasses import dataclass, replace
from typing import Any

from hubtool.checkpoints.checkpoint import Checkpoint
from hubtool.checkpoints.wrappers import Naming
from hubtool.common.errors import InputError, first_few
from hubtool.common.progress import log
from hubtool.models.layout import Layout
from hubtool.routes.full.classes import rule_for
from hubtool.tensors.dtypes import DType, is_float, is_known, named
from hubtool.tensors.lazy import LazyTensor
from hubtool.tensors.ops import same_values

_OF_AN_ADAPTER = re.compile(r"\.(lora_\w+|ia3_l|base_layer|modules_to_save)\.")


@dataclass(frozen=True)
class Weights:
    naming: Naming
    is_untied: bool
    """Whether the config ties tensors that were trained apart."""


def refuse_what_is_not_a_plain_model(label: str, checkpoint: Checkpoint) -> None:
    if parts := [name for name in checkpoint.tensors if _OF_AN_ADAPTER.search(name)]:
        raise InputError(
            f"{label} holds a peft adapter ({first_few(parts, 1)}). For a LoRA, pass --set family=lora-in-checkpoint. "
            'For another method, call model.save_pretrained("adapter") in training, and pass that folder with --base.'
        )
    refuse_quantized(label, checkpoint)


def refuse_quantized(label: str, checkpoint: Checkpoint) -> None:
    packed = [name for name, tensor in checkpoint.tensors.items() if not is_float(tensor.dtype)]
    if packed := [name for name in packed if name.endswith(("weight", "_blocks", "weight_packed"))]:
        raise InputError(f"{label} is quantized ({first_few(packed, 1)}). Pass the model in full precision.")


def weights_to_store(naming: Naming, layout: Layout, config: dict[str, Any]) -> Weights:
    naming = naming.without({name: rule for name in layout.unused_on_disk if (rule := rule_for(name))})
    if spare := [name for name in layout.unused_on_disk if name in naming.tensors]:
        log.info(f"Keeping {first_few(spare, 2)}, which {layout.class_name} does not use")
    # transformers 5 calls every T5 tied, so a head that the config keeps apart is no copy.
    apart = layout.head if config.get("tie_word_embeddings") is False else None
    copies, different = {}, []
    for group in layout.ties:
        stored = [layout.on_disk[name] for name in group if name in layout.on_disk and name != apart]
        for name in stored[1:]:
            if _are_same(naming.tensors[name], naming.tensors[stored[0]]):
                copies[name] = "tied to another tensor"
            else:
                different.append(name)
    if not different or apart or config.get("scale_decoder_outputs") is False:
        return Weights(naming.without(copies), is_untied=False)
    if config.get("is_encoder_decoder"):  # some of these scale their logits only while they are tied
        raise InputError(
            f"The config ties {first_few(different)} to the embedding, but their values differ. If they were "
            "trained apart, say so: --set config.tie_word_embeddings=false"
        )
    log.warning(f"The config ties {first_few(different)} to the embedding, but they were trained apart. Untying them.")
    return Weights(naming, is_untied=True)


def _are_same(first: LazyTensor, second: LazyTensor) -> bool:
    return replace(first, sources=second.sources) == second or same_values(first, second)


def stored_types(tensors: dict[str, LazyTensor], checkpoint: Checkpoint, config: dict[str, Any]) -> dict[str, DType]:
    """Returns each tensor's own dtype, or the config's if the trainer kept float32 master weights."""
    types = {name: tensor.dtype for name, tensor in tensors.items()}
    stated = str(config.get("dtype") or config.get("torch_dtype"))
    if checkpoint.has_master_weights and is_known(stated) and is_float(named(stated)):
        for name, tensor in tensors.items():
            # Models keep vectors such as a router's correction in float32, whatever their type.
            if is_float(tensor.dtype) and (len(tensor.shape) > 1 or name.endswith((".weight", ".bias"))):
                types[name] = named(stated)
    return types
