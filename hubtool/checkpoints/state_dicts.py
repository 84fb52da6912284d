"""Finds a model's weights among everything that a training script saved with them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hubtool.checkpoints.stand_ins import StandIn
from hubtool.checkpoints.unpickler import Unpickled
from hubtool.common.errors import InputError, first_few
from hubtool.tensors.lazy import LazyTensor

Keys = tuple[Any, ...]
"""The path of keys from the top of a file to a value in it."""

_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "net", "module", "model_state")
_AVERAGED = re.compile(r"(^|[_.])(ema|swa)([_.]|$)", re.I)
_LIGHTNING_TRAINED_KEY = "current_model_state"
_TRAINING_STATE = re.compile(
    r"(^|_)(optim|optimizers?|opt|schedulers?|scaler|criterion|loss|rng|loops|callbacks|metrics?|dataloader)(_|\d|$)",
    re.I,
)
_DEPTH = 3


@dataclass(frozen=True)
class StateDicts:
    usual: Keys
    trained: Keys
    averaged: Keys | None
    """A running average of the trained weights, such as an EMA."""
    others: list[str]
    """Further sets of tensors that are not known to be training state."""


def find_state_dicts(saved: Unpickled, path: Path) -> StateDicts:
    found = list(_state_dicts(saved.content, ()))
    usual = _usual_keys(found)
    loaded = f'torch.load({str(path)!r}, map_location="cpu", weights_only=False)'
    if usual is None and (model := _pickled_model(saved.content)) is not None:
        raise InputError(
            f"{path} holds a whole pickled model, and loading that runs code. If you trust it, resave its weights: "
            f'torch.save({loaded}{_subscripts(model)}.state_dict(), "weights.pth")'
        )
    if saved.foreign:
        advice = f'torch.save({loaded}{_subscripts(usual or ())}, "weights.pth")'
        raise InputError(
            f"{path} refers to {first_few(saved.foreign)}, and loading that runs code. "
            + ("It has no weights." if usual is None else f"If you trust it, resave its weights: {advice}")
        )
    if usual is None and saved.content == {}:
        usual = ()
    if usual is None:
        holds = f"weights under {first_few(map(dotted, found))}, and" if found else "no state dict, and"
        raise InputError(
            f"{path} holds {holds} nothing says which is the model. "
            'Save that alone: torch.save(model.state_dict(), "weights.pth")'
        )
    rest = [keys for keys in found if keys != usual]
    if (_LIGHTNING_TRAINED_KEY,) in rest:
        trained: Keys = (_LIGHTNING_TRAINED_KEY,)
        averaged: Keys | None = usual
    else:
        trained, averaged = usual, next((keys for keys in rest if is_average(dotted(keys))), None)
    return StateDicts(usual, trained, averaged, [dotted(keys) for keys in rest if keys not in (trained, averaged)])


def entry_at(content: Any, keys: Keys) -> Any:
    for key in keys:
        content = content[key]
    return content


def tensors_at(content: Any, keys: Keys) -> dict[str, LazyTensor]:
    return {
        str(name): replace(value, sources=frozenset({str(name)}))
        for name, value in entry_at(content, keys).items()
        if isinstance(value, LazyTensor)
    }


def _state_dicts(value: Any, keys: Keys) -> Iterator[Keys]:
    if not isinstance(value, dict) or len(keys) > _DEPTH:
        return
    tensors = {str(name): entry for name, entry in value.items() if isinstance(entry, LazyTensor)}
    are_scores = bool(keys) and not any(tensor.shape for tensor in tensors.values())
    # Some scripts put the step, or the optimizer, among the weights. A score saved as a tensor has no dot in its name.
    if tensors and not are_scores and (len(tensors) == len(value) or any("." in name for name in tensors)):
        yield keys
    for key, entry in value.items():
        if not _TRAINING_STATE.search(str(key)):
            yield from _state_dicts(entry, (*keys, key))


def _usual_keys(found: list[Keys]) -> Keys | None:
    trained = [keys for keys in found if not is_average(dotted(keys))] or found
    named = [keys for keys in trained if keys and keys[-1] in _USUAL_KEYS]
    if named:
        return min(named, key=lambda keys: (len(keys), _USUAL_KEYS.index(keys[-1])))
    return trained[0] if len(trained) == 1 or () in trained else None


def is_average(name: str) -> bool:
    return bool(_AVERAGED.search(name))


def _pickled_model(content: Any) -> Keys | None:
    entries = content.items() if isinstance(content, dict) else ()
    for keys, value in [((), content), *(((key,), entry) for key, entry in entries)]:
        is_module = isinstance(value, StandIn) and isinstance(value.state, dict) and "_modules" in value.state
        if is_module and not _TRAINING_STATE.search(dotted(keys)):
            return keys
    return None


def _subscripts(keys: Keys) -> str:
    return "".join(f"[{key!r}]" for key in keys)


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))
