"""torchtune. Its copy of the adapter for peft is wrong for some models, so hubtool reads its own file."""

import re
from pathlib import Path

import numpy as np

from hubtool.checkpoints.torchtune import ADAPTERS, MERGED, MERGED_INDEX, OWN_ADAPTER, REORDERS_HEADS, own_adapter
from hubtool.checkpoints.tree import LocalTree
from hubtool.checkpoints.weights import read_weights, weight_names
from hubtool.common.errors import InputError
from hubtool.routes.adapter.saved.keys import PEFT_PREFIX
from hubtool.routes.adapter.saved.run import Run, Values
from hubtool.routes.adapter.trainers.base import Adapter, Base, Trainer
from hubtool.tensors import ops
from hubtool.tensors.lazy import LazyTensor

_KEY = re.compile(r"(layers\.(?P<number>\d+)\.)?(?P<layer>.+)\.(?P<part>lora_[ab]\.weight|magnitude)")
_LAYERS = {
    **{f"attn.{name}": f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj")},
    "attn.output_proj": "self_attn.o_proj",
    "mlp.w1": "mlp.gate_proj",
    "mlp.w2": "mlp.down_proj",
    "mlp.w3": "mlp.up_proj",
    "output": "lm_head",
}
_PARTS = {"lora_a.weight": "lora_A.weight", "lora_b.weight": "lora_B.weight", "magnitude": "lora_magnitude_vector"}
_HEAD_COUNTS = {"attn.q_proj": "num_attention_heads", "attn.k_proj": "num_key_value_heads"}
# Rounding to bfloat16 moves a weight by 0.2%, and quantizing it to 4 bits by 9%.
_MOST_ROUNDING = 0.01
_ROWS_COMPARED = 64


class Torchtune(Trainer):
    def applies_to(self, run: Run) -> bool:
        has_its_config = "peft_type" in run.adapter_config and "inference_mode" not in run.adapter_config
        return (has_its_config and "original_repo_id.json" in run.tree.names) or bool(own_adapter(run.tree))

    def weights_file(self, run: Run) -> str | None:
        return OWN_ADAPTER if OWN_ADAPTER in run.tree.names else None

    def leftovers(self, run: Run) -> list[str]:
        return [*ADAPTERS, *filter(MERGED.fullmatch, run.tree.names)]

    def config(self, values: Values, path: Path) -> Values:
        return values | {"task_type": values.get("task_type") or "CAUSAL_LM"}

    def adapter(self, adapter: Adapter, run: Run, base: Base) -> Adapter:
        reorders = REORDERS_HEADS.get(str(base.config.get("model_type")))
        if OWN_ADAPTER not in run.tree.names:
            if reorders or not any(re.search(r"\.[qk]_proj\.", key) for key in adapter.tensors):
                return adapter
            raise InputError(
                f"torchtune reorders the rows of q_proj and k_proj in the adapter that it saves for peft, which is "
                f"wrong for this model. Pass the whole folder of the epoch, with its {OWN_ADAPTER}."
            )
        tensors = {}
        for key, tensor in adapter.tensors.items():
            found = _KEY.fullmatch(key)
            if reorders is None or not found or found["layer"] not in _LAYERS:
                raise InputError(
                    f"hubtool cannot match torchtune's {key} with a layer of this model. Have torchtune save the "
                    f"merged weights too (save_adapter_weights_only=False), and pass their {MERGED_INDEX}."
                )
            layer, block = found["layer"], f"model.layers.{found['number']}." if found["number"] else ""
            if reorders and layer in _HEAD_COUNTS and found["part"] != "lora_a.weight":
                heads = base.config.get(_HEAD_COUNTS[layer]) or base.config["num_attention_heads"]
                tensor = _with_pairs_apart(tensor, heads)
            tensors[f"{PEFT_PREFIX}{block}{_LAYERS[layer]}.{_PARTS[found['part']]}"] = tensor
        targets = sorted({key.removeprefix(PEFT_PREFIX).partition(".lora_")[0] for key in tensors})
        is_dora = any(key.endswith(_PARTS["magnitude"]) for key in tensors)  # which its config does not say
        adapter = adapter.with_tensors(tensors, target_modules=targets, use_dora=is_dora)
        _refuse_another_base(adapter, targets[-1], run, base)
        return adapter


def _with_pairs_apart(tensor: LazyTensor, heads: int) -> LazyTensor:
    """RoPE turns pairs of a head's rows, which torchtune keeps side by side and transformers in the two halves."""
    if tensor.rows % (2 * heads):
        return tensor  # the merge reports that it does not fit the base
    return ops.rearranged(tensor, (heads, tensor.rows // (2 * heads), 2, tensor.width), (0, 2, 1, 3), tensor.shape)


def _refuse_another_base(adapter: Adapter, module: str, run: Run, base: Base) -> None:
    """Raises unless torchtune's own merge of one layer starts from this base. Nothing else records its QLoRA."""
    if not isinstance(run.tree, LocalTree) or MERGED_INDEX not in run.tree.names:
        return
    name = f"{module}.weight"
    theirs, weight = read_weights(run.tree.fetch(weight_names(run.tree)).values()).get(name), base.tensors.get(name)
    down, up = (adapter.tensors.get(f"{PEFT_PREFIX}{module}.lora_{part}.weight") for part in "AB")
    if not (theirs and weight and down and up and theirs.shape == weight.shape == (up.rows, down.width)):
        return  # the merge reports what does not fit
    count = min(_ROWS_COMPARED, weight.rows)
    wanted, start, left = (tensor.read_rows(0, count).astype(np.float64) for tensor in (theirs, weight, up))
    ours = start + adapter.config.get("lora_alpha", 8) / down.rows * left @ down.whole().astype(np.float64)
    # Only the rows' directions are compared, because DoRA rescales them.
    ours, wanted = (rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-30) for rows in (ours, wanted))
    if np.linalg.norm(ours - wanted) > _MOST_ROUNDING * np.linalg.norm(wanted):
        raise InputError(
            "The weights that torchtune merged are not this adapter on this base, so it trained on another base, or "
            f"on a quantized one. To publish those weights, pass {run.tree.root / MERGED_INDEX}"
        )
