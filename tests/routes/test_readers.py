"""Checkpoints as hubtool reads them, against the tensors that torch saved."""

import argparse
import collections
import datetime
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from hubtool.checkpoints.cross_check import cross_check
from hubtool.checkpoints.readers import require_located
from hubtool.checkpoints.tree import LocalTree
from hubtool.common.errors import CheckFailed
from hubtool.tensors.ops import scaled
from tests.support.two_ranks import run_on_two_ranks

ZERO = Path(__file__).parents[1] / "data" / "zero"


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    """Tiny tensors are then compared in several runs, from files that are opened again and again, as large ones are."""
    monkeypatch.setattr("hubtool.checkpoints.cross_check._RUN_ELEMENTS", 12)
    monkeypatch.setattr("hubtool.checkpoints.torch_pickle._REMAP_AFTER_BYTES", 2000)


def opened(path):
    tree = LocalTree(Path(path))
    located = require_located(tree)
    return located.reader.read(tree.fetch(located.names))


def assert_reads_as(path, state):
    checkpoint = pickle.loads(pickle.dumps(replace(opened(path), saved={})))  # as a worker gets it
    assert checkpoint.tensors.keys() == state.keys()
    for name, tensor in checkpoint.tensors.items():
        assert (tensor.shape, f"torch.{tensor.dtype.name}") == (state[name].shape, str(state[name].dtype))
        expected = state[name].detach().double().numpy()
        np.testing.assert_array_equal(tensor.whole().astype(np.float64), expected)
        if tensor.rows > 2:
            np.testing.assert_array_equal(tensor.read_rows(1, 3).astype(np.float64).ravel(), expected[1:3].ravel())
    cross_check(checkpoint.tensors, checkpoint.second_readings)
    name = next(iter(state))
    with pytest.raises(CheckFailed, match=name):
        cross_check(checkpoint.tensors | {name: scaled(checkpoint.tensors[name], 1.001)}, checkpoint.second_readings)


def awkward_tensors():
    flat = torch.randn(100)
    return {
        "a.plain": torch.randn(5, 3),
        "a.o_proj": torch.randn(4, 5),
        "a.transposed": torch.randn(3, 5).T,
        "a.channels_last": torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "a.view": flat[7:31].view(6, 4),
        "a.every_other": flat[::2],
        "a.expanded": torch.arange(4).expand(3, 4),
        "a.one_row": torch.randn(1, 4).bfloat16(),
        "a.scalar": torch.tensor(3),
    }


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickles_with_what_training_scripts_put_in_them(is_zip):
    state = awkward_tensors() | {"a.empty": torch.ones(0, 3), "a.parameter": torch.nn.Parameter(torch.ones(2).half())}
    if is_zip:
        state["a.float8"] = torch.randn(4).to(torch.float8_e4m3fn)
    beside = {
        "args": argparse.Namespace(out=Path("runs"), device=torch.device("cpu"), dtype=torch.bfloat16, tags={"a"}),
        "scores": [np.arange(3.0), np.float32(1), np.random.get_state(), torch.tensor(0.5)],
        "history": collections.defaultdict(list, loss=collections.deque([1.0], 5)),
        "milestones": collections.Counter([3, 5]),
        "started": datetime.datetime(2020, 1, 2),
        "criterion": torch.nn.CrossEntropyLoss(torch.ones(3)) if is_zip else None,
        "best": torch.tensor(0.5),
    }
    torch.save({"model": state, **beside}, "my.pt", _use_new_zipfile_serialization=is_zip)
    assert_reads_as("my.pt", state)


def test_reading_a_pickle_imports_no_framework():
    torch.save(awkward_tensors(), "my.pt")
    script = "import hubtool, sys; assert hubtool.diff('my.pt', 'my.pt').identical; assert 'torch' not in sys.modules"
    root = str(Path(__file__).parents[2])
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": root})


class Trap:
    def __reduce__(self):
        return os.mkdir, (str(Path("ran").absolute()),)


