"""The usual way to merge an adapter: merge.py CLASS ADAPTER OUT"""

import sys

import peft
import transformers

class_name, adapter, out = sys.argv[1:]
base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
model = getattr(transformers, class_name).from_pretrained(base)
peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(out)
if "Whisper" in class_name:
    transformers.WhisperProcessor.from_pretrained(base).save_pretrained(out)
