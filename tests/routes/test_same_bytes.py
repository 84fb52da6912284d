"""Golden hashes change only on purpose, and then together with hubtool's version."""

import numpy as np
import torchvision
from safetensors.numpy import save_file

from tests.support.machines import built_everywhere
from tests.support.plain import DATA, fixed_values

# Of the manifest, which holds the hash of every other file.
GOLDEN = {
    "tensorflow": "1e01d8c7548886c394327e043725cefa239fbe8aa4f39ff2810bb264fa9ea6be",
    "torchvision": "34004b1bfc2fbade49126114c03917f7db8b5a69d044a012403e27478ca54eff",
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
