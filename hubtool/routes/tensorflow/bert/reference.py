"""In a worker: BERT's forward pass in TensorFlow operations, straight from the checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hubtool.gate.judge import sample
from hubtool.gate.pieces import Run
from hubtool.routes.tensorflow.reference_ops import Variables, activate, attend, dense, padding_bias
from hubtool.runtime.files import read_json
from hubtool.runtime.frameworks import tf
from hubtool.tensors.lazy import Array


def run_bert(prefix: Path, config_file: Path | None, stated: Mapping[str, int], inputs: Mapping[str, Array]) -> Run:
    variable = Variables(prefix)
    config = {**stated, **(read_json(config_file) if config_file else {})}
    heads = int(config["num_attention_heads"])

    def linear(scope: str, x: Any) -> Any:
        return dense(x, variable(f"{scope}/kernel")) + variable(f"{scope}/bias")

    def norm(scope: str, x: Any) -> Any:
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        unit = (x - mean) * tf.math.rsqrt(variance + config.get("layer_norm_eps", 1e-12))
        return unit * variable(f"{scope}/LayerNorm/gamma") + variable(f"{scope}/LayerNorm/beta")

    def nonlinear(x: Any) -> Any:
        return activate(config.get("hidden_act", "gelu"), x, tanh_gelu=False)

    words = variable("bert/embeddings/word_embeddings")
    x = tf.gather(words, inputs["input_ids"])
    x += tf.gather(variable("bert/embeddings/token_type_embeddings"), inputs["token_type_ids"])
    x = norm("bert/embeddings", x + variable("bert/embeddings/position_embeddings")[: x.shape[1]])
    padding, layers = padding_bias(inputs["attention_mask"]), dict[str, Array]()
    while f"{(scope := f'bert/encoder/layer_{len(layers)}')}/output/dense/kernel" in variable:
        query, key, value = (linear(f"{scope}/attention/self/{part}", x) for part in ("query", "key", "value"))
        context = attend(query * (x.shape[-1] // heads) ** -0.5, key, value, heads, padding)
        x = norm(f"{scope}/attention/output", x + linear(f"{scope}/attention/output/dense", context))
        wide = nonlinear(linear(f"{scope}/intermediate/dense", x))
        x = norm(f"{scope}/output", x + linear(f"{scope}/output/dense", wide))
        layers[f"encoder.layer.{len(layers)}"] = sample(x[0].numpy())

    outputs = {"last_hidden_state": x}
    if "bert/pooler/dense/kernel" in variable:
        outputs["pooler_output"] = tf.tanh(linear("bert/pooler/dense", x[:, 0]))
    if "cls/predictions/output_bias" in variable:
        hidden = norm("cls/predictions/transform", nonlinear(linear("cls/predictions/transform/dense", x)))
        outputs["mlm_logits"] = tf.einsum("bld,vd->blv", hidden, words) + variable("cls/predictions/output_bias")
    if "cls/seq_relationship/output_bias" in variable:
        scores = tf.matmul(outputs["pooler_output"], variable("cls/seq_relationship/output_weights"), transpose_b=True)
        outputs["nsp_logits"] = scores + variable("cls/seq_relationship/output_bias")
    return Run(outputs={name: value.numpy() for name, value in outputs.items()}, blocks=layers)
