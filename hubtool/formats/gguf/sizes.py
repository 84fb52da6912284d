"""The types of GGUF file that a release can hold, and their files' names. This needs no `gguf` extra."""

import math
import re
from collections.abc import Iterable, Mapping

from hubtool.recipes.schema import Recipe
from hubtool.runtime.errors import InputError
from hubtool.tensors.lazy import Shape

FLOAT_KINDS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
WRITTEN_IN_PYTHON = (*FLOAT_KINDS.values(), "Q8_0")
# Each type that llama-quantize makes with no importance matrix, and an upper bound on its bits for each weight.
BITS_BY_KIND = {
    **{"F32": 32, "F16": 16, "BF16": 16, "Q8_0": 8.5, "MXFP4_MOE": 8.5, "Q6_K": 6.8},
    **{"Q5_1": 6.2, "Q5_K_M": 6.1, "Q5_K_S": 5.8, "Q5_0": 5.7, "Q4_K_M": 5.4, "Q4_1": 5.2, "Q4_K_S": 4.9},
    **{"IQ4_NL": 4.9, "Q4_0": 4.7, "IQ4_XS": 4.7, "Q3_K_L": 4.6, "Q3_K_M": 4.3, "IQ3_M": 4.0, "Q3_K_S": 3.8},
    **{"IQ3_S": 3.8, "Q2_K": 3.4, "TQ2_0": 2.4, "TQ1_0": 2.0, "Q1_0": 1.4},
}
_ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
_OLLAMAS_DEFAULT = "Q4_K_M"
_FILE_NAME = re.compile(rf".*-(?P<kind>{'|'.join(BITS_BY_KIND)})(-\d{{5}}-of-\d{{5}})?\.gguf")


def stated_kinds(recipe: Recipe) -> list[str]:
    """Returns the recipe's types, with the one to run by default last. Raises if one is not known."""
    stated = [word.upper() for word in (recipe.quantize or "").split(",") if word]
    kinds = {_ALIASES.get(kind, kind) for kind in stated}
    if unknown := sorted(kinds - BITS_BY_KIND.keys()):
        raise InputError(
            f"hubtool does not quantize to '{unknown[0].lower()}'. These need no importance matrix: "
            f"{', '.join(BITS_BY_KIND).lower()}."
        )
    return in_order(kinds)


def in_order(kinds: Iterable[str]) -> list[str]:
    """Sorts types by how well they suit most users, the best last: Q4_K_M, and then the nearest to it in size."""
    return sorted(kinds, key=lambda kind: (-abs(math.log(BITS_BY_KIND[kind] / BITS_BY_KIND[_OLLAMAS_DEFAULT])), kind))


def file_names(model: str, kind: str, parts: int) -> list[str]:
    if parts == 1:
        return [f"{model}-{kind}.gguf"]
    return [f"{model}-{kind}-{part + 1:05}-of-{parts:05}.gguf" for part in range(parts)]


def files_by_kind(names: Iterable[str]) -> dict[str, list[str]]:
    """Returns the files of each type in a release, in the order of `in_order`."""
    found: dict[str, list[str]] = {}
    for name in sorted(names):
        if "/" not in name and (match := _FILE_NAME.fullmatch(name)):
            found.setdefault(match["kind"], []).append(name)
    return {kind: found[kind] for kind in in_order(found)}


def stays_float32(name: str, shape: Shape) -> bool:
    """Whether llama.cpp needs the tensor in float32 in a file of any type, as it does vectors and routers."""
    return len(shape) == 1 or "ffn_gate_inp" in name


def estimated_bytes(name: str, shape: Shape, kind: str) -> int:
    """Returns at least a tensor's size. llama-quantize keeps more bits for some, and for rows that fill no block."""
    bits = BITS_BY_KIND[kind]
    if stays_float32(name, shape):
        bits = 32
    elif shape[-1] % 32:
        bits = max(bits, 16)
    elif shape[-1] % 256 or not name.startswith("blk."):
        bits = max(bits, 8.5)
    return math.ceil(math.prod(shape) * bits / 8) + 32


def split_into_groups(sizes: Mapping[str, int], header_bytes: int, limit: int) -> list[list[str]]:
    """Returns the tensors of each file, in order. Only the first file has the header."""
    groups: list[list[str]] = [[]]
    used = header_bytes
    for name, size in sizes.items():
        if groups[-1] and used + size > limit:
            groups.append([])
            used = 0
        groups[-1].append(name)
        used += size
    return groups
