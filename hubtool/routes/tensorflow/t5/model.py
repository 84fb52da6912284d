"""Works out which T5 a checkpoint is: its sizes from the tensors, and the rest from the files beside it."""

from dataclasses import dataclass

from hubtool.common.errors import InputError
from hubtool.common.progress import log
from hubtool.routes.tensorflow.settings import KnownKeys
from hubtool.routes.tensorflow.source import TfSource, known_activation
from hubtool.routes.tensorflow.t5 import gin, table

_FEED_FORWARD = "encoder/block_000/layer_001/DenseReluDense"
_TRANSFORMERS_KEYS = {
    "d_model": "hidden_size",
    "d_ff": "intermediate_size",
    "d_kv": "attention_head_size",
    "attention_key_size": "attention_head_size",
    "num_heads": "num_attention_heads",
    "num_layers": "num_hidden_layers",
}
# Each has one right value, which is known only once the activation and the tokenizer are.
_CHECKED_LATER = (
    *("dense_act_fn", "feed_forward_proj", "do_lower_case", "strip_accents"),
    *("pad_token_id", "decoder_start_token_id", "eos_token_id"),
)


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
    def feed_forward(self) -> str:
        """The value of transformers' `feed_forward_proj`."""
        if not self.gated:
            return self.activation
        return "gated-gelu" if self.activation == "gelu_new" else f"gated-{self.activation}"

    @property
    def variant(self) -> str:
        if self.mt5_names:
            return "mT5"
        return "T5 1.1" if self.gated else "T5 1.0"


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
    tied = not gated and not source.has(table.HEAD)
    source.account_for(_known_keys(sizes, gated=gated, tied=tied), "T5")
    if source.gin_file:
        for name, setting in gin.model_bindings(source.gin_file):
            source.account_for(gin.KNOWN_BINDINGS, "T5", {name: setting})
    if source.recipe.labels or source.recipe.cut_words is not None:
        raise InputError("labels and cut_words apply to BERT and its relatives, not to T5. Remove them.")
    trained_with = source.stated_trainer(("bert4keras", "mesh-tensorflow"), "T5") or _infer_library(source)
    activation = _activation(source, gated, trained_with)
    source.account_for_one("dense_act_fn", activation)
    model = T5Model(
        sizes=sizes,
        gated=gated,
        tied=tied,
        mt5_names=source.has("encoder/block_000/layer_000/rms_norm/scale"),
        trained_with=trained_with,
        activation=activation,
        dropout=source.setting("hidden_dropout_prob", source.setting("dropout_rate", 0.1)),
    )
    source.account_for_one("feed_forward_proj", model.feed_forward)
    return model


def _known_keys(sizes: dict[str, int], *, gated: bool, tied: bool) -> KnownKeys:
    return KnownKeys(
        used=(*sizes, *_TRANSFORMERS_KEYS, *_CHECKED_LATER, "hidden_act"),
        fixed={
            "model_type": ("t5", "mt5"),
            "relative_attention_max_distance": (128,),
            "layer_norm_epsilon": (1e-6,),
            "layer_norm_eps": (1e-6,),
            "is_encoder_decoder": (True,),
            "is_decoder": (False,),
            "is_gated_act": (gated,),
            "scale_decoder_outputs": (tied,),
            "tie_word_embeddings": (True,) if tied else (False, True),  # transformers 5 saves true for either
        },
        harmless={
            "for embeddings that T5 lacks": "n_positions max_position_embeddings type_vocab_size",
            "for decoding that starts elsewhere": "bos_token_id",
            "the sentinels, which the embedding shows": "extra_ids additional_special_tokens",
        },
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


def _activation(source: TfSource, gated: bool, trained_with: str) -> str:
    stated = source.config.get("hidden_act")
    if stated is None and source.gin_file:
        stated = gin.activation_in(source.gin_file)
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
