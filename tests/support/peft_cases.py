"""Builds tiny bases and adapters with transformers and peft. The live, unmerged model is the oracle."""

from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers as T

_SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {"vocab_size": 64, "max_position_embeddings": 64, "initializer_range": 0.3, **_SMALL}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_SEQ2SEQ = {
    "vocab_size": 64,
    "d_model": 16,
    "init_std": 0.3,
    **{
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 24)]
    },
    **_TOKENS,
}
_T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, **_TOKENS}
_WHISPER = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 20, "begin_suppress_tokens": None}

BASES = {
    "llama": lambda: T.LlamaForCausalLM(T.LlamaConfig(**_TEXT)),
    "llama-tied": lambda: T.LlamaForCausalLM(T.LlamaConfig(**_TEXT, tie_word_embeddings=True)),
    "gemma": lambda: T.Gemma3ForCausalLM(T.Gemma3TextConfig(**_TEXT, head_dim=8, num_key_value_heads=2)),
    "mixtral": lambda: T.MixtralForCausalLM(T.MixtralConfig(**_TEXT, num_local_experts=3, num_key_value_heads=2)),
    "gpt-oss": lambda: T.GptOssForCausalLM(
        T.GptOssConfig(**_TEXT, num_local_experts=3, num_experts_per_tok=2, num_key_value_heads=2, head_dim=8)
    ),
    "llava": lambda: T.LlavaForConditionalGeneration(
        T.LlavaConfig(
            vision_config=T.CLIPVisionConfig(**_SMALL, image_size=8, patch_size=4),
            text_config=T.LlamaConfig(**_TEXT),
            image_token_index=63,
        )
    ),
    "neox": lambda: T.GPTNeoXForCausalLM(T.GPTNeoXConfig(**_TEXT)),
    "gpt2": lambda: T.GPT2LMHeadModel(
        T.GPT2Config(vocab_size=64, n_embd=16, n_layer=2, n_head=2, initializer_range=0.3, **_TOKENS)
    ),
    "t5": lambda: T.T5ForConditionalGeneration(T.T5Config(**_T5)),
    "bart": lambda: T.BartForConditionalGeneration(T.BartConfig(**_SEQ2SEQ)),
    "whisper": lambda: T.WhisperForConditionalGeneration(T.WhisperConfig(**_SEQ2SEQ, **_WHISPER)),
    "bert": lambda: T.BertForPreTraining(T.BertConfig(**_TEXT)),
    "bert-mlm": lambda: T.BertForMaskedLM(T.BertConfig(**_TEXT)),
    "bert-cls": lambda: T.BertForSequenceClassification(T.BertConfig(**_TEXT)),
    "vit": lambda: T.ViTForImageClassification(
        T.ViTConfig(**_SMALL, image_size=8, patch_size=4, initializer_range=0.3)
    ),
    "resnet": lambda: T.ResNetForImageClassification(T.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])),
    "wav2vec2": lambda: T.Wav2Vec2ForCTC(
        T.Wav2Vec2Config(**_SMALL, conv_dim=(4,) * 7, num_conv_pos_embedding_groups=2, mask_time_prob=0)
    ),
    "wav2vec2-pretraining": lambda: T.Wav2Vec2ForPreTraining(BASES["wav2vec2"]().config),
    "patchtst": lambda: T.PatchTSTForPrediction(T.PatchTSTConfig(d_model=16, ffn_dim=24, num_hidden_layers=1)),
}


def lora(*targets, **options):
    return peft.LoraConfig(
        **{"r": 4, "lora_alpha": 6, "target_modules": list(targets) or ["q_proj", "v_proj"]} | options
    )


def adalora(*targets, **options):
    schedule = {"init_r": 6, "target_r": 2, "lora_alpha": 16, "total_step": 6, "tinit": 1, "tfinal": 2, "deltaT": 1}
    return peft.AdaLoraConfig(target_modules=list(targets) or ["q_proj", "v_proj"], **schedule | options)


@dataclass
class Case:
    adapter: Path
    base: Path
    model: torch.nn.Module
    """The base's class, with peft's layers in it."""

    def error_of(self, release):
        """The largest difference in outputs from the stock loader's model, over the largest output."""
        loaded, report = type(self.model).from_pretrained(release, dtype=torch.float32, output_loading_info=True)
        assert not report["missing_keys"] and not report["mismatched_keys"]
        expected, actual = (outputs(model, self.model) for model in (self.model, loaded))
        return float((actual - expected).abs().max() / expected.abs().max())


@torch.no_grad()
def outputs(model, like):
    config, generator = like.config, torch.Generator().manual_seed(1)

    def ids():  # every token of a tiny vocabulary
        return torch.randperm(config.vocab_size, generator=generator)[: config.vocab_size // 4 * 4].reshape(4, -1)[
            :, :17
        ]

    if like.main_input_name == "input_ids":
        inputs = {"input_ids": ids()}
    elif like.main_input_name == "input_features":
        inputs = {
            "input_features": torch.randn(
                1, config.num_mel_bins, 2 * config.max_source_positions, generator=generator
            ).expand(4, -1, -1)
        }
    else:
        shape = (2, 3, 8, 8) if like.main_input_name == "pixel_values" else (1, 4000)
        inputs = {like.main_input_name: torch.randn(shape, generator=generator)}
    return model.eval()(**inputs, **({"decoder_input_ids": ids()} if config.is_encoder_decoder else {}))[0]


def save_base(folder, name, dtype=torch.float32, **saving):
    torch.manual_seed(0)
    model = BASES[name]()
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.to(dtype).save_pretrained(folder, **saving)
    return type(model)


def make_case(
    folder,
    base,
    config,
    *,
    load_as=None,
    resize=None,
    strength=0.2,
    prune=False,
    dtype=torch.float32,
    shard=None,
    save=None,
    **loading,
):
    """`base` is a key of BASES or a model's folder. Noise of size `strength` stands in for training."""
    folder = Path(folder).absolute()
    if isinstance(base, str):
        saved_as = save_base(folder / "base", base, dtype, **({"max_shard_size": shard} if shard else {}))
        base, load_as = folder / "base", load_as or saved_as
    torch.manual_seed(1)
    model = load_as.from_pretrained(base, dtype=torch.float32, **loading)
    if resize:
        model.resize_token_embeddings(resize, mean_resizing=False)
    wrapped = peft.get_peft_model(model, config)
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data += strength * torch.randn_like(parameter)
    if prune:
        _prune(wrapped)
    for module in wrapped.modules():
        if isinstance(getattr(module, "base_layer", None), torch.nn.Conv1d):
            module.stride = module.base_layer.stride
    wrapped.save_pretrained(folder / "adapter", **save or {})
    return Case(folder / "adapter", Path(base), wrapped.get_base_model().eval())


def _prune(wrapped):
    """As AdaLoRA's allocator leaves it, with the first module at rank 0."""
    pattern = {}
    for name, weights in wrapped.base_model.model.named_parameters():
        if "lora_E" in name:
            kept = (torch.rand(len(weights)) < 0.6) & bool(pattern)
            weights.data[~kept] = 0
            pattern[name] = kept.tolist()
    wrapped.peft_config["default"].rank_pattern = pattern
