"""T5's variables, and their names in transformers."""

from collections.abc import Iterator

from hubtool.routes.tensorflow.source import Row

HIDDEN, INNER, WIDE = "hidden_size", "attention_size", "intermediate_size"
EMBEDDING, HEAD = "shared/embedding", "decoder/logits/kernel"
BIAS = "{}/block_000/layer_000/SelfAttention/relative_attention_bias"
UNUSED_CROSS_BIAS = "decoder/block_000/layer_001/EncDecAttention/relative_attention_bias"

_LAYERS = {
    "encoder": ("SelfAttention", "DenseReluDense"),
    "decoder": ("SelfAttention", "EncDecAttention", "DenseReluDense"),
}
_ATTENTION = {"q": (HIDDEN, INNER), "k": (HIDDEN, INNER), "v": (HIDDEN, INNER), "o": (INNER, HIDDEN)}


def rows(blocks: dict[str, int], *, gated: bool, tied: bool, mt5_names: bool) -> Iterator[Row]:
    norm, final_norm = ("rms_norm", "rms_norm") if mt5_names else ("layer_norm", "final_layer_norm")
    feed_forward = {**dict.fromkeys(("wi_0", "wi_1") if gated else ("wi",), (HIDDEN, WIDE)), "wo": (WIDE, HIDDEN)}
    yield Row(EMBEDDING, "shared.weight", ("vocab_size", HIDDEN))
    if not tied:
        yield Row(HEAD, "lm_head.weight", (HIDDEN, "vocab_size"), transposed=True)
    for stack, layers in _LAYERS.items():
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        yield Row(BIAS.format(stack), bias, ("num_attention_heads", "relative_attention_num_buckets"), transposed=True)
        yield Row(f"{stack}/{final_norm}/scale", f"{stack}.final_layer_norm.weight", (HIDDEN,))
        for block in range(blocks[stack]):
            for index, layer in enumerate(layers):
                old, new = f"{stack}/block_{block:03}/layer_{index:03}", f"{stack}.block.{block}.layer.{index}"
                yield Row(f"{old}/{norm}/scale", f"{new}.layer_norm.weight", (HIDDEN,))
                parts, suffix = (feed_forward, "/kernel") if layer == "DenseReluDense" else (_ATTENTION, "")
                for part, shape in parts.items():
                    yield Row(f"{old}/{layer}/{part}{suffix}", f"{new}.{layer}.{part}.weight", shape, transposed=True)