class Settings:
    pass


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", ["model", "model in a dict", "own class", "TorchScript"])
def test_the_resave_line_works(kind, cli):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    if kind == "TorchScript":
        torch.jit.trace(model, torch.ones(2)).save("my.pt")
    else:
        with_settings = {"net": model.state_dict(), "settings": Settings()}
        torch.save({"model": model, "model in a dict": {"model": model}, "own class": with_settings}[kind], "my.pt")
    message = " ".join(cli("inspect", "my.pt", code=2).err.split())
    assert "runs code" in message
    exec(message.partition("resave its weights: ")[2])
    assert_reads_as("weights.pth", model.state_dict())


@pytest.mark.parametrize("is_zip", [True, False])
def test_bad_pickles(is_zip, cli):
    def refusal(content, keep=None):
        torch.save(content, "my.pt", _use_new_zipfile_serialization=is_zip)
        Path("my.pt").write_bytes(Path("my.pt").read_bytes()[:keep])
        return cli("inspect", "my.pt", code=2).err

    state = awkward_tensors()
    assert "mkdir" in refusal({"model": state, "trap": Trap()})
    assert not Path("ran").exists()
    for keep in (0, 1, 200, -30):
        assert "my.pt is truncated" in refusal(state, keep)
    assert "sparse" in refusal({"a.b": torch.eye(2).to_sparse()})
    assert "student, teacher" in refusal({"student": state, "teacher": state})


@pytest.fixture(scope="module")
def dcp(tmp_path_factory):
    folder, state = tmp_path_factory.mktemp("dcp"), {name: t.contiguous() for name, t in awkward_tensors().items()}
    torch.save(state, folder / "state.pt")
    run_on_two_ranks("save", folder / "state.pt", folder / "step")
    return folder / "step", state


def test_dcp_with_uneven_empty_and_column_chunks(dcp, cli):
    folder, state = dcp
    assert_reads_as(folder, state)
    assert cli("inspect", folder, "--json").json["format"] == "dcp"
    cli("diff", folder, folder.with_name("state.pt"))


