"""Tells which tensors are the same one, under the names that different tools give them."""

import re
from collections.abc import Iterable


def plain_spelling(name: str) -> str:
    """Old checkpoints call a layer norm's weight and bias gamma and beta."""
    return re.sub(r"(?<=LayerNorm\.)gamma$", "weight", re.sub(r"(?<=LayerNorm\.)beta$", "bias", name))


def counterparts(stored: Iterable[str], planned: Iterable[str]) -> dict[str, str]:
    """Pairs another tool's tensor names with ours. Either side may carry the model's prefix."""
    ours = {plain_spelling(name): name for name in planned}
    ours_without_prefix = {name.partition(".")[2]: original for name, original in ours.items()}
    pairs = {}
    for name in stored:
        plain = plain_spelling(name)
        if match := ours.get(plain) or ours.get(plain.partition(".")[2]) or ours_without_prefix.get(plain):
            pairs[name] = match
    return pairs
