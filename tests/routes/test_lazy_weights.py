"""Verification runs models on weights that are read as they are used, and says so early where it cannot."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import peft
import pytest
import torch

from hubtool.common.workers import TORCH
from hubtool.tensors.lazy import LazyTensor, Rows, from_array
from hubtool.verification import lazy_weights
from hubtool.verification.compare import error_of
from hubtool.verification.lazy_weights import LazyWeight, NotLazy, as_weight
from tests.support.peft_cases import lora, make_case
from tests.support.shrunken import shrunken

VALUES = np.random.default_rng(0).standard_normal((12, 6)).astype(np.float32)
OPERATIONS = {
    "linear": lambda w: torch.nn.functional.linear(torch.ones(2, 3, 6), w, torch.arange(12.0)),
    "embedding": lambda w: torch.nn.functional.embedding(torch.tensor([[3, 3], [11, 0]]), w),
    "fused experts": lambda w: torch.cat([torch.stack([w, w[:, :]]), torch.stack([w * 2, w])], dim=1)[1],
    "transposed experts": lambda w: torch.stack([w, w]).transpose(1, 2)[0],
    "split": lambda w: w.chunk(3)[1] + w.split([2, 4], dim=1)[1].sum(),
    "resized": lambda w: torch.cat([w, torch.zeros(3, 6)])[5:],
    "trained rows": lambda w: w.index_copy(0, torch.tensor([7, 1]), torch.ones(2, 6)),
    "permuted for rope": lambda w: w.view(2, 3, 2, 6).transpose(1, 2).reshape(12, 6),
    "adapted experts": lambda w: torch.baddbmm(torch.stack([w, w]), torch.ones(2, 12, 1), torch.ones(2, 1, 6), alpha=3),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_lazy_weight_gives_what_a_real_one_does(operation, monkeypatch):
    monkeypatch.setattr("hubtool.tensors.lazy.BLOCK_ELEMENTS", 30)
    monkeypatch.setattr(lazy_weights, "WHOLE_ELEMENTS", 0)
    lazy, real = (OPERATIONS[operation](w) for w in (as_weight(from_array(VALUES), whole=False), torch.tensor(VALUES)))
    torch.testing.assert_close(lazy + 0, real)


def test_change_in_place_is_never_lost():
    weight = as_weight(from_array(VALUES), whole=False)
    for change in (lambda: weight.mul_(2), lambda: weight[2:].copy_(torch.ones(10, 6))):
        with pytest.raises(NotLazy):
            change()
    assert isinstance(weight.copy_(torch.ones(12, 6)), LazyWeight) and weight.sum() == 72


@dataclass(frozen=True, eq=False)
class Counted(Rows):
    tensor: LazyTensor
    reads: list = field(default_factory=list)

    def read(self, start, stop):
        self.reads.append(stop - start)
        return self.tensor.read_rows(start, stop)


@pytest.mark.parametrize("base", ["llama", "mixtral"])
def test_a_run_with_its_fingerprints_reads_each_weight_once(base, monkeypatch):
    from hubtool.checkpoints.weights import read_folder
    from hubtool.models.stock import StockClass
    from hubtool.runtimes.transformers import TransformersRuntime
    from hubtool.verification.base import Artifact, Samples

    monkeypatch.setattr("hubtool.tensors.lazy.BLOCK_ELEMENTS", 100)
    folder = make_case("case", base, lora()).base
    tensors = {name: LazyTensor(t.shape, t.dtype, Counted(t)) for name, t in read_folder(folder).items()}
    samples = Samples({"input_ids": np.array([[5]])}, with_weights=True)
    run = TransformersRuntime(StockClass("AutoModelForCausalLM")).run(Artifact(folder, tensors), samples)
    assert len(run.weights) > 15
    assert {name for name, tensor in tensors.items() if sum(tensor.origin.reads) != tensor.rows} <= {
        "model.embed_tokens.weight"  # and the input's own row
    }


@pytest.mark.parametrize(
    ("base", "config", "options"),
    [
        ("mixtral", lora(target_parameters=["mlp.experts.down_proj", "mlp.experts.gate_up_proj"]), {}),
        ("llama", lora(modules_to_save=["embed_tokens", "lm_head"]), {"resize": 68}),
        ("llama-tied", lora(trainable_token_indices=[66, 3], use_dora=True), {"resize": 68}),
    ],
)
def test_usual_adapters_are_never_held_whole_nor_copied(base, config, options, cli):
    case = make_case("case", base, config, dtype=torch.bfloat16, **options)
    notes = cli("convert", case.adapter).err
    assert "loaded whole" not in notes and notes.count("Writing") == 1


def test_model_that_runs_only_whole_is_refused_before_any_work_if_it_does_not_fit(cli, monkeypatch):
    (model := shrunken("causal-rwkv")).save_pretrained("base")
    case = make_case("case", Path("base").absolute(), lora("key"), load_as=type(model))
    assert "loaded whole" in cli("convert", case.adapter).err
    monkeypatch.setattr("hubtool.verification.verifier._FRAMEWORKS_BYTES", 0)
    monkeypatch.setenv("HUBTOOL_MEMORY", "100KB")
    error = cli("convert", case.adapter, "--out", "out", code=2).err
    assert "does not support lazy loading" in error and "Writing" not in error
    cli("convert", case.adapter, "--out", "out", "--verify", "load")


def test_merge_by_peft_that_does_not_fit_has_a_way_out(cli, monkeypatch):
    case = make_case("case", "llama", peft.LoHaConfig(r=2, target_modules=["q_proj"]))
    monkeypatch.setenv("HUBTOOL_MEMORY", "1KB")
    error = cli("convert", case.adapter, code=2).err
    assert "Upload the adapter as it is" in error and "--verify" not in error


def test_progress_is_by_layer_with_the_time_left(cli, monkeypatch):
    monkeypatch.setattr("hubtool.cli.display.SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr("hubtool.common.workers._POLL_SECONDS", 0.0001)
    (model := shrunken("causal-llama")).config.num_hidden_layers = 40
    type(model)(model.config).save_pretrained("base")
    case = make_case("case", Path("base").absolute(), lora(), load_as=type(model))
    assert re.search(r"layer \d+ of 40, 0:00:\d\d left", cli("convert", case.adapter).err)


def test_bug_in_a_worker_is_reported_as_one(adapter, cli, monkeypatch):
    monkeypatch.setattr(
        "hubtool.verification.verifier._run", error_of
    )  # hubtool's own code, called with the wrong arguments
    error = cli("convert", adapter, code=70).err
    assert "HUBTOOL_DEBUG=1" in error and "does not load or run" not in error and "Traceback" not in error
    monkeypatch.setenv("HUBTOOL_DEBUG", "1")
    assert re.search(r"In the torch process:\nTraceback.*worker_loop", cli("convert", adapter, code=70).err, re.S)
    assert TORCH.call(int, "7") == 7
