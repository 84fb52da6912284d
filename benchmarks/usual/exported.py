"""The usual way from an adapter to another runtime: exported.py FORMAT CLASS ADAPTER OUT

It merges with peft, and runs the makers' converter. whisper.cpp's is in no package, so there this writes the tensors
in float16 and nothing else, which errs in the script's favour.
"""

import sys
from pathlib import Path

import peft
import torch
import transformers

format, class_name, adapter, out = *sys.argv[1:4], Path(sys.argv[4])
base = peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path
model = getattr(transformers, class_name).from_pretrained(base)
model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().eval()
tokenizer = transformers.AutoTokenizer.from_pretrained(base)
for part in (model, tokenizer):
    part.save_pretrained(out / "merged")

if format == "onnx":
    batch = dict(tokenizer(["One", "Two texts of other lengths"], padding=True, return_tensors="pt"))
    axes = dict.fromkeys(batch, {0: "batch", 1: "length"})  # noqa: RUF024
    torch.onnx.export(model, (), out / "model.onnx", kwargs=batch, dynamic_shapes=axes)
elif format == "mlx":
    import mlx_lm

    mlx_lm.convert(str(out / "merged"), str(out / "mlx"))
else:
    with (out / "ggml-model.bin").open("wb") as file:
        for weight in getattr(transformers, class_name).from_pretrained(out / "merged").state_dict().values():
            weight.half().numpy().tofile(file)
