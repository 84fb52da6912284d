"""Golden hashes change only on purpose, and then together with hubtool's version."""

import numpy as np
import torchvision
from safetensors.numpy import save_file

from tests.support.machines import built_everywhere
from tests.support.plain import DATA, fixed_values


def test_tensorflow_release():
    assert built_everywhere(DATA / "tf" / "mt5", ".")["hubtool.json"] == "GOLD_tf"


def test_torchvision_release(tmp_path):
    state = torchvision.models.resnet18(num_classes=4).state_dict()
    arrays = {
        n: fixed_values(n, *v.shape, scale=0.05) + ("var" in n) if v.ndim else np.array(0) for n, v in state.items()
    }
    (tmp_path / "sources").mkdir()
    save_file(arrays, tmp_path / "sources" / "my.safetensors")
    assert built_everywhere("sources", "my.safetensors", "--set", "arch=resnet18")["hubtool.json"] == "GOLD_vision"
