"""Tiny random chat models with byte-level BPE, each saved by transformers with a LoRA by peft."""

from pathlib import Path

from hubtool.models.behaviour import PROSE
from tests.support.plain import write_json

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
DATED = "{{ bos_token }}Today is {{ date_string if date_string is defined else '26 Jul 2024' }}.\n" + CHATML
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

_CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+ENDINGS"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*ENDINGS"
    r"|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# llama.cpp knows two of these names, and stops at them of its own accord. It does not know <|done|>.
SPECIAL = ["<|start|>", "<|im_start|>", "<|im_end|>", "<|done|>", "<|endoftext|>"]
END, DONE = 2, 3
VOCAB_SIZE = 640  # more than the tokenizer has, as in Qwen


def make_tokenizer(style, template=CHATML):
    """Its merges are learned across word boundaries, so each way of cutting text gives other ids."""
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    from hubtool.formats.gguf.llama_tokenizer import AWKWARD_TEXTS

    def cut_by(pattern):
        return [pre_tokenizers.Split(Regex(pattern), "isolated"), only_bytes]

    only_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    steps = {
        "gpt-2": [gpt2],
        "smollm": [pre_tokenizers.Digits(individual_digits=True), gpt2],
        "qwen2": cut_by(_WORDS.replace("DIGITS", r"\p{N}")),
        "qwen35": cut_by(
            _WORDS.replace("DIGITS", r"\p{N}").replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
        ),
        "llama-bpe": cut_by(_WORDS.replace("DIGITS", r"\p{N}{1,3}")),
        "smaug-bpe": [
            pre_tokenizers.Split(Regex(_WORDS.replace("DIGITS", r"\p{N}{1,3}")), "removed", invert=True),
            only_bytes,
        ],
        "tekken": cut_by(_CASED.replace("ENDINGS", "").replace("DIGITS", r"\p{N}")),
        "gpt-4o": cut_by(_CASED.replace("ENDINGS", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("DIGITS", r"\p{N}{1,3}")),
    }[style]
    tokenizer = Tokenizer(models.BPE(ignore_merges=style in ("llama-bpe", "tekken")))
    tokenizer.pre_tokenizer, tokenizer.decoder = only_bytes, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, special_tokens=SPECIAL, initial_alphabet=alphabet, max_token_length=5, show_progress=False
    )
    tokenizer.train_from_iterator([*AWKWARD_TEXTS, *["1234567890 0123 2024"] * 9], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.add_tokens(["<think>"])
    if style == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    if style == "llama-bpe":
        tokenizer.post_processor = processors.TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|start|>", eos_token="<|im_end|>", chat_template=template
    )


def save_pieces(folder, style, template):
    """Trains SentencePiece as Llama 2's and Gemma's were, and saves it as each family does."""
    import sentencepiece
    import transformers

    from hubtool.formats.gguf.llama_tokenizer import AWKWARD_TEXTS

    texts = [*AWKWARD_TEXTS, PROSE]
    if style == "gemma":  # none of whose pieces mixes a line end with other text
        texts = [line for text in texts for line in text.split("\n") if line]
    with (folder / "tokenizer.model").open("wb") as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts * 3),
            model_writer=model,
            **{"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "normalization_rule_name": "identity"},
            **{"add_dummy_prefix": style != "gemma", "remove_extra_whitespaces": False, "minloglevel": 2},
            control_symbols=["<|done|>"],
            user_defined_symbols=["\n", "\n\n"] if style == "gemma" else [],
            allow_whitespace_only_pieces=True,
        )
    settings = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
    if style == "model-alone":
        write_json(
            folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", chat_template=template, **settings
        )
        return
    kind = transformers.GemmaTokenizer if style == "gemma" else transformers.LlamaTokenizer
    tokenizer = kind.from_pretrained(folder, chat_template=template, **settings)
    added = ["<|im_start|>", "<|im_end|>", "<|end|>"]
    tokenizer.add_tokens([transformers.AddedToken(text, rstrip=style == "phi3", special=True) for text in added])
    if style == "phi3":
        tokenizer.add_tokens([transformers.AddedToken("<|endoftext|>", special=True)])
    (folder / "tokenizer.model").unlink()
    tokenizer.save_pretrained(folder)


def write_chat_model(folder: Path, model_type, style, *, template=CHATML, dtype="float32", alpha=1, **config) -> Path:
    """Writes `base` and `adapter`, and returns the adapter's folder."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": VOCAB_SIZE}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    stated = (
        sizes
        | heads
        | {"bos_token_id": 0, "pad_token_id": None, "eos_token_id": END, "initializer_range": 0.08}
        | config
    )
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **stated))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases start at zero and norms at one, which would hide a lost one
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config.update(eos_token_id=[END, DONE], do_sample=True, temperature=0.5)
    model.to(getattr(torch, dtype)).save_pretrained(folder / "base")
    if style in ("llama2", "gemma", "phi3", "model-alone"):
        save_pieces(folder / "base", style, template)
    else:
        make_tokenizer(style, template).save_pretrained(folder / "base")
    targets = {"gpt2": ["c_fc"], "phi3": ["qkv_proj", "down_proj"]}.get(model_type, ["q_proj", "k_proj", "down_proj"])
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, lora_alpha=alpha, target_modules=targets, init_lora_weights=False
    )
    model.name_or_path = str(folder / "base")
    peft.get_peft_model(model, lora).save_pretrained(folder / "adapter")
    return folder / "adapter"


def merged(adapter: Path):
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(adapter.parent / "base", dtype=torch.float32)
    return peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()