@pytest.fixture(scope="module")
def variants(dcp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    run_on_two_ranks("variants", dcp[0].with_name("state.pt"), folder)
    return folder


@pytest.mark.parametrize(
    "variant", ["safetensors", "no collectives", "huggingface", "no crc", "ranks", "replicated ranks"]
)
def test_every_way_to_save_from_two_ranks(variant, variants, dcp):
    assert_reads_as(variants / variant, dcp[1])


@pytest.mark.parametrize(
    "variant, lost, named",
    [
        ("safetensors", "__1_0.distcp", "lacks __1_0.distcp"),
        ("no collectives", "__1*", "do not add up"),
        ("huggingface", "shard-00001*", "lacks shard-00001"),
        ("ranks", "model*rank_1.pt", "lacks model_world_size_2_rank_1.pt"),
    ],
)
def test_a_lost_rank(variant, lost, named, variants, cli):
    shutil.copytree(variants / variant, "step", ignore=shutil.ignore_patterns(lost))
    assert named in cli("inspect", "step", code=2).err


def test_one_ranks_file_is_not_the_model(variants, cli):
    shutil.copytree(variants / "ranks", "step")
    assert "one rank's share" in cli("inspect", "step/model_world_size_2_rank_0.pt", code=2).err
    shutil.copy("step/model_world_size_2_rank_0.pt", "step/model_world_size_2_rank_1.pt")
    assert "do not add up" in cli("inspect", "step", code=2).err


def test_metadata_as_python_3_11_2_and_torch_2_2_wrote_it(dcp, monkeypatch):
    from torch.distributed.checkpoint import metadata

    shutil.copytree(dcp[0], "step")
    saved = pickle.loads(Path("step/.metadata").read_bytes())
    through_getattr = lambda member, protocol: (getattr, (type(member), member.name))  # noqa: E731
    monkeypatch.setattr(metadata._MEM_FORMAT_ENCODING, "__reduce_ex__", through_getattr)
    Path("step/.metadata").write_bytes(pickle.dumps(saved))
    assert b"getattr" in Path("step/.metadata").read_bytes()
    assert_reads_as(Path("step"), dcp[1])
    monkeypatch.setattr(metadata.TensorProperties, "__getstate__", lambda properties: {"dtype": properties.dtype})
    Path("step/.metadata").write_bytes(pickle.dumps(saved))
    assert_reads_as(Path("step"), dcp[1])


def test_getattr_is_allowed_only_for_an_enums_member(cli, monkeypatch):
    from transformers import IntervalStrategy

    state = {"a.weight": torch.ones(2, 2)}
    through_getattr = lambda member, protocol: (getattr, (type(member), member.name))  # noqa: E731
    monkeypatch.setattr(IntervalStrategy, "__reduce_ex__", through_getattr)
    torch.save({"model": state, "when": IntervalStrategy.STEPS}, "enum.pt")
    assert b"getattr" in Path("enum.pt").read_bytes()
    assert_reads_as(Path("enum.pt"), state)
    torch.save({"model": state, "method": Path("ran").touch}, "method.pt")
    assert "builtins.getattr" in cli("inspect", "method.pt", code=2).err


def test_broken_dcp(dcp, cli):
    shutil.copytree(dcp[0], "step")
    os.truncate("step/__1_0.distcp", 2000)
    assert "__1_0.distcp is truncated" in cli("inspect", "step", code=2).err
    Path("step/__1_0.distcp").unlink()
    assert "lacks __1_0.distcp" in cli("inspect", "step", code=2).err
    Path("step/.metadata").write_bytes(pickle.dumps(Trap()))
    assert "runs code" in cli("inspect", "step", code=2).err
    assert not Path("ran").exists()
    Path("step/.metadata").unlink()
    assert "hidden file" in cli("inspect", "step", code=2).err


@pytest.mark.parametrize(("case", "second_readings"), [("zero2", 2), ("zero3", 1), ("zero3_frozen", 1)])
def test_zero_agrees_with_its_witnesses(case, second_readings):
    checkpoint = opened(ZERO / case / "ckpt")
    assert len(checkpoint.second_readings) == second_readings
    assert ("could not be checked" in checkpoint.second_readings[0].claim) == (second_readings == 1)
    cross_check(checkpoint.tensors, checkpoint.second_readings)


def test_zero_with_its_ranks_swapped_differs_from_its_own_copy():
    shutil.copytree(ZERO / "zero2/ckpt/global_step4", "step")
    first, second = sorted(Path("step").glob("*optim_states.pt"))
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    checkpoint = opened("step")
    with pytest.raises(CheckFailed, match="own copy"):
        cross_check(checkpoint.tensors, checkpoint.second_readings)


@pytest.mark.parametrize("case", ["zero2", "zero3"])
def test_each_missing_or_cut_zero_file_is_named(case, cli):
    shutil.copytree(ZERO / case / "ckpt", "ckpt")
    for path in sorted(Path("ckpt/global_step4").iterdir()):
        content = path.read_bytes()
        path.write_bytes(content[:-100])
        assert f"{path.name} is truncated" in cli("inspect", "ckpt", code=2).err
        path.unlink()
        assert f"lacks {path.name}" in cli("inspect", "ckpt", code=2).err
        path.write_bytes(content)


@pytest.mark.parametrize("stage", ["stage1", "stage3"])
def test_zero_on_three_ranks_gives_the_training_processes_weights(stage):
    state = load_file(ZERO / "three_ranks" / f"{stage}.safetensors")
    assert_reads_as(ZERO / "three_ranks" / stage, {"0.weight": None} | state)


def test_zero_without_its_optimizer_files_offers_the_16_bit_copy(cli):
    shutil.copytree(ZERO / "zero2/ckpt", "ckpt", ignore=shutil.ignore_patterns("*optim_states.pt"))
    copy = cli("inspect", "ckpt", code=2).err.strip().rpartition("pass ")[2].removesuffix(".")
    assert {tensor["dtype"] for tensor in cli("inspect", copy, "--json").json["tensors"]} == {"bfloat16"}
