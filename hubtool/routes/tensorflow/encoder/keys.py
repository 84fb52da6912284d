"""The keys that an encoder's config may hold."""

from hubtool.routes.tensorflow.encoder.family import Family
from hubtool.routes.tensorflow.settings import KnownKeys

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
