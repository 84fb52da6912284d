"""Five recipes of different kinds, kept with one command for each step. And reading every format back."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests.support.gguf_files import needs_llama_cpp
from tests.support.hubs import commits, remote_hashes
from tests.support.plain import DATA, editing_tensors, tf_case
from tests.support.vision_cases import saved

MADE = DATA / "made-by-0.4.0"


@needs_llama_cpp
def test_publish_change_find_publish_and_roll_back(cli, hub, repo, without_ollama, record_property):
    stem = repo.partition("/")[2]
    chat = Path(shutil.copytree(DATA / "chat", "chat"))
    saved("birds.pth", "squeezenet1_1", num_classes=3)
    sources = {
        "chat": (chat / "adapter", "--base", chat / "base", "--format", "safetensors,gguf", "--quantize", "q8_0"),
        "speech": (DATA / "whisper/adapter", "--base", DATA / "whisper/base", "--format", "ctranslate2"),
        "full": (DATA / "zero/zero2/ckpt", "--base", DATA / "zero/zero2/base"),
        "bert": (tf_case("bert"),),
        "birds": ("birds.pth", "--set", "arch=squeezenet1_1"),
    }
    for kind, source in sources.items():
        cli("init", *source, "--set", f"name={stem}{kind}")
    families = {each["family"] for each in cli("list", "--json").json["recipes"] if not each["builtin"]}
    assert families == {"adapter", "transformers", "bert", "torchvision"}

    def states(code):
        return {each["destination"]: each["state"] for each in cli("status", "--json", code=code).json["releases"]}

    def outcomes(*flags):
        return [each["outcome"] for each in cli("publish", "--all", *flags, "--json").json["recipes"]]

    assert list(states(1).values()) == ["unpublished"] * 6
    assert outcomes("--tag", "v1") == ["published"] * 5
    assert set(states(0).values()) == {"up to date"}

    with editing_tensors(chat / "adapter/adapter_model.safetensors") as tensors:
        tensors.update({name: 1.5 * tensor for name, tensor in tensors.items()})
    stale = [f"{repo}chat", f"{repo}chat-GGUF"]
    assert [place for place, state in states(1).items() if state == "changed"] == stale
    assert outcomes() == ["up to date", "up to date", "published", "up to date", "up to date"]
    states(0)

    for place in stale:
        assert cli("diff", f"{place}@v1", place, code=1).out.startswith("Tensors: ")
        cli("publish", f"{place}@v1", "--to", place)
        assert remote_hashes(hub, place) == remote_hashes(hub, place, "v1") and commits(hub, place) == 3
    assert [place for place, state in states(1).items() if state == "changed"] == stale


@pytest.mark.parametrize(
    ("release", "format", "types"),
    [
        ("gguf", "gguf", {"Q8_0", "float16"}),
        ("ctranslate2", "ctranslate2", {"float16"}),
        ("whisper.cpp", "whisper.cpp", {"Q8_0", "float16"}),
        ("onnx", "onnx", {"float32", "int8"}),
        ("mlx", "safetensors", {"uint32"}),
        ("adapter", "adapter", {"float32"}),
    ],
)
def test_inspect_and_diff_read_each_format(release, format, types, cli):
    found = cli("inspect", MADE / release, "--json").json
    assert found["format"] == format and types <= {tensor["dtype"] for tensor in found["tensors"]}
    assert cli("diff", MADE / release, MADE / release).out == f"No differences in {len(found['tensors'])} tensors\n"


def test_diff_of_two_quantization_types_is_what_the_gguf_library_finds(cli):
    files = sorted((MADE / "gguf").glob("*.gguf"))
    exact, rough = (
        {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(path).tensors}
        for path in files
    )
    result = cli("diff", *files, "--json", code=1).json
    wanted = {name: np.abs(exact[name] - rough[name]).max() for name in exact if exact[name].ndim > 1}
    assert {change["name"]: change["max_abs"] for change in result["changed"]} == pytest.approx(wanted)
    assert [change["key"] for change in result["configs"]] == ["general.file_type"]


@pytest.mark.parametrize(
    "pattern", ["gguf/*Q8_0.gguf", "ctranslate2/model.bin", "whisper.cpp/*q8_0.bin", "onnx/onnx/model.onnx"]
)
def test_a_file_that_is_cut_short_is_named(pattern, cli):
    shutil.copytree(MADE / pattern.partition("/")[0], pattern.partition("/")[0])
    (path,) = Path().glob(pattern)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    result = cli("inspect", path, code=None)
    assert result.code in (1, 2) and path.name in result.err
