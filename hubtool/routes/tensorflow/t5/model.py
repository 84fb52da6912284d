"""Works out which T5 a checkpoint is: its sizes from the tensors, and the rest from the files beside it."""

import re
from dataclasses import dataclass
from pathlib import Path

from hubtool.routes.tensorflow.activations import known_activation
from hubtool.routes.tensorflow.source import TfSource
from hubtool.routes.tensorflow.t5 import table
from hubtool.runtime.errors import InputError
from hubtool.runtime.files import read_text
from hubtool.runtime.progress import log

_FEED_FORWARD = "encoder/block_000/layer_001/DenseReluDense"
_TRANSFORMERS_KEYS = {
    "d_model": "hidden_size",
    "d_ff": "intermediate_size",
    "d_kv": "attention_head_size",
    "attention_key_size": "attention_head_size",
    "num_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
}


@dataclass(frozen=True)
class T5Model:
    sizes: dict[str, int]
    gated: bool
    tied: bool
    mt5_names: bool
    trained_with: str
    activation: str
    dropout: float

    @property
    def from_bert4keras(self) -> bool:
        return self.trained_with == "bert4keras"

    @property
    def variant(self) -> str:
        return "mT5" if self.mt5_names else "T5 1.1" if self.gated else "T5 1.0"


def identify(source: TfSource) -> T5Model:
    gated = source.has(f"{_FEED_FORWARD}/wi_0/kernel")
    vocab_size, hidden_size = source.matrix_shape(table.EMBEDDING)
    heads, buckets = source.matrix_shape(table.BIAS.format("encoder"))
    head_size = source.matrix_shape("encoder/block_000/layer_000/SelfAttention/q")[1] // heads
    sizes = {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": source.matrix_shape(f"{_FEED_FORWARD}/wo/kernel")[0],
        "num_attention_heads": heads,
        "attention_head_size": head_size,
        "attention_size": heads * head_size,
        "num_hidden_layers": source.count("encoder/block_"),
        "num_decoder_layers": source.count("decoder/block_"),
        "relative_attention_num_buckets": buckets,
    }
    source.agree(sizes, _TRANSFORMERS_KEYS)
    for key, fixed in (("relative_attention_max_distance", 128), ("layer_norm_epsilon", 1e-6)):
        if source.setting(key, fixed) != fixed:
            raise InputError(f"{source.config_file} changes {key} from T5's {fixed}. hubtool does not convert that.")
    trained_with = source.recipe.trained_with or _infer_library(source)
    return T5Model(
        sizes,
        gated,
        tied=not gated and not source.has(table.HEAD),
        mt5_names=source.has("encoder/block_000/layer_000/rms_norm/scale"),
        trained_with=trained_with,
        activation=_activation(source, gated, trained_with),
        dropout=source.setting("hidden_dropout_prob", 0.1),
    )


def _infer_library(source: TfSource) -> str:
    signs = {}
    if source.config_file and "hidden_size" in source.config and "d_model" not in source.config:
        signs["bert4keras"] = f"the BERT-style {source.config_file.name}"
    if source.gin_file:
        signs["mesh-tensorflow"] = source.gin_file.name
    if len(signs) != 1:
        found = "both " + " and ".join(signs.values()) if signs else "neither a BERT-style config.json nor a .gin file"
        raise InputError(
            f"The two libraries that train T5 compute different models, and beside this checkpoint there is {found}. "
            "Pass --set trained_with=bert4keras, or --set trained_with=mesh-tensorflow for Google's own checkpoints."
        )
    [(library, sign)] = signs.items()
    log.info(f"Inferred trained_with={library} from {sign}. --set trained_with=... overrides that.")
    return library


def _activation_in_gin(path: Path) -> list[str] | None:
    """A binding may carry a scope, such as `decoder/`, and a long one goes on after a backslash."""
    bindings = re.findall(r"^(?:\w+/)*[\w.]*DenseReluDense\.activation *=(?: *\\\n)?(.*)", read_text(path), re.M)
    stated = {tuple(re.findall(r"\w+", value.partition("#")[0])) for value in bindings}
    if len(stated) > 1:
        raise InputError(f"{path} gives its layers different activations. transformers' T5 cannot compute that model.")
    return list(stated.pop()) if stated else None


def _activation(source: TfSource, gated: bool, trained_with: str) -> str:
    stated = source.config.get("hidden_act")
    if stated is None and source.gin_file:
        stated = _activation_in_gin(source.gin_file)
    if stated is None and "feed_forward_proj" in source.config:
        stated = str(source.config["feed_forward_proj"]).removeprefix("gated-")
    names = stated if isinstance(stated, list) and stated else [stated or ("gelu" if gated else "relu")]
    if names[1:] not in ([], ["linear"] if gated else []) or (gated and stated in ("relu", ["relu"])):
        raise InputError(
            f"{source.config_file or source.gin_file} gives the activation {stated!r}, but the checkpoint's "
            f"feed-forward layers are {'gated' if gated else 'not gated'}. Use the config that came with it."
        )
    name = known_activation(names[0], source)
    return "gelu_new" if name == "gelu" and trained_with == "mesh-tensorflow" else name
