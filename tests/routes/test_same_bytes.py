"""Golden hashes change only on purpose, and then together with hubtool's version."""

import numpy as np
import torchvision
from safetensors.numpy import save_file

from tests.support.machines import built_everywhere
from tests.support.plain import DATA, fixed_values

# The weights' hashes are those of 0.1.0. The manifest holds the hash of every other file.
GOLDEN = {
    "tensorflow": {
        "model.safetensors": "8598fb5817ef0155a7e28e34cc4c57a00796690f3647e278b214d16ee99a2bab",
        "hubtool.json": "b18daeadda015cb6061f68964c5fa07a9e6bf2ec2c8ff968d62a68631f4c9e36",
    },
    "torchvision": {
        "model.safetensors": "87385d24f10162929d4d17e3f5f6ccc36513920c8b4e04d49b016d2ed7b7fe35",
        "hubtool.json": "dfbf1d71dc3dcc30513c8f9446ab3725ef23fb929720ca318c22ad10febdaaeb",
    },
}


def test_tensorflow_release():
    assert built_everywhere(DATA / "tf" / "mt5", ".").items() >= GOLDEN["tensorflow"].items()


def test_torchvision_release(tmp_path):
    state = torchvision.models.resnet18(num_classes=4).state_dict()
    arrays = {
        n: fixed_values(n, *v.shape, scale=0.05) + ("var" in n) if v.ndim else np.array(0) for n, v in state.items()
    }
    (tmp_path / "sources").mkdir()
    save_file(arrays, tmp_path / "sources" / "my.safetensors")
    built = built_everywhere("sources", "my.safetensors", "--set", "arch=resnet18")
    assert built.items() >= GOLDEN["torchvision"].items()
