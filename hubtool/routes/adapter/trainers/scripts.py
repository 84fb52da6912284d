"""LLaMA-Factory, ms-swift, axolotl and other scripts that save their arguments as text."""

import re
from pathlib import Path

from hubtool.routes.adapter.saved.run import Run
from hubtool.routes.adapter.trainers.base import QuantizationSign, Trainer
from hubtool.tensors.lazy import Tensors

# As axolotl and older versions of peft write it in a README, and LLaMA-Factory and ms-swift in their settings.
_MENTION = re.compile(
    r"""(?i)\b_?load_in_(?P<flag>[48])bit["']?\s*[:=]\s*true|\b(?:quantization_bit|quant_bits)["']?\s*:\s*["']?(?P<bits>[48])\b"""
    r"|\badapter:\s*qlora\b"
)
_SETTINGS_FILES = re.compile(r"[^/]*\.ya?ml|[^/]*(args|arguments|config|hparams)[^/]*\.json")
_LATER_STAGES = ("dpo", "kto", "ppo", "grpo", "cpo", "simpo")


class Scripts(Trainer):
    def applies_to(self, run: Run) -> bool:
        return True  # a script may name its files anything, so each question looks for its own sign

    def quantization(self, run: Run, tensors: Tensors) -> QuantizationSign | None:
        for path in (*run.paths(_SETTINGS_FILES).values(), *run.here_or_above("README.md")):
            text = path.read_text(encoding="utf-8", errors="replace")
            if found := _MENTION.search(text):
                kind = "int8" if "8" in (found["flag"], found["bits"]) else _four_bit_kind(text)
                return QuantizationSign(f"{path} says that the base was quantized in training", kind, is_proof=True)
        return None

    def earlier_adapters(self, run: Run) -> tuple[Path, list[str]] | None:
        """LLaMA-Factory merges the adapters that it is given, except the last if it goes on training that one."""
        for path, values in run.arguments.items():
            given = values.get("adapter_name_or_path") or []
            names = [str(name).strip() for name in (given if isinstance(given, list) else str(given).split(","))]
            if merged := names if values.get("create_new_adapter") else names[:-1]:
                return path, merged
        return None

    def later_stage(self, run: Run) -> str | None:
        for values in run.arguments.values():
            stage = values.get("stage") or values.get("rlhf_type")
            # These scripts name the adapters that they load, so a run that names some has told all.
            if stage in _LATER_STAGES and not (values.get("adapter_name_or_path") or values.get("adapters")):
                return str(stage).upper()
        return None


def _four_bit_kind(text: str) -> str:
    kind = "fp4" if re.search(r"""quant(ization)?_type["']?\s*:\s*["']?fp4""", text) else "nf4"
    is_single = re.search(r"""(?i)double_quant(ization)?["']?\s*:\s*false""", text)
    return kind if is_single else f"{kind}-double"  # the default of all these trainers
