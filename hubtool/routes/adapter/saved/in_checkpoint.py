"""Splits a peft model's state dict into its base and its LoRA, and works out the LoRA's config."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hubtool.checkpoints.wrappers import Naming
from hubtool.common.errors import InputError, first_few
from hubtool.routes.adapter.saved.config import CONFIG_NAME
from hubtool.routes.adapter.saved.keys import PEFT_PREFIX, WRAPPERS
from hubtool.tensors.lazy import LazyTensor, as_source_tensors

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(embedding_)?A(\.|$)")
_OF_THE_ADAPTER = re.compile(
    r"(?P<start>.+\.(lora_\w+|trainable_tokens_delta|modules_to_save))(\.(?!(weight|bias)$)(?P<adapter>[^.]+))?(?P<end>.*)"
)


@dataclass(frozen=True)
class Split:
    adapter: dict[str, LazyTensor]
    """Under the keys that peft saves."""
    base: dict[str, LazyTensor]
    """Empty if the checkpoint holds only what was trained."""
    saved_modules: list[str]
    skipped: dict[str, str]

    @property
    def ranks(self) -> dict[str, int]:
        """The rank of each adapted module."""
        factors = ((_FACTOR.match(name), tensor) for name, tensor in self.adapter.items())
        return {match["module"].removeprefix(PEFT_PREFIX): tensor.shape[0] for match, tensor in factors if match}


def holds_lora(names: Iterable[str]) -> bool:
    return any(map(_FACTOR.match, names))


def split(namings: list[Naming], label: str) -> Split:
    naming = _of_the_peft_model(namings, label)
    tensors = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in naming.tensors.items()}
    parts = {name: match for name in tensors if (match := _OF_THE_ADAPTER.fullmatch(name))}
    if len(adapters := {match["adapter"] for match in parts.values()} - {None}) > 1:
        raise InputError(
            f"{label} holds the adapters {first_few(sorted(adapters))}. Leave out all but one, as with "
            f"--set 'ignore=*.{max(adapters)}.*'"
        )
    is_whole = _is_whole(tensors)
    adapter, base, saved_modules = {}, {}, set()
    for name, tensor in tensors.items():
        if match := parts.get(name):
            module = match["start"].removesuffix(".modules_to_save")
            saved_modules |= {module} - {match["start"]}
            adapter[PEFT_PREFIX + module + match["end"]] = tensor
        elif is_whole:
            base[WRAPPERS.sub("", name)] = tensor
        else:
            adapter[PEFT_PREFIX + name] = tensor
            # peft saves a module that it trained as a copy under the plain name. A weight tied to it did not follow.
            if name.endswith(".weight") and not WRAPPERS.search(name):
                saved_modules.add(name.removesuffix(".weight"))
    return Split(as_source_tensors(adapter), as_source_tensors(base), sorted(saved_modules), naming.skipped)


def _is_whole(names: Iterable[str]) -> bool:
    listed = set(names)
    return all(f"{match['module']}.base_layer.weight" in listed for name in listed if (match := _FACTOR.match(name)))


def _of_the_peft_model(namings: list[Naming], label: str) -> Naming:
    for naming in reversed(namings):
        if all(name.startswith(PEFT_PREFIX) for name in naming.tensors):
            return naming
    names = namings[-1].tensors
    if outside := [name for name in names if PEFT_PREFIX not in name]:
        if len(outside) == len(names):  # transformers' `add_adapter` wraps the layers and not the model
            return namings[-1] if _is_whole(names) else namings[0]
        raise InputError(
            f"{label} holds {first_few(outside)} beside its peft model. If the model does not need them, leave them "
            "out with --set ignore=PATTERN."
        )
    raise InputError(f"{label} holds several peft models. Leave out all but one with --set ignore=PATTERN.")


def config_of(found: Split, saved: dict[str, Any] | None, alpha: float | None, label: str) -> dict[str, Any]:
    """Returns the values of an adapter config: the `saved` ones, or else what the tensors and `alpha` say."""
    if saved is not None:
        if alpha is not None and alpha != saved.get("lora_alpha"):
            raise InputError(f"Training saved lora_alpha={saved.get('lora_alpha')}, and not {alpha:g}. Remove yours.")
        # A method such as PiSSA changes the base before training. A base from the checkpoint has that change.
        return saved | ({"init_lora_weights": True} if found.base else {})
    if alpha is None:
        raise InputError(
            f"{label} holds a LoRA, but not its alpha, and a wrong one gives another model. Pass the value that "
            f"training used with --set lora_alpha=NUMBER, or put the run's {CONFIG_NAME} beside the weights."
        )
    ranks = found.ranks
    rank = min(ranks.values())
    return {
        "peft_type": "LORA",
        "r": rank,
        "rank_pattern": {re.escape(module): size for module, size in ranks.items() if size != rank},
        "lora_alpha": alpha,
        "target_modules": sorted(ranks),
        "modules_to_save": found.saved_modules or None,
        "use_dora": any(".lora_magnitude_vector" in name for name in found.adapter),
        "lora_bias": any(name.endswith(".lora_B.bias") for name in found.adapter),
    }
