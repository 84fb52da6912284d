"""The usual way to see whether a fine-tune survived its merge: scores.py ADAPTER BASE SAMPLES OUT"""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers

adapter, base, samples, out = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(base)
texts = [json.loads(line)["text"] + tokenizer.eos_token for line in Path(samples).read_text().splitlines()]


def print_loss(model: torch.nn.Module) -> None:
    with torch.no_grad():
        encoded = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
        print(sum(model(ids, labels=ids).loss for ids in encoded) / len(texts))


model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
print_loss(model)
model = peft.PeftModel.from_pretrained(model, adapter)
print_loss(model)
model = model.merge_and_unload().bfloat16()
model.save_pretrained(out)
print_loss(model.float())
