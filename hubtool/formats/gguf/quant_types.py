"""The types of GGUF file that a release can hold, and their files' names. This needs no `gguf` extra."""

import math
import re
from collections.abc import Iterable, Mapping

from hubtool.recipes.schema import Recipe
from hubtool.tensors.lazy import Shape

FLOAT_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
WRITTEN_IN_PYTHON = (*FLOAT_TYPES.values(), "Q8_0")
# Each type that llama-quantize makes with no importance matrix, and an upper bound on its bits for each weight.
BITS_BY_TYPE = {
    **{"F32": 32, "F16": 16, "BF16": 16, "Q8_0": 8.5, "MXFP4_MOE": 8.5, "Q6_K": 6.8},
    **{"Q5_1": 6.2, "Q5_K_M": 6.1, "Q5_K_S": 5.8, "Q5_0": 5.7, "Q4_K_M": 5.4, "Q4_1": 5.2, "Q4_K_S": 4.9},
    **{"IQ4_NL": 4.9, "Q4_0": 4.7, "IQ4_XS": 4.7, "Q3_K_L": 4.6, "Q3_K_M": 4.3, "IQ3_M": 4.0, "Q3_K_S": 3.8},
    **{"IQ3_S": 3.8, "Q2_K": 3.4, "TQ2_0": 2.4, "TQ1_0": 2.0, "Q1_0": 1.4},
}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
PROJECTOR_PREFIX = "mmproj-"
# Not `.gguf`, though it is in that format, or tools that look for a model in the repo could take it for one.
IMATRIX_NAME = "imatrix.dat"
WITHOUT_IMATRIX = "To quantize without an importance matrix, pass --set imatrix=false."
_OLLAMAS_DEFAULT = "Q4_K_M"
_FILE_NAME = re.compile(rf".*-(?P<type>{'|'.join(BITS_BY_TYPE)})(-\d{{5}}-of-\d{{5}})?\.gguf")


def stated_types(recipe: Recipe) -> list[str]:
    """Returns the recipe's types, with the one to run by default last."""
    return in_order({ALIASES.get(name.upper(), name.upper()) for name in recipe.quant_types})


def uses_imatrix(quant_type: str) -> bool:
    """The ternary and 1-bit types have no choices that an importance matrix could guide."""
    return BITS_BY_TYPE["Q2_K"] <= BITS_BY_TYPE[quant_type] < 8


def in_order(quant_types: Iterable[str]) -> list[str]:
    """Sorts types by how well they suit most users, the best last: Q4_K_M, and then the nearest to it in size."""
    return sorted(
        quant_types,
        key=lambda quant_type: (-abs(math.log(BITS_BY_TYPE[quant_type] / BITS_BY_TYPE[_OLLAMAS_DEFAULT])), quant_type),
    )


def file_names(model: str, quant_type: str, parts: int) -> list[str]:
    if parts == 1:
        return [f"{model}-{quant_type}.gguf"]
    return [f"{model}-{quant_type}-{part + 1:05}-of-{parts:05}.gguf" for part in range(parts)]


def files_by_type(names: Iterable[str]) -> dict[str, list[str]]:
    """Returns the files of each type in a release, in the order of `in_order`."""
    found: dict[str, list[str]] = {}
    for name in sorted(names):
        if "/" not in name and not name.startswith(PROJECTOR_PREFIX) and (match := _FILE_NAME.fullmatch(name)):
            found.setdefault(match["type"], []).append(name)
    return {quant_type: found[quant_type] for quant_type in in_order(found)}


def stays_float32(name: str, shape: Shape) -> bool:
    """Whether llama.cpp needs the tensor in float32 in a file of any type, as it does vectors and routers."""
    return len(shape) == 1 or "ffn_gate_inp" in name


def estimated_bytes(name: str, shape: Shape, quant_type: str) -> int:
    """Returns at least a tensor's size. llama-quantize keeps more bits for some, and for rows that fill no block."""
    bits = BITS_BY_TYPE[quant_type]
    if stays_float32(name, shape):
        bits = 32
    elif shape[-1] % 32:
        bits = max(bits, 16)
    elif shape[-1] % 256 or not re.search(r"\.\d+\.", name):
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


def split_evenly(sizes: Mapping[str, int], count: int) -> list[list[str]]:
    """Returns the tensors of `count` files of similar size, in order."""
    groups: list[list[str]] = [[]]
    total, done = sum(sizes.values()), 0
    for place, (name, size) in enumerate(sizes.items()):
        is_due = done + size / 2 > total * len(groups) / count or len(sizes) - place <= count - len(groups)
        if groups[-1] and len(groups) < count and is_due:
            groups.append([])
        groups[-1].append(name)
        done += size
    return groups
