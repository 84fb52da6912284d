"""mlx-lm, whose adapter has peft's file name for its config, and nothing else in common."""

import re
from pathlib import Path

from hubtool.common.errors import InputError
from hubtool.routes.adapter.saved.keys import PEFT_PREFIX
from hubtool.routes.adapter.saved.run import Run, Values
from hubtool.routes.adapter.trainers.base import Adapter, Base, Trainer
from hubtool.tensors import ops

WEIGHTS = re.compile(r"(\d+_)?adapters\.safetensors")  # it numbers the files that it saves along the way
FUSE_ADVICE = (
    "Merge it with `mlx_lm.fuse --model BASE --adapter-path ADAPTER --dequantize`, and publish the folder that it "
    "writes."
)
_PARTS = {"lora_a": "lora_A.weight", "lora_b": "lora_B.weight", "m": "lora_magnitude_vector"}


class MlxLm(Trainer):
    def applies_to(self, run: Run) -> bool:
        keys = run.adapter_config.keys()
        return "peft_type" not in keys and bool(keys & {"lora_parameters", "fine_tune_type", "lora_layers"})

    def weights_file(self, run: Run) -> str | None:
        chosen = run.tree.chosen
        return chosen if chosen and WEIGHTS.fullmatch(chosen) else "adapters.safetensors"

    def leftovers(self, run: Run) -> list[str]:
        return list(filter(WEIGHTS.fullmatch, run.tree.names))

    def config(self, values: Values, path: Path) -> Values:
        """Takes only what the model depends on. The file holds every argument, with local paths among them."""
        method, sizes = values.get("fine_tune_type", "lora"), values.get("lora_parameters")
        if method not in ("lora", "dora"):
            raise InputError(f"{path} is of a {method} fine-tune by mlx-lm, and not of a LoRA. {FUSE_ADVICE}")
        if not isinstance(sizes, dict) or not all(isinstance(sizes.get(key), int | float) for key in ("rank", "scale")):
            raise InputError(f"{path} lacks the rank or the scale in lora_parameters. Use the file that mlx-lm saved.")
        return {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": values.get("model"),
            "r": sizes["rank"],
            "lora_alpha": sizes["scale"] * sizes["rank"],
            "use_dora": method == "dora" or bool(values.get("use_dora")),
        }

    def adapter(self, adapter: Adapter, run: Run, base: Base) -> Adapter:
        tensors, modules = {}, set()
        for key, tensor in adapter.tensors.items():
            module, _, part = key.rpartition(".")
            # mlx-lm renames and stacks some models' layers, and its LoRA on an embedding also changes a tied head.
            if part not in _PARTS or f"{module}.weight" not in base.tensors or "embed" in module:
                raise InputError(
                    f"mlx-lm trained {key}, which is on no linear layer of the base's files. {FUSE_ADVICE}"
                )
            tensors[f"{PEFT_PREFIX}{module}.{_PARTS[part]}"] = tensor if part == "m" else ops.transposed(tensor)
            modules.add(module)
        return adapter.with_tensors(tensors, target_modules=sorted(modules))
