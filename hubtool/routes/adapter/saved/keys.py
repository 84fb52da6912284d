"""Sorts an adapter's tensors by what they do, whichever version of peft named them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from hubtool.common.errors import InputError
from hubtool.tensors.lazy import LazyTensor, Tensors

PEFT_PREFIX = "base_model.model."
_PART = re.compile(
    r"(?P<module>.+)\.(?P<part>lora_\w+|trainable_tokens_delta)(?:\.(?!weight|bias)[^.]+)?(?:\.weight|(?P<bias>\.bias))?"
)
WRAPPERS = re.compile(r"\.(token_adapter|base_layer|original_module)(?=\.|$)")
_SAVED_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


def bare_key(key: str) -> str:
    """Returns the key without the prefixes that peft, torch.compile and DataParallel add, sometimes twice."""
    return re.sub(r"^(?:base_model\.model\.|_orig_mod\.|module\.)+", "", key).replace("._orig_mod.", ".")


@dataclass
class AdapterTensors:
    parts: dict[str, dict[str, LazyTensor]] = field(default_factory=dict)
    """By module: its low-rank factors and the like."""
    tokens: dict[str, LazyTensor] = field(default_factory=dict)
    """By embedding module: its trained rows."""
    saved: dict[str, LazyTensor] = field(default_factory=dict)
    """By weight: the copy that `modules_to_save` trained, which a tied weight does not follow."""
    in_place: dict[str, LazyTensor] = field(default_factory=dict)
    """By weight: a new value for the base's own tensor, which a tied weight follows."""
    skipped: dict[str, str] = field(default_factory=dict)

    def weight_names(self) -> set[str]:
        return {*self.saved, *self.in_place, *(f"{module}.weight" for module in (*self.parts, *self.tokens))}

    def renamed(self, new_name: Callable[[str], str]) -> "AdapterTensors":
        def module(name: str) -> str:
            return new_name(f"{name}.weight").removesuffix(".weight")

        return AdapterTensors(
            {module(name): parts for name, parts in self.parts.items()},
            {module(name): rows for name, rows in self.tokens.items()},
            {new_name(name): tensor for name, tensor in self.saved.items()},
            {new_name(name): tensor for name, tensor in self.in_place.items()},
            self.skipped,
        )


def sort_tensors(tensors: Tensors, is_saved_module: Callable[[str], bool]) -> AdapterTensors:
    found = AdapterTensors()
    for key in sorted(tensors, key=lambda key: (".modules_to_save." in key, key)):  # a plain key before its copy
        name, tensor = bare_key(key), tensors[key]
        plain = _SAVED_COPY.sub("", WRAPPERS.sub("", name))
        if ".ranknum" in name:
            found.skipped[key] = "AdaLoRA's rank counter"
        elif _SAVED_COPY.search(name) and plain in found.saved:
            found.skipped[key] = "peft's second copy of a saved module"
        elif match := _PART.fullmatch(name):
            if match["part"] == "trainable_tokens_delta":
                _put(found.tokens, match["module"].removesuffix(".token_adapter"), tensor, key)
            else:
                _put(found.parts.setdefault(match["module"], {}), match["part"] + (match["bias"] or ""), tensor, key)
        elif _SAVED_COPY.search(name) or (plain == name and is_saved_module(name.rpartition(".")[0])):
            _put(found.saved, plain, tensor, key)
        elif plain in found.in_place:
            found.skipped[key] = "peft's second copy of a saved module"
        else:
            found.in_place[plain] = tensor
    return found


def _put(table: dict[str, LazyTensor], name: str, tensor: LazyTensor, key: str) -> None:
    if name in table:
        raise InputError(f"The file holds more than one adapter ({key}). Save one alone, with `save_pretrained`.")
    table[name] = tensor
