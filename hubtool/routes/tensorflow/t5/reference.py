"""In a worker: T5's forward pass in TensorFlow operations, straight from the checkpoint."""

import itertools
import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hubtool.gate.base import Run
from hubtool.gate.compare import sample
from hubtool.routes.tensorflow.reference_ops import Variables, activate, attend, causal_bias, dense, padding_bias
from hubtool.runtime.files import read_text
from hubtool.runtime.frameworks import tf
from hubtool.tensors.lazy import Array


class T5Runs(NamedTuple):
    plain: Run
    with_cross_bias: Run | None
    """The run as in bert4keras, which adds the decoder's position bias to cross-attention too."""


def run_t5(
    prefix: Path, config: Mapping[str, Any], gin_file: Path | None, trained_with: str, inputs: Mapping[str, Array]
) -> T5Runs:
    model = _T5(Variables(prefix), _stated_activation(config, gin_file), trained_with == "bert4keras")
    padding, layers = padding_bias(inputs["attention_mask"]), dict[str, Array]()
    memory = model.encode(inputs["input_ids"], padding, layers)

    def decoded(*, cross_bias: bool) -> Run:
        blocks = dict(layers)
        logits = model.decode(inputs["decoder_input_ids"], memory, padding, cross_bias, blocks)
        return Run(outputs={"encoder_last_hidden_state": memory.numpy(), "logits": logits.numpy()}, blocks=blocks)

    return T5Runs(decoded(cross_bias=False), decoded(cross_bias=True) if model.bert4keras else None)


def _stated_activation(config: Mapping[str, Any], gin_file: Path | None) -> str | None:
    lines = read_text(gin_file).replace("\\\n", "").split("\n") if gin_file else []
    gin = [code for line in lines if "DenseReluDense.activation" in (code := line.partition("#")[0])][:1]
    text = str(config.get("hidden_act") or "".join(gin).partition("=")[2] or config.get("feed_forward_proj")).lower()
    return next((name for name in ("gelu_new", "gelu", "relu", "swish", "silu") if name in text), None)


class _T5:
    def __init__(self, variable: Variables, activation: str | None, bert4keras: bool) -> None:
        self.variable, self.activation, self.bert4keras = variable, activation, bert4keras

    def encode(self, ids: Array, padding: Any, layers: dict[str, Array]) -> Any:
        x = tf.gather(self.variable("shared/embedding"), ids)
        bias = self.position_bias("encoder", ids.shape[1], ids.shape[1]) + padding
        for number, block in self.blocks("encoder"):
            x += self.attention(f"{block}/layer_000", "SelfAttention", x, None, bias)
            x += self.feed_forward(f"{block}/layer_001", x)
            layers[f"encoder.block.{number}"] = sample(x[0].numpy())
        return self.norm("encoder", x)

    def decode(self, ids: Array, memory: Any, padding: Any, cross_bias: bool, layers: dict[str, Array]) -> Any:
        length = ids.shape[1]
        x = tf.gather(self.variable("shared/embedding"), ids)
        own_bias = self.position_bias("decoder", length, length) + causal_bias(length)
        memory_bias = padding + (self.position_bias("decoder", length, memory.shape[1]) if cross_bias else 0)
        for number, block in self.blocks("decoder"):
            x += self.attention(f"{block}/layer_000", "SelfAttention", x, None, own_bias)
            x += self.attention(f"{block}/layer_001", "EncDecAttention", x, memory, memory_bias)
            x += self.feed_forward(f"{block}/layer_002", x)
            layers[f"decoder.block.{number}"] = sample(x[0].numpy())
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
        return tf.gather(table, buckets, axis=1)[None]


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
