"""The usual way to merge a QLoRA into the weights that it was trained on: qlora.py ADAPTER OUT"""

import sys

import peft
import transformers

adapter, out = sys.argv[1:]
base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
in_nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=in_nf4, device_map="cpu")
peft.PeftModel.from_pretrained(model.dequantize(), adapter).merge_and_unload().save_pretrained(out)
