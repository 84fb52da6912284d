"""The built-in recipe `resnet50-a1`, with its source on the real Hub and its release on loopback."""

import os
import shutil
from pathlib import Path

import timm
import torch
import torchvision
from safetensors.torch import load_file

from tests.real.margins import assert_wide_margin
from tests.routes.test_export import assert_equals_savetxt
from tests.routes.test_torchvision import PICTURE
from tests.support.hubs import commits, public_model, remote_hashes, use_real_sources
from tests.support.plain import hashes, run_snippets

SOURCE = ("timm/resnet50.a1_in1k", "767268603ca0cb0bfe326fa87277f19c419566ef")


@torch.no_grad()
def test_published_loaded_pulled_and_reproduced(cli, hub, repo, request, monkeypatch):
    in_real_cache = Path(os.environ["TESTS_REAL_CACHE"], f"models--{repo.replace('/', '--')}")
    request.addfinalizer(lambda: shutil.rmtree(in_real_cache, ignore_errors=True))
    original = timm.create_model(f"local-dir:{public_model(*SOURCE)}", pretrained=True).eval()
    expected = original(timm.data.create_transform(**timm.data.resolve_model_data_config(original))(PICTURE)[None])

    def hubtool(*arguments):
        with monkeypatch.context() as patch:
            use_real_sources(patch)
            return cli(*arguments, "--endpoint", hub.url, "--json").json

    assert [hubtool("publish", "resnet50-a1", "--to", repo, "--locked")["built"] for _ in range(2)] == [True, False]
    assert commits(hub, repo) == 1 and hubtool("reproduce", repo)["identical"]
    assert hubtool("verify", repo)["verification"]["loaders"] == ["torchvision", "timm", "transformers"]
    cli("pull", repo, "--out", "pulled")
    assert hashes("pulled") == remote_hashes(hub, repo)
    *plain, in_transformers = run_snippets("pulled/README.md")
    assert all(torch.equal(snippet["model"](snippet["prepare"](PICTURE)[None]), expected) for snippet in plain)
    labels = torchvision.models.ResNet50_Weights.DEFAULT.meta["categories"]
    assert in_transformers["classify"](PICTURE)[0]["label"] == labels[expected.argmax()]


def test_16_bits(cli, record_property):
    for dtype in ("float16", "bfloat16"):
        result = cli("convert", "resnet50-a1", "--source", public_model(*SOURCE), "--dtype", dtype, "--json")
        assert_wide_margin(result, record_property)


def test_text_export_is_what_savetxt_writes(cli):
    source, model = public_model(*SOURCE), torchvision.models.resnet50()
    model.load_state_dict(load_file(source / "model.safetensors"))
    assert (
        len(
            cli("export", "resnet50-a1", "--source", source, "--format", "text", "--out", "text", "--json").json[
                "files"
            ]
        )
        == 373
    )
    assert_equals_savetxt("text", "resnet50", model)
