"""trl, whose trainers load the model themselves, and so may have saved how."""

import re
from typing import get_args

from hubtool.checkpoints.recording import FloatName, NotedQuantization
from hubtool.checkpoints.stand_ins import StandIn, fields_of
from hubtool.routes.adapter.saved.run import Run, Values
from hubtool.routes.adapter.trainers.base import QuantizationSign, Trainer
from hubtool.tensors.dtypes import is_bfloat16
from hubtool.tensors.lazy import Tensors

_LATER_STAGES = "DPO|GRPO|KTO|RLOO|PPO|CPO|XPO|BCO|NashMD|GSPO"
_IN_A_CLASS = re.compile(rf"({_LATER_STAGES})Config$")
_IN_A_CARD = re.compile(rf"This model was trained with ({_LATER_STAGES})\b")


class Trl(Trainer):
    def applies_to(self, run: Run) -> bool:
        return True  # its files are Trainer's, so each question looks for its own sign

    def quantization(self, run: Run, tensors: Tensors) -> QuantizationSign | None:
        saved = run.training_args
        loading = fields_of(saved.values.get("model_init_kwargs")) if saved else {}
        if saved and (settings := _settings_in(loading)):
            finding = f"{saved.path} says that the base was quantized in training"
            return QuantizationSign(finding, settings.kind, is_proof=True, settings=settings if saved.is_own else None)
        is_of_trl = (saved and saved.class_name.startswith("trl.")) or re.search(r"^- trl$", run.cards, re.M)
        if is_of_trl and any(is_bfloat16(tensor.dtype) for key, tensor in tensors.items() if ".lora_A." in key):
            return QuantizationSign("trl saved the adapter in bfloat16, as it does for QLoRA")
        return None

    def later_stage(self, run: Run) -> str | None:
        class_name = run.training_args.class_name if run.training_args else ""
        found = _IN_A_CLASS.search(class_name) or _IN_A_CARD.search(run.cards)
        return found[1] if found else None


def _settings_in(loading: Values) -> NotedQuantization | None:
    """Returns the quantization among the arguments of `from_pretrained`, or None."""
    stated = {
        key.lstrip("_"): value for key, value in (fields_of(loading.get("quantization_config")) or loading).items()
    }
    if stated.get("load_in_8bit"):
        kind = "int8"
    elif stated.get("load_in_4bit"):
        kind = str(stated.get("bnb_4bit_quant_type", "fp4")) + "-double" * bool(stated.get("bnb_4bit_use_double_quant"))
    elif (method := stated.get("quant_method")) and not stated.get("dequantize"):
        kind = str(method.arguments[0] if isinstance(method, StandIn) and method.arguments else method).lower()
    else:
        return None
    if kind in ("bitsandbytes", "bits_and_bytes"):  # with both flags off
        return None
    dtype, skipped = loading.get("dtype") or loading.get("torch_dtype"), stated.get("llm_int8_skip_modules")
    return NotedQuantization(
        kind=kind,
        dtype=dtype if dtype in get_args(FloatName) else None,
        skipped_layers=list(map(str, skipped)) if isinstance(skipped, list) else None,
    )
