"""Writes TensorFlow checkpoints, with TensorFlow, from names worked out independently of hubtool's tables."""

import re
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from hubtool.common.workers import TENSORFLOW, worker_scope
from tests.support.plain import DATA, write_json

_SAVE = """
import tensorflow as tf
names = sorted(variables)
prefixes = [f"{prefix}-part{part}" for part in range(parts)] if parts > 1 else [prefix]
for part, path in enumerate(prefixes):
    some = names[part::parts]
    values = [variables[name] for name in some]
    tf.raw_ops.SaveV2(prefix=path, tensor_names=some, shape_and_slices=[""] * len(some), tensors=values)
if parts > 1:
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=prefixes, destination_prefix=prefix, delete_old_dirs=False)
"""


def save_checkpoint(prefix, variables, data_files=1):
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    with worker_scope():  # the worker has TensorFlow imported already
        TENSORFLOW.call(
            exec, _SAVE, {"prefix": str(Path(prefix).absolute()), "parts": data_files, "variables": variables}
        )


def case_variables(case):
    from hubtool.checkpoints.tf_checkpoint import TfCheckpoint

    variables = TfCheckpoint(sorted((DATA / "tf" / case).glob("*.index"))).variables
    return {name: variable.whole() for name, variable in variables.items()}


def t5_variables(state, norm="layer_norm"):
    variables = {}
    for name, value in state.items():
        if "embed_tokens" in name:
            continue
        path = re.sub(r"(block|layer)\.(\d+)", lambda m: f"{m[1]}_{int(m[2]):03}", name.removesuffix(".weight"))
        path = {"shared": "shared/embedding", "lm_head": "decoder/logits/kernel"}.get(path, path.replace(".", "/"))
        path += "/kernel" if "DenseReluDense" in path else "/scale" if path.endswith("norm") else ""
        if norm != "layer_norm":
            path = re.sub("(final_)?layer_norm", norm, path)
        variables[path] = np.ascontiguousarray(value if name == "shared.weight" else value.T)
    return variables


def bert_variables(state):
    special = {
        "cls.predictions.bias": "cls/predictions/output_bias",
        "cls.seq_relationship.weight": "cls/seq_relationship/output_weights",
        "cls.seq_relationship.bias": "cls/seq_relationship/output_bias",
    }
    variables = {}
    for name, value in state.items():
        path = special.get(name) or name.replace("layer.", "layer_").replace(".", "/")
        path = path.replace("embeddings/weight", "embeddings").replace("Norm/weight", "Norm/gamma")
        path = re.sub("/weight$", "/kernel", path.replace("Norm/bias", "Norm/beta"))
        variables[path] = np.ascontiguousarray(value.T if path.endswith("kernel") else value)
    return variables


def albert_variables(state):
    layer = "bert/encoder/transformer/group_0/inner_group_0/"
    spellings = {
        r"^albert\.encoder\.albert_layer_groups\.0\.albert_layers\.0\.": layer,
        r"attention\.(query|key|value)": r"attention_1/self/\1",
        r"attention\.dense": "attention_1/output/dense",
        r"attention\.LayerNorm": "LayerNorm",
        r"ffn\.": "ffn_1/intermediate/dense.",
        r"ffn_output": "ffn_1/intermediate/output/dense",
        r"full_layer_layer_norm\.weight": "LayerNorm_1/gamma",
        r"full_layer_layer_norm\.bias": "LayerNorm_1/beta",
        r"^albert\.pooler": "bert.pooler.dense",
        r"^albert": "bert",
        r"^predictions\.bias": "cls.predictions.bias",
        r"^predictions": "cls.predictions.transform",
    }
    renamed = {}
    for name, value in state.items():
        for pattern, spelling in spellings.items():
            name = re.sub(pattern, spelling, name)
        renamed[name] = value
    return bert_variables(renamed)


def google_t5(model, folder):
    """A Hub model as Google would have saved it."""
    save_checkpoint(folder / "model.ckpt-1000000", t5_variables(load_file(model / "model.safetensors")))
    shutil.copyfile(model / "spiece.model", folder / "spiece.model")
    return folder


def pegasus_stand_in(flan, folder):
    """flan-t5's weights, which have T5-PEGASUS's shapes once they are padded to its 50,000 tokens."""
    state = load_file(flan / "model.safetensors")
    for name in ("shared.weight", "lm_head.weight"):
        state[name] = np.resize(state[name], (50_000, state[name].shape[1]))
    save_checkpoint(folder / "model.ckpt", t5_variables(state, norm="rms_norm"))
    tokens = (DATA / "tf" / "mt5" / "vocab.txt").read_text(encoding="utf-8").split()
    (folder / "vocab.txt").write_text("\n".join(tokens + [f"词{n}" for n in range(len(tokens), 50_000)]), "utf-8")
    hidden_size = state["shared.weight"].shape[1]
    write_json(folder / "config.json", hidden_size=hidden_size, vocab_size=50_000, hidden_act=["gelu", "linear"])
    return folder
