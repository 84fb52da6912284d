import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from hubtool import InputError
from hubtool.checkpoints.weights import read_folder
from hubtool.tensors.lazy import LazyTensor, Rows, from_array
from tests.support.plain import UNVERIFIED, edit_json, fixed_values, hashes, read_json, write_adapter, write_weights

ARRAYS = {
    "odd.bytes": np.arange(3, dtype=np.uint8),
    "transposed": fixed_values("t", 30, 20).T,
    "half": fixed_values("h", 5, 3, 3).astype(ml_dtypes.bfloat16),
    "scalar": np.array(7, np.int64),
    "empty": np.zeros((0, 4), np.float32),
    "标志": np.array([True, False]),
}


@pytest.mark.parametrize("max_shard_bytes", [10**9, 100])
def test_the_library_reads_what_is_written(max_shard_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr("hubtool.tensors.lazy.BLOCK_ELEMENTS", 64)
    counted = []
    digests = write_weights(tmp_path, {n: from_array(a) for n, a in ARRAYS.items()}, max_shard_bytes, counted.append)
    assert digests == hashes(tmp_path) and sum(counted) == sum(path.stat().st_size for path in tmp_path.iterdir())
    shards = {path.name: load_file(path) for path in tmp_path.glob("*.safetensors")}
    loaded = {name: array for shard in shards.values() for name, array in shard.items()}
    for tensors in (loaded, {name: tensor.whole() for name, tensor in read_folder(tmp_path).items()}):
        assert tensors.keys() == ARRAYS.keys()
        assert all(tensors[n].dtype == array.dtype and np.array_equal(tensors[n], array) for n, array in ARRAYS.items())
    assert all(safe_open(tmp_path / name, "numpy").metadata() == {"format": "pt"} for name in shards)
    if max_shard_bytes == 100:
        index = read_json(tmp_path / "model.safetensors.index.json")
        assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}


def peak_while(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


class Ones(Rows):
    def read(self, start, stop):
        return np.ones((stop - start, 1000), "f4")


def test_a_tensor_is_never_held_whole(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("hubtool.tensors.lazy.BLOCK_ELEMENTS", 20_000)  # as each core holds a few blocks
    large = LazyTensor((50_000, 1000), np.dtype("f4"), Ones())
    assert peak_while(lambda: write_weights(tmp_path, {"large": large}, 10**9, int)) < large.nbytes / 5
    assert peak_while(lambda: cli("diff", tmp_path, tmp_path)) < large.nbytes / 5


def test_merge_is_the_lora_formula(cli, tmp_path):
    adapter = write_adapter(tmp_path)
    cli("convert", adapter, "--out", "out", *UNVERIFIED)
    base, factors = load_file(tmp_path / "base/model.safetensors"), load_file(adapter / "adapter_model.safetensors")
    for name, merged in load_file("out/model.safetensors").items():
        up, down = (factors.get("base_model.model." + name.replace("weight", f"lora_{x}.weight")) for x in "BA")
        np.testing.assert_allclose(merged, base[name] + (0 if up is None else 7 / 4 * up @ down), atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    "spoil",
    [lambda b: b[:-1], lambda b: b"", lambda b: (2**40).to_bytes(8, "little") + b[8:], lambda b: b[:8] + b"[" + b[9:]],
)
def test_corrupt_file_is_named(spoil, tmp_path):
    save_file({"a": np.ones(4)}, path := tmp_path / "model.safetensors")
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(InputError, match=r"model\.safetensors is truncated or corrupt"):
        read_folder(tmp_path)


def test_index_cannot_point_outside_or_promise_more(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_weights(folder, {name: from_array(np.ones(4)) for name in "ab"}, 32, int)
    index = folder / "model.safetensors.index.json"
    weight_map = read_json(index)["weight_map"]
    save_file({"c": np.ones(4)}, tmp_path / "outside.safetensors")
    for place in ("../outside.safetensors", str(tmp_path / "outside.safetensors"), weight_map["a"]):
        edit_json(index, weight_map=weight_map | {"c": place})
        with pytest.raises(InputError, match=r"lacks|no shard has it"):
            read_folder(folder)
