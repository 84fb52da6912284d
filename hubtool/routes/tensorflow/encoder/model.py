"""Works out an encoder: its sizes and heads from the tensors, and the rest from the config and the recipe."""

from dataclasses import dataclass

from hubtool.common.errors import InputError
from hubtool.common.progress import log
from hubtool.routes.tensorflow.encoder.family import Family, heads_in
from hubtool.routes.tensorflow.encoder.heads import class_names, refuse_token_classifier
from hubtool.routes.tensorflow.encoder.parts import ANSWER_SPAN, CLASSIFIER, POOLER, Head
from hubtool.routes.tensorflow.settings import KnownKeys
from hubtool.routes.tensorflow.source import TfSource, known_activation

_USED = (
    *("vocab_size", "type_vocab_size", "max_position_embeddings", "embedding_size", "hidden_size"),
    *("intermediate_size", "num_attention_heads", "attention_head_size", "attention_key_size", "num_hidden_layers"),
    *("hidden_act", "layer_norm_eps", "num_labels", "id2label", "do_lower_case", "strip_accents"),
)
# Forks of BERT turn these on, and keep its variables.
_SWITCHED_OFF = (
    *("is_decoder", "add_cross_attention", "is_encoder_decoder", "use_relative_position", "rotary_value"),
    *("pre_ln", "use_pre_layer_norm", "net_structure_type", "gap_size", "num_memory_blocks"),
)
_USUAL_POSITIONS = 512
_MOST_ROTARY_POSITIONS = 1 << 17  # the release stores a table of them
_MOST_SHARED_LAYERS = 1000


def known_keys(family: Family) -> KnownKeys:
    return KnownKeys(
        used=_USED,
        fixed={
            **dict.fromkeys(_SWITCHED_OFF, (False,)),
            **dict.fromkeys(("num_hidden_groups", "inner_group_num", "down_scale_factor"), (1,)),
            "model_type": family.model_types,
            "position_embedding_type": ("absolute",) if family.positions == "learned" else ("rotary",),
            "directionality": ("bidi",),
            "pooler_type": ("first_token_transform",),
            "ln_type": ("postln",),
            "layers_to_keep": ([],),
            "pruned_heads": ({},),
            "tie_word_embeddings": (True,),
            "use_bias": (family.biases,),
            "problem_type": ("single_label_classification",),
        },
        harmless={
            "in Google's configs, but read by none of its code": "pooler_fc_size pooler_num_* pooler_size_per_head",
            "for heads that these checkpoints lack": "summary_*",
            "what the vocabulary shows": "pad_token_id bos_token_id eos_token_id eos_token_ids",
            "the reverse of id2label": "label2id",
        },
    )


@dataclass(frozen=True)
class Encoder:
    family: Family
    sizes: dict[str, int]
    heads: list[Head]
    labels: list[str] | None
    """The class names, or None without a classifier."""
    activation: str
    trained_with: str | None
    """The library that trained the model, or None if that makes no difference."""


def identify(source: TfSource, family: Family) -> Encoder:
    source.account_for(known_keys(family), family.title)
    heads, sizes = heads_in(source, family), _sizes(source, family)
    if ANSWER_SPAN in heads and POOLER in heads and not any(head.reads_pooler for head in heads):
        heads.remove(POOLER)  # run_squad saves one that it neither trains nor reads
    if CLASSIFIER in heads:
        refuse_token_classifier(source, family)
        sizes["num_labels"] = source.matrix_shape(family.variables["classifier"] + "_weights")[0]
    source.agree(sizes, {"attention_key_size": "attention_head_size"})
    labels = class_names(source, sizes.get("num_labels"))

    activation = known_activation(source.config.get("hidden_act", "gelu"), source)
    trained_with = source.stated_trainer(family.gelu, family.title)
    if activation == "gelu":
        if len(set(family.gelu.values())) > 1:
            trained_with = trained_with or _infer_trainer(source, family)
        activation = family.gelu[trained_with] if trained_with else next(iter(family.gelu.values()))
    return Encoder(family, sizes, heads, labels, activation, trained_with)


def _sizes(source: TfSource, family: Family) -> dict[str, int]:
    variables = family.variables
    vocab_size, narrow = source.matrix_shape(variables["words"])
    wide, hidden = source.matrix_shape(variables["output"].format(0) + "/kernel")
    usual_heads = hidden // family.head_size if family.head_size else 0
    heads = _stated_size(source, "num_attention_heads", usual_heads, hidden)
    if hidden % heads:
        raise InputError(
            f"num_attention_heads is {heads}, which does not divide {source.checkpoint.prefix}'s hidden size of "
            f"{hidden}. Put its own config beside it, or pass --set shapes.num_attention_heads=N."
        )
    if family.shares_one_layer:
        layers = _stated_size(source, "num_hidden_layers", 0, _MOST_SHARED_LAYERS)
    else:
        layers = source.count(variables["output"].partition("{}")[0])
    if family.positions == "learned":
        positions = source.matrix_shape(variables["positions"])[0]
    else:
        positions = _stated_size(source, "max_position_embeddings", _USUAL_POSITIONS, _MOST_ROTARY_POSITIONS)
    return {
        "vocab_size": vocab_size,
        "type_vocab_size": source.matrix_shape(variables["segments"])[0],
        "max_position_embeddings": positions,
        "embedding_size": narrow,
        "hidden_size": hidden,
        "intermediate_size": wide,
        "num_attention_heads": heads,
        "attention_head_size": hidden // heads,
        "num_hidden_layers": layers,
    }


def _stated_size(source: TfSource, key: str, usual: int, most: int) -> int:
    size = int(source.setting(key, source.recipe.shapes.get(key, usual)))
    if not 0 < size <= most:
        raise InputError(
            f"The tensors of {source.checkpoint.prefix} do not show its {key}, which must be from 1 to {most}. "
            f"Put its own config beside it, or pass --set shapes.{key}=N."
        )
    return size


def _infer_trainer(source: TfSource, family: Family) -> str:
    if family.usual_trainer:
        log.info("Taking GELU to be the exact one. For the tanh form of Google's code, pass --set trained_with=google.")
        return family.usual_trainer
    if source.sentencepiece_file and not source.vocab_file:
        sign = source.sentencepiece_file.name
        log.info(f"Inferred trained_with=google from {sign}. --set trained_with=... overrides that.")
        return "google"
    raise InputError(
        f"Google's code and bert4keras compute different GELUs for {family.title}, and nothing beside this checkpoint "
        "says which trained it. Pass --set trained_with=google, or --set trained_with=bert4keras."
    )
