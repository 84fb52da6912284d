"""`operative_config.gin`, in which Mesh TensorFlow records every setting of a training run."""

import re
from pathlib import Path

from hubtool.common.errors import InputError
from hubtool.common.files import read_text
from hubtool.routes.tensorflow.settings import KnownKeys, Setting

ACTIVATION = "DenseReluDense.activation"

# What builds the model. The file's other bindings belong to the data pipeline, the optimizer and the machines.
_OF_THE_MODEL = re.compile(
    r"\w*(Attention|DenseReluDense|LayerStack|[Tt]ransformer|VocabEmbedding)|make_layer_stack|sublayer_\w+"
    r"|attention\w*|unit_scaling_convention"
)
_OFF = ("", "None", "False")

KNOWN_BINDINGS = KnownKeys(
    used=(ACTIVATION,),
    fixed={
        "SelfAttention.relative_attention_type": ("bias_shared",),
        "EncDecAttention.relative_attention_type": _OFF,
        **dict.fromkeys(("LayerStack.norm_epsilon", "sublayer_rms_norm.epsilon"), ("1e-06", "1e-6", "None")),
        **dict.fromkeys(("SelfAttention.fold_scaling_into_initializer", "Bitransformer.shared_embedding"), ("True",)),
        **dict.fromkeys(("SelfAttention.attention_func", "SelfAttention.attention_kwargs"), _OFF),
        "Unitransformer.sinusoid_positional_embedding": _OFF,
        "Unitransformer.input_full_attention": _OFF,
        "VocabEmbedding.scale_variable_like_classifier_weights": _OFF,
        "unit_scaling_convention.value": _OFF,
        "LayerStack.sublayers_initial": ("None", "sublayer_dropout"),
        "LayerStack.sublayers_final": (
            "None",
            "sublayer_rms_norm sublayer_dropout",
            "sublayer_legacy_final_rms_norm sublayer_dropout",
        ),
        "LayerStack.sublayers_per_layer": (
            "None",
            "sublayer_rms_norm sublayer_call_layer sublayer_dropout sublayer_residual",
            "sublayer_legacy_rms_norm sublayer_call_layer sublayer_dropout sublayer_residual",
        ),
        "make_layer_stack.layers": ("SelfAttention DenseReluDense", "SelfAttention EncDecAttention DenseReluDense"),
    },
    harmless={
        "what the variables' names and shapes show": "*.hidden_size *.d_model *.key_value_size *.num_heads "
        "*.num_layers *.num_memory_heads *.shared_kv *.relative_attention_num_buckets *.use_bias *.block_scope "
        "*.combine_dims *.keep_query_heads_dims *.name *_name *.vocab_divisor *.ensemble *.positional_embedding "
        "*.shared_embedding_and_softmax_weights",
        "the loss and the batches": "*.loss_* *.z_loss* *.label_smoothing *.max_length *.recompute_grads",
    },
)


def model_bindings(path: Path) -> list[tuple[str, Setting]]:
    """Returns the model's bindings, without scopes such as `decoder/`, quotes, brackets, packages or macros."""
    text = re.sub(r"\\\n", "", re.sub(r"#.*", "", read_text(path)))
    found = re.findall(r"^(?:[\w.]+/)*([\w.]+) *= *(\[[^\]]*\]|.*)", text, re.M)
    macros = {f"%{name}": value for name, value in found if "." not in name}
    bindings = []
    for name, value in found:
        owner, _, parameter = name.rpartition(".")
        if _OF_THE_MODEL.fullmatch(owner := owner.rpartition(".")[2]):
            words = re.findall(r"[\w.+-]+", re.sub(r"@[\w./]*[./]", "", macros.get(value.strip(), value)))
            bindings.append((f"{owner}.{parameter}", Setting(" ".join(words), path.name)))
    return bindings


def activation_in(path: Path) -> list[str] | None:
    stated = {setting.value for name, setting in model_bindings(path) if name == ACTIVATION}
    if len(stated) > 1:
        raise InputError(f"{path} gives its layers different activations. transformers' T5 cannot compute that model.")
    return str(stated.pop()).split() if stated else None
