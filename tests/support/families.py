"""Tiny random models of the families that only llama.cpp's converter writes, as transformers saves them."""

import peft
import torch
import transformers as T

from tests.support.chat_models import DONE, END, VOCAB_SIZE, make_tokenizer, save_pieces

_TEXT = {
    **{"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4, "vocab_size": VOCAB_SIZE},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048},
    **{"bos_token_id": 0, "pad_token_id": None, "eos_token_id": END, "initializer_range": 0.08},
}
_MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_interleaved": True}
_QWEN3_5 = {
    **{"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    "rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "beta_fast": 32.0}
_QWEN_VISION = {
    **{"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64},
    **{"num_position_embeddings": 64, "initializer_range": 0.08},
}
_VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}

# By name: the model type, the tokenizer's style, the text model's settings, and any vision tower's.
FAMILIES = {
    "qwen3.5": ("qwen3_5", "qwen35", _QWEN3_5, _QWEN_VISION),
    "qwen3.5-moe": (
        "qwen3_5_moe",
        "qwen35",
        _QWEN3_5 | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
        _QWEN_VISION,
    ),
    "qwen3-vl": (
        "qwen3_vl",
        "qwen2",
        {"head_dim": 16, "rope_parameters": _MROPE | {"mrope_section": [4, 2, 2]}},
        _QWEN_VISION | {"deepstack_visual_indexes": [0, 1]},
    ),
    "gemma4": (
        "gemma4",
        "gemma",
        {
            **{"head_dim": 16, "global_head_dim": 32, "sliding_window": 16, "num_kv_shared_layers": 2},
            **{"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB_SIZE, "pad_token_id": 0},
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
        _VISION | {"num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.08},
    ),
    "gpt-oss": (
        "gpt_oss",
        "gpt-4o",
        {"head_dim": 16, "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"sliding_window": 16, "rope_parameters": _YARN | {"rope_theta": 15e4, "truncate": False}},
        None,
    ),
    "ministral3": (
        "mistral3",
        "tekken",
        {
            **{"model_type": "ministral3", "head_dim": 16},
            "rope_parameters": _YARN
            | {"rope_theta": 1e6, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1, "beta_slow": 1.0},
        },
        _VISION
        | {"model_type": "pixtral", "patch_size": 14, "image_size": 448, "head_dim": 16, "hidden_act": "silu"}
        | {"initializer_range": 0.08},
    ),
    "granite4": (
        "granitemoehybrid",
        "smaug-bpe",
        {
            **{"layer_types": ["mamba", "attention"] * 2, "position_embedding_type": "nope"},
            **{"num_local_experts": 4, "num_experts_per_tok": 2, "shared_intermediate_size": 32},
            **{"mamba_n_heads": 2, "mamba_d_head": 64, "mamba_d_state": 16, "mamba_chunk_size": 16},
            **{"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "attention_multiplier": 0.2},
        },
        None,
    ),
    "lfm2": ("lfm2", "llama-bpe", {"full_attn_idxs": [1, 3], "block_auto_adjust_ff_dim": False}, None),
    "nemotron3": (
        "nemotron_h",
        "tekken",
        {
            **{"layers_block_type": ["mamba", "moe", "attention", "moe"], "head_dim": 16, **_EXPERTS},
            **{"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16},
            **{"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 32},
        },
        None,
    ),
    "olmo3": ("olmo3", "smaug-bpe", {"sliding_window": 16}, None),
    "glm4.7-flash": (
        "glm4_moe_lite",
        "llama-bpe",
        {
            **{"num_key_value_heads": 4, "n_routed_experts": 4, **_EXPERTS},
            **{"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 32},
        },
        None,
    ),
    "gemma3": (
        "gemma3",
        "gemma",
        {"head_dim": 16, "num_hidden_layers": 6, "pad_token_id": 0},
        _VISION | {"image_size": 448, "patch_size": 14},
    ),
}


def _template(picture):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}" + picture + "{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _save_processor(model_type, folder):
    """Returns the config's keys for the picture's tokens."""

    def tokenizer_with(picture, *others, **roles):
        tokenizer = T.AutoTokenizer.from_pretrained(folder, extra_special_tokens=roles)
        tokenizer.add_tokens(list(others), special_tokens=True)
        tokenizer.chat_template = _template(picture)
        return tokenizer

    if model_type.startswith("qwen"):
        tokens = {"vision_start": "<|vision_start|>", "image": "<|image_pad|>", "vision_end": "<|vision_end|>"}
        picture, tokens = "".join(tokens.values()), tokens | {"video": "<|video_pad|>"}
        tokenizer = tokenizer_with(picture, *tokens.values())
        images = T.Qwen2VLImageProcessor(patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3)
        processor = T.Qwen3VLProcessor(images, tokenizer, T.Qwen3VLVideoProcessor(), tokenizer.chat_template)
    elif model_type == "mistral3":
        tokens, tokenizer = {"image": "[IMG]"}, tokenizer_with("[IMG]", "[IMG]", "[IMG_BREAK]", "[IMG_END]")
        images = T.PixtralImageProcessor(patch_size=14, size={"longest_edge": 448})
        processor = T.PixtralProcessor(images, tokenizer, 14, 2, tokenizer.chat_template)
    elif model_type == "gemma3":
        tokens = {"boi": "<start_of_image>", "image": "<image_soft_token>", "eoi": "<end_of_image>"}
        tokenizer = tokenizer_with(tokens["boi"], **{f"{role}_token": text for role, text in tokens.items()})
        images = T.Gemma3ImageProcessor(size={"height": 448, "width": 448})
        processor = T.Gemma3Processor(images, tokenizer, tokenizer.chat_template, image_seq_length=64)
    else:
        tokens = {"boi": "<|image>", "image": "<|image|>", "eoi": "<image|>"}
        of_sound = {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
        tokenizer = tokenizer_with(tokens["image"], **of_sound, **{f"{role}_token": t for role, t in tokens.items()})
        parts = T.Gemma4AudioFeatureExtractor(), T.Gemma4ImageProcessor(), tokenizer, T.Gemma4VideoProcessor()
        processor = T.Gemma4Processor(*parts, chat_template=tokenizer.chat_template)
    processor.save_pretrained(folder)
    suffix = "index" if model_type in ("mistral3", "gemma3") else "id"
    ids = {f"{role}_token_{suffix}": tokenizer.convert_tokens_to_ids(text) for role, text in tokens.items()}
    return ids | ({"mm_tokens_per_image": 64} if model_type == "gemma3" else {})


def write_family(folder, name, **changes):
    """Writes `base`, and `adapter` with a LoRA on its attention."""
    model_type, style, text, vision = FAMILIES[name]
    base, text = folder / "base", _TEXT | text | changes
    base.mkdir(parents=True)
    if style == "gemma":
        save_pieces(base, style, _template(""))
    else:
        tokenizer = make_tokenizer(style)
        tokenizer.add_tokens(["[gMASK]", "<|user|>", "<|observation|>"] if "glm" in name else [], special_tokens=True)
        tokenizer.save_pretrained(base)
    settings = {"text_config": text, "vision_config": vision, **_save_processor(model_type, base)} if vision else text
    if name == "gemma4":  # whose vocabulary has no padding
        text |= dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), len(T.AutoTokenizer.from_pretrained(base)))
    torch.manual_seed(0)
    auto_class = T.AutoModelForImageTextToText if vision else T.AutoModelForCausalLM
    model = auto_class.from_config(T.AutoConfig.for_model(model_type, **settings))
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():  # zeros and ones would hide a lost tensor
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config.update(eos_token_id=[END, DONE])
    model.save_pretrained(base)
    model.name_or_path = str(base)
    targets = r"(?!.*vision_tower).*\.(q_proj|q_b_proj|o_proj)"
    lora = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(folder / "adapter")
    return folder / "adapter"
