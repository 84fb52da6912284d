"""Every architecture that transformers offers for a task, made tiny by setting its sizes."""

import torch
import transformers as T
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": (T.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (T.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "seq2seq": (T.AutoModelForSeq2SeqLM, modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    "image": (T.AutoModelForImageClassification, modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES),
    "ctc": (T.AutoModelForCTC, modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES),
}
ARCHITECTURES = [f"{task}-{model_type}" for task, (_, names) in TASKS.items() for model_type in names]

_VOCABULARY, _MOST_PARAMETERS = 96, 16_000_000
_SIZES = {
    32: "hidden_size d_model n_embd n_embed embedding_size emb_dim dim embed_dim word_embed_proj_dim "
    "output_hidden_size attention_hidden_size",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner d_inner dff hidden_dim ffn_hidden_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank q_lora_rank "
    "head_dim d_kv d_head v_head_dim patch_size num_conv_pos_embeddings",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "attention_heads num_key_value_heads num_experts_per_tok moe_topk num_conv_pos_embedding_groups",
    1: "n_group topk_group first_k_dense_replace",
    64: "image_size",
    _VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size",
}
_BY_KEY = {key: size for size, keys in _SIZES.items() for key in keys.split()}


def shrunk(values, keep=()):
    result = {}
    for key, value in values.items():
        if (
            key in ("out_features", "out_indices", "stage_names") and "num_hidden_layers" not in keep
        ):  # they follow from the depth
            continue
        if key == "depths" and isinstance(value, list | tuple):
            result[key] = [1] * len(value)
        elif isinstance(value, dict) and "model_type" in value:
            result[key] = shrunk(value, keep)
        elif key in _BY_KEY and key not in keep and type(value) is int:
            result[key] = _BY_KEY[key]
        elif key.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            result[key] = (value if isinstance(value, int) else value[0]) % _VOCABULARY
        elif key == "conv_dim":
            result[key] = [8] * len(value)
        elif key.endswith(("layer_types", "layers_block_type", "no_rope_layers")) and isinstance(value, list):
            result[key] = [value[0], value[-1]]
        else:
            result[key] = value
    if "qk_rope_head_dim" in result and "head_dim" in result:
        result["head_dim"] = result["qk_rope_head_dim"]
    return result


def inputs_of(model):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(4, _VOCABULARY // 2, (2, 12), generator=generator)
    if model.main_input_name == "input_ids":
        return {"input_ids": ids} | ({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})
    size = getattr(getattr(model.config, "vision_config", model.config), "image_size", None) or 64
    shapes = {"pixel_values": (1, 3, size, size), "input_values": (1, 4000)}
    width = getattr(model.config, "feature_projection_input_dim", 80)
    return {model.main_input_name: torch.randn(shapes.get(model.main_input_name, (1, 40, width)), generator=generator)}


@torch.no_grad()
def logits_of(model):
    torch.manual_seed(0)
    return model.eval()(**inputs_of(model)).logits


def shrunken(architecture):
    """A tiny model with random weights, or None where setting the sizes does not give one that runs."""
    task, _, model_type = architecture.partition("-")
    auto_class = TASKS[task][0]
    if model_type == "timm_wrapper":  # it names a timm model, and has no sizes
        return None
    for keep in (
        (),
        ("head_dim", "patch_size", "image_size"),
        ("patch_size", "image_size", "embed_dim", "hidden_size"),
    ):
        try:
            config_class = T.CONFIG_MAPPING[model_type]
            values = shrunk(config_class().to_dict(), keep)
            with torch.device("meta"):
                if auto_class.from_config(config_class.from_dict(values)).num_parameters() > _MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = auto_class.from_config(config_class.from_dict(values), dtype=torch.float32)
            for weight in model.parameters():  # some start at zero, which would hide what lies before them
                weight.data += 0.02 * torch.randn_like(weight)
            if logits_of(model).isfinite().all():
                return model
        except Exception:  # each has its own rules for which sizes go together
            continue
    return None
