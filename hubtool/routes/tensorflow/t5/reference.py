"""In a worker: T5's forward pass in TensorFlow operations, straight from the checkpoint."""

import itertools
import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hubtool.common.files import read_text
from hubtool.common.frameworks import tf
from hubtool.routes.tensorflow.reference_ops import Variables, activate, attend, causal_bias, dense, padding_bias
from hubtool.tensors.lazy import Array
from hubtool.verification.base import Run
from hubtool.verification.compare import sample


class T5Runs(NamedTuple):
    plain: Run
    with_cross_bias: Run | None
    """The run as in bert4keras, which adds the decoder's position bias to cross-attention too."""


def run_t5(
    prefix: Path, config: Mapping[str, Any], gin_file: Path | None, trained_with: str, inputs: Mapping[str, Array]
) -> T5Runs:
    model = _T5(Variables(prefix), _stated_activation(config, gin_file), trained_with == "bert4keras")
    ids, decoder_ids = inputs["input_ids"], inputs["decoder_input_ids"]
    embedded, decoder_embedded = model.embed(ids, decoder_ids)
    padding, encoder_blocks = padding_bias(inputs["attention_mask"]), dict[str, Array]()
    memory = model.encode(embedded, padding, encoder_blocks)

    # The rows are decoded once with each bias, all in one batch, so that the decoder's weights are read once.
    biases = [padding]
    if model.bert4keras:
        biases.append(padding + model.position_bias("decoder", decoder_ids.shape[1], ids.shape[1]))
    blocks = [dict(encoder_blocks) for _ in biases]
    rows, memories = (tf.concat([each] * len(biases), axis=0) for each in (decoder_embedded, memory))
    memory_bias = tf.concat([tf.broadcast_to(bias, biases[-1].shape) for bias in biases], axis=0)
    logits = model.decode(rows, memories, memory_bias, blocks).numpy()
    runs = [
        Run(outputs={"encoder_last_hidden_state": memory.numpy(), "logits": part}, blocks=samples)
        for part, samples in zip(np.split(logits, len(biases)), blocks, strict=True)
    ]
    return T5Runs(runs[0], runs[1] if model.bert4keras else None)


def _stated_activation(config: Mapping[str, Any], gin_file: Path | None) -> str | None:
    lines = read_text(gin_file).replace("\\\n", "").split("\n") if gin_file else []
    gin = [code for line in lines if "DenseReluDense.activation" in (code := line.partition("#")[0])][:1]
    text = str(config.get("hidden_act") or "".join(gin).partition("=")[2] or config.get("feed_forward_proj")).lower()
    return next((name for name in ("gelu_new", "gelu", "relu", "swish", "silu") if name in text), None)


class _T5:
    def __init__(self, variable: Variables, activation: str | None, bert4keras: bool) -> None:
        self.variable, self.activation, self.bert4keras = variable, activation, bert4keras

    def embed(self, *texts: Array) -> list[Any]:
        table = self.variable("shared/embedding")
        return [tf.gather(table, ids) for ids in texts]

    def encode(self, x: Any, padding: Any, layers: dict[str, Array]) -> Any:
        bias = self.position_bias("encoder", x.shape[1], x.shape[1]) + padding
        for number, block in self.blocks("encoder"):
            x += self.attention(f"{block}/layer_000", "SelfAttention", x, None, bias)
            x += self.feed_forward(f"{block}/layer_001", x)
            layers[f"encoder.block.{number}"] = sample(x[0].numpy())
        return self.norm("encoder", x)

    def decode(self, x: Any, memory: Any, memory_bias: Any, layers_by_part: list[dict[str, Array]]) -> Any:
        length = x.shape[1]
        own_bias = self.position_bias("decoder", length, length) + causal_bias(length)
        for number, block in self.blocks("decoder"):
            x += self.attention(f"{block}/layer_000", "SelfAttention", x, None, own_bias)
            x += self.attention(f"{block}/layer_001", "EncDecAttention", x, memory, memory_bias)
            x += self.feed_forward(f"{block}/layer_002", x)
            for layers, part in zip(layers_by_part, np.split(x.numpy(), len(layers_by_part)), strict=True):
                layers[f"decoder.block.{number}"] = sample(part[0])
        x, tied = self.norm("decoder", x), "decoder/logits/kernel" not in self.variable
        if tied or self.bert4keras:
            x *= x.shape[-1] ** -0.5
        if tied:
            return tf.einsum("bld,vd->blv", x, self.variable("shared/embedding"))
        return dense(x, self.variable("decoder/logits/kernel"))

    def blocks(self, stack: str) -> list[tuple[int, str]]:
        names = (f"{stack}/block_{number:03}" for number in itertools.count())
        return list(enumerate(itertools.takewhile(lambda n: f"{n}/layer_000/SelfAttention/q" in self.variable, names)))

    def norm(self, scope: str, x: Any) -> Any:
        names = (f"{scope}/{kind}/scale" for kind in ("rms_norm", "layer_norm", "final_layer_norm"))
        scale = self.variable(next(name for name in names if name in self.variable))
        return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-6) * scale

    def attention(self, layer: str, kind: str, x: Any, memory: Any, bias: Any) -> Any:
        x = self.norm(layer, x)
        memory = x if memory is None else memory
        q, k, v, o = (self.variable(f"{layer}/{kind}/{part}") for part in "qkvo")
        heads = self.bias_table("encoder").shape[0]
        return dense(attend(dense(x, q), dense(memory, k), dense(memory, v), heads, bias), o)

    def feed_forward(self, layer: str, x: Any) -> Any:
        x, kernel = self.norm(layer, x), layer + "/DenseReluDense/{}/kernel"
        gated = kernel.format("wi_0") in self.variable
        inner = dense(x, self.variable(kernel.format("wi_0" if gated else "wi")))
        inner = activate(self.activation or ("gelu" if gated else "relu"), inner, tanh_gelu=not self.bert4keras)
        if gated:
            inner *= dense(x, self.variable(kernel.format("wi_1")))
        return dense(inner, self.variable(kernel.format("wo")))

    def bias_table(self, stack: str) -> Any:
        return self.variable(f"{stack}/block_000/layer_000/SelfAttention/relative_attention_bias")

    def position_bias(self, stack: str, queries: int, keys: int) -> Any:
        table = self.bias_table(stack)
        buckets = [[_bucket(q - k, table.shape[1], stack == "encoder") for k in range(keys)] for q in range(queries)]
        return tf.gather(table, np.array(buckets), axis=1)[None]


@cache
def _bucket(behind: int, buckets: int, both_ways: bool) -> int:
    """Returns a distance's bucket. Near distances have one each; the rest share buckets that widen up to 128."""
    if both_ways:
        return _bucket(abs(behind), buckets // 2, False) + (buckets // 2 if behind < 0 else 0)
    near = buckets // 2
    if behind < near:
        return max(behind, 0)
    # The small addend keeps a distance that lies exactly on a boundary in the upper bucket, as float32 does.
    return min(buckets - 1, near + int(math.log(behind / near) / math.log(128 / near) * (buckets - near) + 1e-9))
