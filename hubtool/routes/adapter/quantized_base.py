"""Gives an adapter's base the values that it had in training, if bitsandbytes quantized it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from hubtool.checkpoints.bitsandbytes import LAYOUT_MARK, stored_matrices
from hubtool.checkpoints.recording import NotedQuantization
from hubtool.models.in_bitsandbytes import through_bitsandbytes
from hubtool.release.verification import Assumption
from hubtool.routes.adapter.saved.quantization import BaseQuantization
from hubtool.routes.base import Plan
from hubtool.runtime.errors import InputError, first_few
from hubtool.tensors.dtypes import is_float, named
from hubtool.tensors.lazy import Tensors
from hubtool.tensors.quantization import BLOCK_SIZE, Quantized, Stored8Bit, ToQuantize, dequantized

# Dequantizing rounds to the type that the base was loaded as, which only the recorder's notes tell.
_UNKNOWN_TYPE_ALLOWANCE = 0.01
_SAVE_THE_BASE = "For the exact weights, save the quantized base and pass it with --base."
_UNQUANTIZED = Assumption(
    "the base was not quantized in training", "State it with --base-quantization (none, nf4, ...), or record outputs."
)
# By kind: why a rebuilt base is not exactly the trained one, and how far that may move the outputs.
_INEXACT = {
    "nf4-double": (
        Assumption("nf4's rebuilt scales, which differ by device in the fourth digit, are near enough", _SAVE_THE_BASE),
        0.005,
    ),
    **dict.fromkeys(
        ("fp4", "fp4-double"),
        (
            Assumption(
                "fp4's rebuilt codes, of which a GPU chooses about 1% differently, are near enough", _SAVE_THE_BASE
            ),
            0.05,
        ),
    ),
    "int8": (
        Assumption("the rounding of activations in 8-bit training did not matter", "No merged model can repeat it."),
        0.25,
    ),
}


@dataclass(frozen=True)
class TrainedBase:
    tensors: Tensors
    """What the adapter is merged into."""
    in_library: Tensors
    """The same from bitsandbytes itself, for the truth."""
    quantized: frozenset[str]
    kind: str | None = None


def stored_base(tensors: Tensors, label: str) -> TrainedBase:
    """Returns a base as its files hold it, with what bitsandbytes stored dequantized."""
    matrices = stored_matrices(tensors, label)
    is_8_bit = any(isinstance(matrix, Stored8Bit) for matrix in matrices.values())
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(LAYOUT_MARK)}
    base = _with_values_of(matrices, tensors)
    if packed := [name for name, t in base.tensors.items() if not is_float(t.dtype) and name.endswith("weight")]:
        raise InputError(
            f"The base {label} is quantized ({first_few(packed, 1)}), and not by bitsandbytes. Pass the "
            "full-precision model that it was made from with --base, and --merge-into original."
        )
    return replace(base, kind="int8") if is_8_bit else base


def quantized_base(base: Tensors, quantization: BaseQuantization, names: Collection[str]) -> TrainedBase:
    """Returns a full-precision base with the named weights quantized, as training loaded it."""
    kind, _, double = str(quantization.kind).partition("-")
    noted = quantization.noted or NotedQuantization(kind=kind)
    matrices = {
        name: ToQuantize(
            base[name], kind, bool(double), named(noted.dtype or "float32"), noted.block_size or BLOCK_SIZE
        )
        for name in names
    }
    return replace(_with_values_of(matrices, base), kind=quantization.kind)


def _with_values_of(matrices: Mapping[str, Quantized], tensors: Tensors) -> TrainedBase:
    ours = {name: dequantized(matrix) for name, matrix in matrices.items()}
    used = {source for tensor in ours.values() for source in tensor.sources}
    rest = {name: tensor for name, tensor in tensors.items() if name in ours or name not in used}
    return TrainedBase(
        rest | ours, rest | {name: through_bitsandbytes(matrix) for name, matrix in matrices.items()}, frozenset(ours)
    )


def with_assumptions(plan: Plan, quantization: BaseQuantization, base: TrainedBase) -> Plan:
    """Returns the plan with what its verdict must say of the base."""
    caveat, allowance = _INEXACT.get(str(base.kind), (None, 0.0))
    if base.kind and not (quantization.is_stored or quantization.noted):
        allowance = max(allowance, _UNKNOWN_TYPE_ALLOWANCE)
    return replace(
        plan,
        assumptions=() if quantization.is_known else (_UNQUANTIZED,),
        caveats=(caveat,) if caveat else (),
        allowance=allowance,
        is_merged_into_original=quantization.merges_into_original,
    )
