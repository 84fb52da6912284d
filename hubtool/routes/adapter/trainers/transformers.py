"""transformers and its Trainer, under which nearly every adapter is trained."""

import re
from dataclasses import replace

from hubtool.checkpoints.stand_ins import StandIn
from hubtool.models.settings import text_part
from hubtool.routes.adapter.saved.run import Run, Values
from hubtool.routes.adapter.trainers.base import Adapter, Base, QuantizationSign, Trainer
from hubtool.routes.adapter.trainers.older_peft import peft_version
from hubtool.tensors.lazy import Tensors

_OF_BITSANDBYTES = re.compile(r"(?i)(?!.*torch).*(8bit|bnb|paged).*")  # torchao has 8-bit optimizers too
_KEYS_OR_VALUES = re.compile(r"(?:language_model|\.model)\.layers\.(?P<layer>\d+)\.self_attn\.[kv]_(proj|norm)\.")
_VERSION_IN_A_CARD = re.compile(r"^- Transformers:? (\d+)\.", re.M)


class Transformers(Trainer):
    def applies_to(self, run: Run) -> bool:
        return True

    def adapter(self, adapter: Adapter, run: Run, base: Base) -> Adapter:
        """Drops the keys' and values' factors in Gemma's layers that share another's. Until 5.5 those were built."""
        config = text_part(base.config)
        if not str(config.get("model_type")).startswith(("gemma3n", "gemma4")):
            return adapter
        if not (shared := config.get("num_kv_shared_layers")):
            return adapter
        first = config["num_hidden_layers"] - shared
        unused = [key for key in adapter.tensors if (at := _KEYS_OR_VALUES.search(key)) and int(at["layer"]) >= first]
        if not unused:
            return adapter
        return replace(
            adapter.with_tensors({key: tensor for key, tensor in adapter.tensors.items() if key not in unused}),
            skipped=adapter.skipped | dict.fromkeys(unused, "never used, as the layer shares keys and values"),
        )

    def quantization(self, run: Run, tensors: Tensors) -> QuantizationSign | None:
        saved = {run.training_args.path: run.training_args.values} if run.training_args else {}
        for path, values in (saved | run.arguments).items():
            optimizer = values.get("optim")
            name = str(optimizer.arguments[0] if isinstance(optimizer, StandIn) and optimizer.arguments else optimizer)
            if _OF_BITSANDBYTES.fullmatch(name):
                return QuantizationSign(f"{path} names the optimizer {name.lower()}, which is bitsandbytes'")
        return None

    def quantized_experts(self, run: Run, base_config: Values, base: Tensors) -> str | None:
        """Version 4 had a Linear layer for each expert and for most routers, and quantized them. Version 5 does not."""
        version = _major_version(run)
        if version != 4:
            return "none" if version else None
        if not any(re.search(r"\.experts\.(expert_)?\d+\.", name) for name in base):
            return "none" if base_config.get("model_type") == "gpt_oss" else None  # stacked in version 4 already
        is_like_deepseek = "n_routed_experts" in text_part(base_config)  # whose router was a bare parameter
        return "experts" if is_like_deepseek else "experts-and-routers"


def _major_version(run: Run) -> int | None:
    if stated := _VERSION_IN_A_CARD.search(run.cards):
        return int(stated[1])
    if run.training_args and "learning_rate" in run.training_args.values:
        return 4 if "overwrite_output_dir" in run.training_args.values else 5  # which 5.0 removed
    is_saved_by_peft = "inference_mode" in run.adapter_config
    return 4 if is_saved_by_peft and peft_version(run.adapter_config) is None else None
