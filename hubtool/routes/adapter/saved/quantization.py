"""Works out whether, and how, the base was quantized in training: from flags, the recorder's notes and files."""

import re
from dataclasses import dataclass
from typing import Any

from hubtool.checkpoints.recording import NotedQuantization, Notes
from hubtool.common.errors import InputError
from hubtool.common.progress import log
from hubtool.recipes.schema import Recipe
from hubtool.routes.adapter.saved.run import TRAINING_ARGS, Run
from hubtool.routes.adapter.stored_formats import BITSANDBYTES, STORED_FORMATS, StoredFormat, format_of
from hubtool.routes.adapter.trainers.base import QuantizationSign
from hubtool.routes.adapter.trainers.mlx_lm import FUSE_ADVICE
from hubtool.routes.adapter.trainers.table import trainers_of
from hubtool.routes.base import Request
from hubtool.tensors.lazy import Tensors

KINDS = ("nf4", "nf4-double", "fp4", "fp4-double", "int8")
_IN_A_NAME = re.compile(r"(?i)(?:[-_.](?:unsloth|bnb))*[-_.]([48]-?bit|gptq|awq|fp8).*")


@dataclass(frozen=True)
class BaseQuantization:
    kind: str | None = None
    """How training quantized a full-precision base on loading it."""
    stored: StoredFormat | None = None
    """The format of a base whose files are quantized already."""
    is_known: bool = True
    merges_into_original: bool = False
    noted: NotedQuantization | None = None
    is_from_training_args: bool = False
    """Whether Trainer's file decided it, which is then a source of the release."""

    @property
    def is_rebuilt(self) -> bool:
        """Whether hubtool quantizes a full-precision base again, to merge into that."""
        return bool(self.kind) and not self.merges_into_original


def base_quantization(
    request: Request, run: Run, adapter: Tensors, notes: Notes | None, base_label: str, base_config: dict[str, Any]
) -> BaseQuantization:
    """Returns how to treat the base. Raises if the files show or hint that it was quantized, and do not say how."""
    stated, into = request.recipe.base_quantization, request.recipe.merge_into
    if base_config.get("quantization_config") or base_config.get("quantization"):
        return BaseQuantization(stored=_stored_format(base_config, base_label, request.recipe))
    if stated or notes:
        noted = notes.quantization if notes else None
        return _of_kind(stated or (noted.kind if noted else "none"), noted, into)
    signs = filter(None, [trainer.quantization(run, adapter) for trainer in trainers_of(run)])
    sign = max(signs, key=lambda sign: (bool(sign.settings), sign.is_proof), default=None)
    # Earlier versions merged into the original weights where they did not read a sign, and their recipes do not say so.
    is_built = request.fetcher.from_manifest
    if sign and sign.settings and (TRAINING_ARGS in request.recipe.source.files or not is_built):
        log.info(f"{sign.finding}, as {sign.settings.kind}")
        return _of_kind(sign.settings.kind, sign.settings, into, is_from_training_args=True)
    in_name = _IN_A_NAME.search(str(run.adapter_config.get("base_model_name_or_path")))
    if into == "original" or (into is None and (in_name or (sign and sign.is_proof and is_built))):
        kind = _kind_named(in_name[1]) if in_name else sign.likely_kind if sign else "nf4"
        return BaseQuantization(kind, merges_into_original=True)
    if sign and not is_built:
        raise _needs_the_kind(sign)
    if into == "trained":
        raise InputError(
            f"Nothing says how the base was quantized. Pass --base-quantization with one of {', '.join(KINDS)}."
        )
    return BaseQuantization(is_known=False)


def _of_kind(
    kind: str, noted: NotedQuantization | None, into: str | None, *, is_from_training_args: bool = False
) -> BaseQuantization:
    if kind == "none":
        return BaseQuantization()
    if kind in STORED_FORMATS and into != "original":
        raise InputError(f"Training loaded a base in {kind}. Pass that model, as it is stored, with --base.")
    if kind not in KINDS and into != "original":
        raise _other_method(f"Training quantized the base with {kind}")
    return BaseQuantization(
        kind, merges_into_original=into == "original", noted=noted, is_from_training_args=is_from_training_args
    )


def _needs_the_kind(sign: QuantizationSign) -> InputError:
    how = f"most likely with --base-quantization {sign.likely_kind} (the others are {_other_kinds(sign.likely_kind)})"
    if not sign.is_proof:
        return InputError(
            f"{sign.finding}, so the base may have been quantized in training. If it was, say how, {how}. If it was "
            "not, pass --base-quantization none."
        )
    return InputError(
        f"{sign.finding}, so the adapter must be merged into the quantized weights. Say how they were quantized, "
        f"{how}. For the usual merge, which is not the trained model, pass --merge-into original."
    )


def _other_kinds(kind: str) -> str:
    return ", ".join(other for other in (*KINDS, "none") if other != kind)


def without_quantization_suffix(name: str) -> str:
    return _IN_A_NAME.sub("", name)


def _kind_named(word: str) -> str:
    """Returns the kind that a repo's name stands for. Unsloth's 4-bit repos are doubly quantized."""
    return {"4": "nf4-double", "8": "int8"}.get(word[0], word.lower())


def _stored_format(base_config: dict[str, Any], label: str, recipe: Recipe) -> StoredFormat:
    """Returns the format of a quantized base. Raises if hubtool cannot read it, or if the recipe contradicts it."""
    if isinstance(of_mlx := base_config.get("quantization"), dict) and "group_size" in of_mlx:
        raise InputError(f"The base {label} is quantized by mlx, which hubtool does not read. {FUSE_ADVICE}")
    settings = base_config.get("quantization_config")
    settings = settings if isinstance(settings, dict) else {}
    stored = format_of(settings)
    if stored is None:
        raise _other_method(f"The base {label} is quantized with {settings.get('quant_method', 'another library')}")
    if obstacle := stored.obstacle(settings):
        raise _other_method(f"The base {label} is quantized with {obstacle}")
    if recipe.merge_into == "original" or (stored is BITSANDBYTES and recipe.base_quantization == "none"):
        raise InputError(
            f"The base {label} is stored quantized, so it lacks the original weights. Pass the full-precision model "
            "that it was made from with --base."
        )
    if stored is not BITSANDBYTES and recipe.base_quantization in KINDS:
        raise InputError(
            f"The base {label} is stored quantized, and not by bitsandbytes. Leave out --base-quantization, or pass "
            "the model that training quantized with --base."
        )
    return stored


def _other_method(finding: str) -> InputError:
    return InputError(
        f"{finding}, and hubtool reads only bitsandbytes, FP8 and MXFP4. Pass the full-precision model with --base, "
        "and --merge-into original. That is near the trained model, and its card says that it is not the same."
    )
