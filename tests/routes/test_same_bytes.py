"""Golden hashes change only on purpose, and then together with hubtool's version."""

import numpy as np
import torchvision
from safetensors.numpy import save_file

from tests.support.machines import built_everywhere
from tests.support.plain import DATA, fixed_values

# Of the manifest, which holds the hash of every other file.
GOLDEN = {
    "tensorflow": "359540daa32891277980decbb1aafd1c9e33268b68304cd34e35ea5a96845b26",
    "torchvision": "5f0fda8823978248e3c2c012a2d341903beb4340f1dacd42bf0c58f7533f6276",
}


def test_tensorflow_release():
    assert built_everywhere(DATA / "tf" / "mt5", ".")["hubtool.json"] == GOLDEN["tensorflow"]


def test_torchvision_release(tmp_path):
    state = torchvision.models.resnet18(num_classes=4).state_dict()
    arrays = {
        n: fixed_values(n, *v.shape, scale=0.05) + ("var" in n) if v.ndim else np.array(0) for n, v in state.items()
    }
    (tmp_path / "sources").mkdir()
    save_file(arrays, tmp_path / "sources" / "my.safetensors")
    assert (
        built_everywhere("sources", "my.safetensors", "--set", "arch=resnet18")["hubtool.json"] == GOLDEN["torchvision"]
    )
