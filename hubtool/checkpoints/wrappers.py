"""Unwraps a model's tensor names from a trainer's wrappers: DDP, torch.compile, an EMA, a Lightning module."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hubtool.checkpoints.accounting import is_ignored
from hubtool.checkpoints.checkpoint import Checkpoint
from hubtool.checkpoints.state_dicts import is_average
from hubtool.common.errors import InputError
from hubtool.common.progress import log
from hubtool.tensors.lazy import LazyTensor

IGNORED = "the recipe's `ignore`"
# These can wrap any layer, so they occur anywhere in a name.
_ANYWHERE = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_TRAINERS_OWN = {
    "a loss's buffers": re.compile(r"(\w+_)?(criterion|loss)(_\w+)?\.\w+|(class|pos)_weights?"),
    "an average's step count": re.compile(r"n_averaged|initted|step"),
}


@dataclass(frozen=True)
class Naming:
    """The tensors under the names that they have at one depth of wrapping."""

    tensors: dict[str, LazyTensor]
    skipped: dict[str, str]
    """The tensors left out, by their names in the source, each with the rule that leaves it out."""

    def without(self, rules: dict[str, str]) -> "Naming":
        skipped = {source: rule for name, rule in rules.items() for source in self.tensors[name].sources}
        return Naming({name: t for name, t in self.tensors.items() if name not in rules}, self.skipped | skipped)


@dataclass(frozen=True)
class Unwrapped:
    checkpoint: Checkpoint
    """The set of weights that was chosen."""
    namings: list[Naming]
    """One for each depth, from the outermost to the innermost. Only the model's class can tell which is right."""
    is_averaged: bool | None


def without_repeated_prefix(name: str) -> str:
    """Mends the names that transformers 5.5 saved for Qwen3.5, which repeat `language_model.`."""
    once = re.sub(r"^model\.(language_model\.)+", "model.language_model.", name)
    return re.sub(r"^model\.language_model\.visual\.", "model.visual.", once)


def trainers_rule_for(name: str) -> str | None:
    return next((rule for rule, pattern in _TRAINERS_OWN.items() if pattern.fullmatch(name)), None)


def unwrap(checkpoint: Checkpoint, *, ema: bool | None, ignore: Sequence[str]) -> Unwrapped:
    if checkpoint.alternative and ema is not None and ema != checkpoint.is_averaged:
        checkpoint = replace(checkpoint.alternative, alternative=checkpoint)
    is_averaged = checkpoint.is_averaged
    naming = Naming(checkpoint.tensors, {})
    naming = naming.without({name: IGNORED for name in naming.tensors if is_ignored(name, ignore)})
    plain = {without_repeated_prefix(_ANYWHERE.sub("", name)): tensor for name, tensor in naming.tensors.items()}
    namings = [Naming(plain, naming.skipped)]
    while True:
        naming = namings[-1]
        rules = {name: rule for name in naming.tensors if (rule := trainers_rule_for(name))}
        children = {name.partition(".")[0] for name in naming.tensors if name not in rules}
        if len(children) == 2 and len(averages := set(filter(is_average, children))) == 1:
            is_averaged = bool(ema)
            [other] = children - averages if ema else averages
            rules |= {name: "the other set of weights" for name in naming.tensors if name.startswith(f"{other}.")}
            children.discard(other)
        inner = naming.without(rules)
        if len(children) != 1 or not all("." in name for name in inner.tensors):
            break
        namings.append(Naming({name.partition(".")[2]: t for name, t in inner.tensors.items()}, inner.skipped))
    is_average_alone = "n_averaged" in checkpoint.tensors or is_average(checkpoint.key)
    if is_averaged is None and ema is not None and ema != is_average_alone:
        holds = "no averaged (EMA) weights" if ema else "only averaged (EMA) weights"
        raise InputError(f"The checkpoint holds {holds}. Remove `ema`.")
    if is_averaged is not None and ema is None:
        taken, other = ("averaged (EMA)", "trained") if is_averaged else ("trained", "averaged (EMA)")
        where = f", under {checkpoint.alternative.key}" if checkpoint.alternative else ""
        log.warning(
            f"Taking the {taken} weights. --set ema={str(not is_averaged).lower()} takes the {other} ones{where}."
        )
    return Unwrapped(checkpoint, namings, True if is_averaged is None and is_average_alone else is_averaged)
