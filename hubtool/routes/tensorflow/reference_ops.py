"""In a worker: the TensorFlow operations that the reference forward passes share.

A reference reads variables by their original names, and shares no table or config translation with a converter.
"""

from pathlib import Path
from typing import Any

from hubtool.checkpoints.tf_checkpoint import Reader
from hubtool.common.frameworks import tf

_MASKED = -1e30


class Variables:
    """Reads each variable when it is needed, so that the model is never in memory at once."""

    def __init__(self, prefix: Path) -> None:
        self._reader = Reader(prefix)

    def __call__(self, name: str) -> Any:
        return tf.cast(self._reader.tensor(name), tf.float32)

    def __contains__(self, name: str) -> bool:
        return name in self._reader.shapes


def activate(name: str, x: Any, *, tanh_gelu: bool) -> Any:
    if name.lower().startswith("gelu"):
        return tf.nn.gelu(x, approximate=tanh_gelu or name.lower() == "gelu_new")
    return {"relu": tf.nn.relu, "swish": tf.nn.silu, "silu": tf.nn.silu}[name.lower()](x)


def dense(x: Any, kernel: Any) -> Any:
    return tf.tensordot(x, kernel, 1)


def padding_bias(mask: Any) -> Any:
    return (1 - tf.cast(mask, tf.float32))[:, None, None, :] * _MASKED


def causal_bias(length: int) -> Any:
    return (1 - tf.linalg.band_part(tf.ones((length, length)), -1, 0)) * _MASKED


def attend(query: Any, key: Any, value: Any, heads: int, bias: Any) -> Any:
    """Computes unscaled attention over [batch, position, heads * size] inputs."""
    q, k, v = (tf.reshape(x, (*x.shape[:2], heads, -1)) for x in (query, key, value))
    weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) + bias)
    return tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, v), query.shape)
