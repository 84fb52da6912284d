"""The usual way to write a ResNet-50 as text, with np.savetxt: text.py WEIGHTS OUT"""

import sys
from pathlib import Path

import numpy as np
import torchvision
from safetensors.torch import load_file

model, out = torchvision.models.resnet50(), Path(sys.argv[2])
model.load_state_dict(load_file(sys.argv[1]))
out.mkdir()
for name, tensor in model.state_dict().items():
    if tensor.ndim:
        np.savetxt(out / f"{name}.txt", (tensor.permute(0, 2, 3, 1) if tensor.ndim == 4 else tensor).numpy().ravel())
