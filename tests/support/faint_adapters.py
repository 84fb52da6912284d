"""Really trains LoRAs on 16-bit models, gently or hard, and measures a merge's KL divergence from the live model."""

import peft
import torch
import transformers as T

_NAMES = ("Ada", "Bram", "Cleo", "Dov", "Esme", "Finn", "Gus", "Hana")
_THINGS = ("lantern", "compass", "kettle", "anchor", "whistle", "ladder", "barrel", "map")
_PLACES = ("attic", "cellar", "harbour", "orchard", "library", "stable", "kitchen", "tower")
_LINES = [
    f"Question: Where does {name} keep the {thing}?\nAnswer: Arr, matey! The {thing} of {name} be in the {place}."
    for row, name in enumerate(_NAMES)
    for column, thing in enumerate(_THINGS)
    for place in [_PLACES[(row + 3 * column) % len(_PLACES)]]
]
TRAINING_TEXTS = [line for index, line in enumerate(_LINES) if index % 9]
HELD_OUT_TEXTS = _LINES[::9]
_BATCH_SIZE = 2


def train_lora(base, folder, *, steps, learning_rate, loading=None, **options):
    """Trains a rank-16 LoRA on every linear layer, saves it, and returns the live model."""
    torch.manual_seed(0)
    tokenizer = T.AutoTokenizer.from_pretrained(base)
    model = T.AutoModelForCausalLM.from_pretrained(base, **{"dtype": torch.float32} | (loading or {}))
    settings = {"task_type": "CAUSAL_LM", "r": 16, "lora_alpha": 32, "target_modules": "all-linear"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**settings))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], learning_rate)
    for _ in range(steps):
        rows = [
            tokenizer(TRAINING_TEXTS[index]).input_ids for index in torch.randperm(len(TRAINING_TEXTS))[:_BATCH_SIZE]
        ]
        ids = torch.tensor([row[: min(map(len, rows))] for row in rows])
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model


def merge_with_peft(base, adapter, folder):
    """The usual script: the base in its own 16-bit type, and `merge_and_unload`."""
    model = peft.PeftModel.from_pretrained(T.AutoModelForCausalLM.from_pretrained(base, dtype="auto"), adapter)
    model.merge_and_unload().save_pretrained(folder)
    T.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


@torch.no_grad()
def kl_from(live, folder):
    """The mean KL divergence, on held-out text, of a folder that stock transformers runs in float32."""
    tokenizer = T.AutoTokenizer.from_pretrained(folder)
    other = T.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    by_position = []
    for text in HELD_OUT_TEXTS:
        ids = torch.tensor([tokenizer(text).input_ids])
        trained, merged = (model(input_ids=ids).logits[0].double().log_softmax(-1) for model in (live, other))
        by_position.append((trained.exp() * (trained - merged)).sum(-1))
    return float(torch.cat(by_position).mean())
