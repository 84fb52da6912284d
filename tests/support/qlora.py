"""QLoRA as transformers, bitsandbytes and peft set it up. The live model is the oracle."""

import re
import shlex
from pathlib import Path

import peft
import torch
import transformers as T

from tests.support.chat_models import write_chat_model

IDS = torch.randint(4, 600, (2, 24), generator=torch.Generator().manual_seed(0))


def loading_in(kind, compute=torch.float32, **options):
    if kind == "int8":
        return T.BitsAndBytesConfig(load_in_8bit=True, **options)
    name, _, double = kind.partition("-")
    return T.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=name,
        bnb_4bit_use_double_quant=bool(double),
        bnb_4bit_compute_dtype=compute,
        **options,
    )


def live_model(folder, kind, *, stored=False, dtype=torch.float32, options=None, **loading):
    """Writes `base`, `adapter` and, if `stored`, `quantized`. Returns the peft model as training has it."""
    write_chat_model(folder, "llama", "gpt-2", dtype=str(dtype).removeprefix("torch."))
    if kind:
        loading |= {"quantization_config": loading_in(kind, dtype, **options or {}), "device_map": "cpu"}
    base = T.AutoModelForCausalLM.from_pretrained(folder / "base", dtype=dtype, **loading)
    if stored:
        base.save_pretrained(folder / "quantized")
        T.AutoTokenizer.from_pretrained(folder / "base").save_pretrained(folder / "quantized")
    torch.manual_seed(1)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(base, config)
    model.save_pretrained(folder / "adapter")
    return model.train()  # for inference, bitsandbytes repacks its weights on some CPUs


@torch.no_grad()
def error_from(live, release):
    released = T.AutoModelForCausalLM.from_pretrained(release, dtype=torch.float32)
    wanted = live(input_ids=IDS).logits.float()
    return float((released(IDS).logits - wanted).norm() / wanted.norm())


@torch.no_grad()
def record_by_hand(live, folder):
    """The three lines that the manual gives."""
    from safetensors.torch import save_file

    save_file(
        {"input.input_ids": IDS, "output.logits": live(input_ids=IDS).logits},
        Path(folder, "trained_outputs.safetensors"),
    )


def advised(message, start):
    """The flags that an error advises, from `start` to the end of their sentence."""
    return shlex.split(re.search(rf"{start}[^\n(]*?(?=\.? *(\(|$|\n|\. ))", message)[0])
