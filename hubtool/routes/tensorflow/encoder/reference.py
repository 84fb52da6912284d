"""In a worker: the forward pass of BERT and its relatives in TensorFlow operations, straight from the checkpoint.

It reads no family's table. What the checkpoint holds decides what it computes: no position table means rotary
positions, and a norm without variables is RoFormer v2's.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hubtool.common.frameworks import tf
from hubtool.routes.tensorflow.reference_ops import Variables, activate, attend, dense, padding_bias
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Run
from hubtool.verification.compare import sample

_ALBERT_LAYER = "bert/encoder/transformer/group_0/inner_group_0"
_LINEAR_POOLERS = ("simbert", "roformer_sim")


def run_encoder(
    prefix: Path, config: Mapping[str, Any], family: str, trained_with: str | None, inputs: Mapping[str, Array]
) -> Run:
    """Runs the encoder. `family` and `trained_with` give what no file does: the pooler's activation and the GELU."""
    # Google's code for BERT and ALBERT uses the tanh form, and its code for ELECTRA the exact one.
    model = _Encoder(Variables(prefix), config, tanh_gelu=trained_with == "google" and family != "electra")
    x = model.embed(inputs["input_ids"], inputs["token_type_ids"])
    padding, layers = padding_bias(inputs["attention_mask"]), dict[str, Array]()
    for number, scopes in enumerate(model.layers()):
        x = model.layer(x, padding, *scopes)
        layers[f"encoder.layer.{number}"] = sample(x[0].numpy())
    outputs = {"last_hidden_state": x, **model.heads(x, linear_pooler=family in _LINEAR_POOLERS)}
    return Run(outputs={name: value.numpy() for name, value in outputs.items()}, blocks=layers)


