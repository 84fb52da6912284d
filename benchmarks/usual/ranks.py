"""The usual script for verl's ranks: load each file, concatenate the shares, and save."""

import sys
from pathlib import Path

import torch
import torch.distributed.tensor
import transformers

source, out = map(Path, sys.argv[1:])
ranks = [torch.load(path) for path in sorted(source.glob("model_world_size_*.pt"))]
state = {name: torch.cat([rank.pop(name)._local_tensor.bfloat16() for rank in ranks]) for name in list(ranks[0])}
with torch.device("meta"):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(source / "huggingface")
    )
model.save_pretrained(out, state_dict=state)
