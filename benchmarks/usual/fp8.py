"""The usual way to merge a LoRA into a base that is stored in FP8: fp8.py ADAPTER OUT"""

import sys

import peft
import transformers

adapter, out = sys.argv[1:]
base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
dequantized = transformers.FineGrainedFP8Config(dequantize=True)
model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=dequantized)
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)