class _Encoder:
    def __init__(self, variable: Variables, config: Mapping[str, Any], *, tanh_gelu: bool) -> None:
        self.variable, self.config, self.tanh_gelu = variable, config, tanh_gelu
        self.root = "electra" if "electra/embeddings/word_embeddings" in variable else "bert"
        self.rotary = f"{self.root}/embeddings/position_embeddings" not in variable

    def embed(self, ids: Array, segments: Array) -> Any:
        scope = f"{self.root}/embeddings"
        x = tf.gather(self.variable(f"{scope}/word_embeddings"), ids)
        x += tf.gather(self.variable(f"{scope}/token_type_embeddings"), segments)
        if not self.rotary:
            x += self.variable(f"{scope}/position_embeddings")[: x.shape[1]]
        x = self.norm(f"{scope}/LayerNorm", x)
        for projection in ("bert/encoder/embedding_hidden_mapping_in", "electra/embeddings_project"):
            if f"{projection}/kernel" in self.variable:
                x = self.linear(projection, x)
        return x

    def layers(self) -> list[tuple[str, ...]]:
        """Returns each layer's scopes: its attention, first norm, two feed-forward layers and second norm."""
        if f"{_ALBERT_LAYER}/LayerNorm/gamma" in self.variable:
            shared = ("attention_1", "LayerNorm", "ffn_1/intermediate", "ffn_1/intermediate/output", "LayerNorm_1")
            return [tuple(f"{_ALBERT_LAYER}/{name}" for name in shared)] * int(self.config["num_hidden_layers"])
        own = ("attention", "attention/output/LayerNorm", "intermediate", "output", "output/LayerNorm")
        found: list[tuple[str, ...]] = []
        while True:
            scope = f"{self.root}/encoder/layer_{len(found)}"
            if f"{scope}/output/dense/kernel" not in self.variable:
                return found
            found.append(tuple(f"{scope}/{name}" for name in own))

    def layer(self, x: Any, padding: Any, attention: str, first_norm: str, up: str, down: str, last_norm: str) -> Any:
        heads = int(self.config.get("num_attention_heads") or x.shape[-1] // 64)  # ELECTRA's rule
        query, key, value = (self.linear(f"{attention}/self/{part}", x) for part in ("query", "key", "value"))
        if self.rotary:
            query, key = _rotated(query, heads), _rotated(key, heads)
        context = attend(query * (x.shape[-1] // heads) ** -0.5, key, value, heads, padding)
        x = self.norm(first_norm, x + self.linear(f"{attention}/output/dense", context))
        wide = self.nonlinear(self.linear(f"{up}/dense", x))
        return self.norm(last_norm, x + self.linear(f"{down}/dense", wide))

    def heads(self, x: Any, *, linear_pooler: bool) -> dict[str, Any]:
        variable, outputs = self.variable, {}
        if "bert/pooler/dense/kernel" in variable:
            pooled = self.linear("bert/pooler/dense", x[:, 0])
            outputs["pooler_output"] = pooled if linear_pooler else tf.tanh(pooled)
        if "cls/predictions/output_bias" in variable:
            hidden = self.nonlinear(self.linear("cls/predictions/transform/dense", x))
            scores = self.word_scores(self.norm("cls/predictions/transform/LayerNorm", hidden))
            outputs["mlm_logits"] = scores + variable("cls/predictions/output_bias")
        elif f"{self.root}/embeddings/LayerNorm/gamma" not in variable:
            outputs["mlm_logits"] = self.word_scores(x)
        if "cls/seq_relationship/output_bias" in variable:
            outputs["nsp_logits"] = self.task("cls/seq_relationship/", outputs["pooler_output"])
        if "output_bias" in variable:
            outputs["class_logits"] = self.task("", outputs["pooler_output"])
        if "cls/squad/output_bias" in variable:
            outputs["span_logits"] = self.task("cls/squad/", x)
        if "discriminator_predictions/dense/kernel" in variable:
            hidden = self.nonlinear(self.linear("discriminator_predictions/dense", x))
            outputs["discriminator_logits"] = self.linear("discriminator_predictions/dense_1", hidden)[..., 0]
        if "span_logits" in outputs and not outputs.keys() & {"nsp_logits", "class_logits"}:
            outputs.pop("pooler_output", None)  # no part of run_squad's model
        return outputs

    def word_scores(self, x: Any) -> Any:
        return tf.einsum("bld,vd->blv", x, self.variable("bert/embeddings/word_embeddings"))

    def task(self, scope: str, x: Any) -> Any:
        return dense(x, tf.transpose(self.variable(f"{scope}output_weights"))) + self.variable(f"{scope}output_bias")

    def linear(self, scope: str, x: Any) -> Any:
        x = dense(x, self.variable(f"{scope}/kernel"))
        return x + self.variable(f"{scope}/bias") if f"{scope}/bias" in self.variable else x

    def norm(self, scope: str, x: Any) -> Any:
        epsilon = self.config.get("layer_norm_eps", 1e-12)
        if f"{scope}/gamma" not in self.variable:
            return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + epsilon)
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        unit = (x - mean) * tf.math.rsqrt(variance + epsilon)
        return unit * self.variable(f"{scope}/gamma") + self.variable(f"{scope}/beta")

    def nonlinear(self, x: Any) -> Any:
        return activate(self.config.get("hidden_act", "gelu"), x, tanh_gelu=self.tanh_gelu)


def _rotated(x: Any, heads: int) -> Any:
    """Applies rotary positions: each pair of neighbouring values is a complex number, rotated at its own speed."""
    pairs = tf.reshape(x, (*x.shape[:2], heads, -1, 2))
    speeds = 10000.0 ** -np.linspace(0, 1, pairs.shape[3], endpoint=False)
    turns = np.exp(1j * np.arange(x.shape[1])[:, None, None] * speeds).astype(np.complex64)
    turned = tf.complex(pairs[..., 0], pairs[..., 1]) * turns
    return tf.reshape(tf.stack([tf.math.real(turned), tf.math.imag(turned)], -1), x.shape)
