"""An encoder's config for each library, and which of its heads that library then computes correctly."""

from typing import Any, NamedTuple

from hubtool.routes.tensorflow.encoder.family import rows
from hubtool.routes.tensorflow.encoder.heads import tasks_for
from hubtool.routes.tensorflow.encoder.model import Encoder
from hubtool.routes.tensorflow.encoder.parts import ANSWER_SPAN, BERT4TORCH_MODULES, CLASSIFIER, MASKED_LM, POOLER, Head
from hubtool.routes.tensorflow.source import TfSource

_EPSILON = 1e-12
_BERT4TORCH_ARGUMENTS = {"pooler_output": "with_pool", "mlm_logits": "with_mlm", "nsp_logits": "with_nsp"}


class LibraryConfig(NamedTuple):
    config: dict[str, Any]
    heads: list[Head]


def shared_settings(source: TfSource, encoder: Encoder, pad_id: int) -> dict[str, Any]:
    unsaid = {"attention_head_size", "num_labels"}
    if "projection" not in encoder.family.modules:
        unsaid.add("embedding_size")
    return {key: size for key, size in encoder.sizes.items() if key not in unsaid} | {
        "hidden_act": encoder.activation,
        "layer_norm_eps": source.setting("layer_norm_eps", _EPSILON),
        "hidden_dropout_prob": source.setting("hidden_dropout_prob", 0.1),
        "attention_probs_dropout_prob": source.setting("attention_probs_dropout_prob", 0.1),
        "initializer_range": source.setting("initializer_range", 0.02),
        "pad_token_id": pad_id,
        "tie_word_embeddings": "mlm_decoder" not in encoder.family.variables,
    }


def in_transformers(encoder: Encoder, settings: dict[str, Any], dtype: str) -> LibraryConfig | None:
    stock = encoder.family.transformers
    if stock is None or stock.only_activation not in (None, encoder.activation):
        return None
    heads = [head for head in encoder.heads if head in stock.heads]
    architecture = stock.class_prefix + tasks_for(heads)[0].suffix
    config = settings | {"architectures": [architecture], "model_type": stock.model_type, "dtype": dtype}
    if encoder.labels:
        config["id2label"] = {str(index): label for index, label in enumerate(encoder.labels)}
        config["label2id"] = {label: index for index, label in enumerate(encoder.labels)}
    return LibraryConfig(config, heads)


def in_bert4torch(encoder: Encoder, settings: dict[str, Any]) -> LibraryConfig | None:
    """Returns bert4torch's config and heads, or None. Without some keys, it gives wrong outputs and no error."""
    family, stock = encoder.family, encoder.family.bert4torch
    if stock is None or CLASSIFIER in encoder.heads or ANSWER_SPAN in encoder.heads:
        return None
    heads = [head for head in encoder.heads if head in stock.heads]
    if settings["layer_norm_eps"] != _EPSILON and MASKED_LM in heads:  # that head's norm ignores the config
        heads.remove(MASKED_LM)
    config = settings | {"model": stock.model, "segment_vocab_size": encoder.sizes["type_vocab_size"]}
    if family.positions == "rotary":
        config["pos_emb_type"] = "rotary"
    if family.norm != "layer":
        config["layer_norm_mode"] = "rmsnorm"
    if not family.biases:
        config["use_bias"] = False
    if POOLER in heads and family.pooler_activation != "tanh":
        config["with_pool"] = family.pooler_activation
    if stock.renamed:
        theirs, ours = (rows(family, names, encoder.sizes, heads) for names in (BERT4TORCH_MODULES, family.modules))
        config["mapping"] = {their.tensor: our.tensor for their, our in zip(theirs, ours, strict=True)}
    return LibraryConfig(config, heads)


def bert4torch_options(encoder: Encoder, heads: list[Head]) -> dict[str, bool | str]:
    """Returns the arguments that make bert4torch build these heads."""
    options: dict[str, bool | str] = {_BERT4TORCH_ARGUMENTS[head.output]: True for head in heads}
    if POOLER in heads and encoder.family.pooler_activation != "tanh":
        options["with_pool"] = encoder.family.pooler_activation
    return options
