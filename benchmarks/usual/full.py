"""The library's own tool, followed by save_pretrained: full.py zero3|dcp|bin CHECKPOINT DEEPSPEED_FOLDER OUT"""

import shutil
import sys
from pathlib import Path

import torch
import transformers

kind, source, deepspeed_folder, out = sys.argv[1], *map(Path, sys.argv[2:])
joined = out / "joined"
joined.mkdir(parents=True)
config = transformers.AutoConfig.from_pretrained(source)
if kind == "zero3":
    sys.path.append(str(deepspeed_folder))
    from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict

    convert_zero_checkpoint_to_fp32_state_dict(str(source), str(joined))
    config.save_pretrained(joined)
    model = transformers.LlamaForCausalLM.from_pretrained(joined, dtype=config.dtype)
elif kind == "dcp":
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(source / "pytorch_model_fsdp_0", joined / "model.pt")
    state = torch.load(joined / "model.pt", mmap=True)["model"]
    model = transformers.LlamaForCausalLM.from_pretrained(None, config=config, state_dict=state, dtype=config.dtype)
else:
    model = transformers.LlamaForCausalLM.from_pretrained(source)
model.save_pretrained(out)
shutil.rmtree(joined)
