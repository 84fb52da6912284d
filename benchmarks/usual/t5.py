"""The usual way to convert a T5 checkpoint, by renaming every variable into a dict: t5.py PREFIX OUT"""

import re
import sys
from pathlib import Path

import tensorflow as tf
import torch

prefix, out = sys.argv[1], Path(sys.argv[2])
state = {}
for name, _ in tf.train.list_variables(prefix):
    value = torch.from_numpy(tf.train.load_variable(prefix, name))
    path = re.sub(r"_0*(\d+)/", r"/\1/", name.removesuffix("/kernel").removesuffix("/scale") + "/")
    path = re.sub(r"(?<=coder/)rms", "final_layer", path).replace("rms", "layer").replace("wi/", "wi_")
    path = {"shared/embedding/": "shared/", "decoder/logits/": "lm_head/"}.get(path, path)
    state[path.replace("/", ".") + "weight"] = value if path == "shared/" else value.t().contiguous()
out.mkdir()
torch.save(state, out / "pytorch_model.bin")
