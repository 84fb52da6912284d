"""Writes bert4torch's config for a transformers model, or says why bert4torch would compute something else."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from hubtool.common.errors import InputError
from hubtool.runtimes.bert4torch import NO_PADDING, T5_SETTINGS, t5_padding

Config = dict[str, Any]
Names = Collection[str]

DO_NOT_ASK_FOR_IT = "Leave out `bert4torch = true`."
_SIZES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
# bert4torch hides each token with the padding id. A decoder's is often its end token, which a chat holds many times.
_DECODER = {"layer_type": "LLMLayer", "final_layernorm": True, "segment_vocab_size": 0, "pad_token_id": NO_PADDING}
_MASKED_LM_EPSILON = 1e-12  # bert4torch's head ignores the config
# In this order, they turn the names of an encoder's tensors into bert4torch's.
_ENCODER_NAMES = {
    r"^(bert|roberta)\.": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    "token_type_embeddings": "segment_embeddings",
    r"embeddings\.LayerNorm": "embeddings.layerNorm",
    r"encoder\.layer": "encoderLayer",
    r"attention\.self\.(\w)\w+": r"multiHeadAttention.\1",
    r"attention\.output\.dense": "multiHeadAttention.o",
    r"attention\.output\.LayerNorm": "attnLayerNorm",
    r"(intermediate|output)\.dense": r"feedForward.\1Dense",
    r"output\.LayerNorm": "ffnLayerNorm",
    r"pooler\.dense": "pooler",
    r"cls\.seq_relationship": "nsp",
    r"(cls\.predictions\.transform|lm_head)\.dense": "mlmDense",
    r"cls\.predictions\.transform\.LayerNorm|lm_head\.layer_norm": "mlmLayerNorm",
    r"(cls\.predictions|lm_head)\.bias": "mlmBias",
    r"(cls\.predictions|lm_head)\.decoder": "mlmDecoder",
}


def config_for(config: Config, generation: Mapping[str, Any], class_name: str, names: Names) -> Config:
    """`config` has every key that transformers gives the model, and `names` are those of the stored tensors."""
    model_type = config["model_type"]
    if model_type not in _FAMILIES:
        raise _refusal(f"hubtool writes its config for {', '.join(_FAMILIES)}, and this is a {model_type} model")
    write, classes = _FAMILIES[model_type]
    if not re.fullmatch(classes, class_name):
        raise _refusal(f"it has no counterpart of {class_name}")
    written = write(config, names)
    if class_name.endswith(("CausalLM", "LMHeadModel", "Generation")):
        ids = {"eos_token_id": generation.get("eos_token_id", config.get("eos_token_id"))}
        if config.get("is_encoder_decoder"):  # bert4torch would put a decoder's start token after the prompt
            ids["bos_token_id"] = _start_token(config)
        written["generation_config"] = ids | {"pad_token_id": written["pad_token_id"]}
    return written


def has_masked_lm(config: Config, class_name: str) -> bool:
    """Whether the model has a masked-LM head that bert4torch computes rightly."""
    return class_name.endswith(("MaskedLM", "PreTraining")) and config.get("layer_norm_eps") == _MASKED_LM_EPSILON


def _refusal(cause: str) -> InputError:
    return InputError(f"bert4torch would not give this model's outputs: {cause}. {DO_NOT_ASK_FOR_IT}")


def _refuse_any(causes: Mapping[str, object]) -> None:
    for cause in filter(causes.get, causes):
        raise _refusal(cause)


def _encoder(config: Config, names: Names) -> Config:
    _refuse_any({"its encoders have no causal attention": config.get("is_decoder")})
    same = (*_SIZES, "hidden_act", "max_position_embeddings", "layer_norm_eps", "tie_word_embeddings")
    written = {key: config[key] for key in (*same, "hidden_dropout_prob", "attention_probs_dropout_prob")}
    written |= {"model": "bert", "segment_vocab_size": config["type_vocab_size"]}
    written["pad_token_id"] = config["pad_token_id"] or 0
    if config["model_type"] != "bert":
        written |= {"model": "roberta", "custom_position_ids": "start_at_padding"}
    if not any(name.startswith("bert.") for name in names):
        written["mapping"] = {_in_bert4torch(name): name for name in names}
    return written


def _in_bert4torch(name: str) -> str:
    for pattern, replacement in _ENCODER_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def _t5(config: Config, names: Names) -> Config:
    _refuse_any(
        {
            "it needs as many decoder layers as encoder layers": config["num_layers"] != config["num_decoder_layers"],
            "its relative positions always reach 128 tokens": config["relative_attention_max_distance"] != 128,
        }
    )
    sizes = [config[key] for key in ("vocab_size", "d_model", "num_layers", "num_heads", "d_ff")]
    return {
        **T5_SETTINGS,
        **dict(zip(_SIZES, sizes, strict=True)),
        "model": "t5.1.1" if config["is_gated_act"] else "t5.1.0",
        "attention_head_size": config["d_kv"],
        "hidden_act": config["dense_act_fn"],
        "relative_attention_num_buckets": config["relative_attention_num_buckets"],
        "layer_norm_eps": config["layer_norm_epsilon"],
        "logit_scale": bool(config.get("scale_decoder_outputs")),
        "tie_word_embeddings": "lm_head.weight" not in names,
        "hidden_dropout_prob": config["dropout_rate"],
        "pad_token_id": t5_padding(config["pad_token_id"], _start_token(config)),
    }


def _start_token(config: Config) -> int:
    return int(config.get("decoder_start_token_id") or config["pad_token_id"])


def _gpt2(config: Config, names: Names) -> Config:
    is_scaled_as_usual = config["scale_attn_weights"] and not config["scale_attn_by_inverse_layer_idx"]
    _refuse_any(
        {
            "it scales attention in one way only": not is_scaled_as_usual,
            "it cannot load a head that is not tied to the embedding": not config["tie_word_embeddings"],
            "it needs the prefix `transformer.` on each tensor": "transformer.wte.weight" not in names,
        }
    )
    width = config["n_embd"]
    sizes = [config["vocab_size"], width, config["n_layer"], config["n_head"], config["n_inner"] or 4 * width]
    return {
        **_DECODER,
        **dict(zip(_SIZES, sizes, strict=True)),
        "model": "gpt2",
        "hidden_act": config["activation_function"],
        "max_position_embeddings": config["n_positions"],
        "layer_norm_eps": config["layer_norm_epsilon"],
        "tie_word_embeddings": True,
    }


def _llama_or_qwen(config: Config, names: Names) -> Config:
    model_type, rope = config["model_type"], config["rope_parameters"]
    _refuse_any(
        {
            f"its {rope['rope_type']} scaling of RoPE is not transformers'": rope["rope_type"] != "default",
            "it has no layers with a sliding window": "sliding_attention" in (config.get("layer_types") or ()),
            "it does not load this model's biases": config.get("attention_bias") or config.get("mlp_bias"),
        }
    )
    same = (*_SIZES, "hidden_act", "max_position_embeddings", "num_key_value_heads", "tie_word_embeddings")
    return {
        **_DECODER,
        **{key: config[key] for key in same},
        "model": model_type,
        "attention_head_size": config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        "attn_type": "Qwen3Attention" if model_type == "qwen3" else "RopeAttention",
        "mlp_type": "LlamaFeedForward",
        "pos_emb_type": "rotary",
        "rope_rank": "rotate_half",
        "rope_theta": rope["rope_theta"],
        "layer_norm_mode": "rmsnorm",
        "layer_norm_eps": config["rms_norm_eps"],
        "use_bias": False,
        "attention_bias": model_type == "qwen2",
    }


# By model type: what writes the config, and a pattern of the classes that bert4torch has a counterpart of.
_FAMILIES: dict[str, tuple[Callable[[Config, Names], Config], str]] = {
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), (_encoder, r"\w+([tTa]Model|ForMaskedLM|ForPreTraining)")),
    **dict.fromkeys(("t5", "mt5"), (_t5, r"\w+ForConditionalGeneration")),
    "gpt2": (_gpt2, "GPT2LMHeadModel"),
    **dict.fromkeys(("llama", "qwen2", "qwen3"), (_llama_or_qwen, r"\w+ForCausalLM")),
}
