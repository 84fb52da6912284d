import argparse
import hashlib
import os
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as T
from PIL import Image

from tests.support.hubs import commits
from tests.support.plain import UNVERIFIED, hashes, read_json, run_snippets, serving
from tests.support.vision_cases import classifier, saved

RESNET18 = ("--set", "arch=resnet18")
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8))
EVERY_LOADER = ["torchvision", "timm", "transformers"]


@pytest.mark.parametrize(
    ("arch", "arguments", "loaders"),
    [
        ("resnet18", {}, EVERY_LOADER),
        ("densenet121", {}, EVERY_LOADER),
        ("mobilenet_v3_small", {}, ["torchvision"]),
        ("convnext_tiny", {}, ["torchvision"]),
        ("vit_b_32", {}, ["torchvision"]),
        ("squeezenet1_1", {}, ["torchvision"]),
        ("mnasnet0_5", {}, ["torchvision"]),
        ("googlenet", {"transform_input": True, "init_weights": False}, ["torchvision"]),
    ],
)
@torch.no_grad()
def test_card_snippets_give_the_originals_outputs(arch, arguments, loaders, cli):
    original = saved("my.pth", arch, num_classes=7, **arguments)
    result = cli("convert", "my.pth", "--set", f"arch={arch}", "--out", "out", "--json")
    assert result.json["verification"]["loaders"] == loaders
    expected = original(torchvision.models.get_model_weights(arch).IMAGENET1K_V1.transforms()(PICTURE)[None])
    snippets = run_snippets("out/README.md", "out")
    assert len(snippets) == len(loaders)
    for snippet in snippets[:2]:
        torch.testing.assert_close(snippet["model"](snippet["prepare"](PICTURE)[None]), expected)
    assert "partly assumed" in Path("out/README.md").read_text(encoding="utf-8")


def test_timm_cannot_mistake_another_layout_for_its_own(cli):
    saved("my.pth", "convnext_tiny", num_classes=2)
    cli("convert", "my.pth", "--set", "arch=convnext_tiny", "--out", "out", *UNVERIFIED)
    with pytest.raises(ValueError, match="model_type"):
        T.AutoModelForImageClassification.from_pretrained("out")


def test_files_as_training_scripts_save_them(cli):
    state = saved("bare.pth", "resnet18", num_classes=3).state_dict()
    extras = {"epoch": 3, "args": argparse.Namespace(lr=0.1), "best": np.float64(0.9), "optimizer": {"state": {}}}
    torch.save({"state_dict": {f"module.{name}": value for name, value in state.items()}, **extras}, "a.pth.tar")
    torch.save({"model": {f"_orig_mod.module.{name}": value for name, value in state.items()}}, "b.pt")
    channels_last = {n: v.contiguous(memory_format=torch.channels_last) if v.ndim == 4 else v for n, v in state.items()}
    torch.save(channels_last, "c.pth", _use_new_zipfile_serialization=False)
    torch.save({"state_dict": {f"net.model.{name}": value for name, value in state.items()}}, "d.ckpt")
    weights = set()
    for file in ("bare.pth", "a.pth.tar", "b.pt", "c.pth", "d.ckpt"):
        weights.add(cli("convert", file, *RESNET18, "--json").json["files"]["model.safetensors"])
    assert len(weights) == 1


def test_labels_preprocessing_and_shards(cli, hub, repo):
    saved("my.pth", "resnet18", num_classes=3)
    Path("labels.txt").write_bytes("\ufeff猫\r\ndog, small\r\nfox\r\n\r\n".encode())
    steps = ("--set", "resize=146", "--set", "crop=128", "--set", "mean=0.5,0.5,0.5", "--set", "interpolation=bicubic")
    flags = ("my.pth", "--to", repo, *RESNET18, "--set", "labels=labels.txt", *steps)
    assert cli("publish", *flags, "--json").json["verification"]["loaders"] == EVERY_LOADER
    config = timm.create_model(f"hf-hub:{repo}", pretrained=True).pretrained_cfg
    assert (config["label_names"], config["mean"]) == (["猫", "dog, small", "fox"], [0.5] * 3)
    sharded = cli("publish", *flags, "--max-shard-size", "20MB", "--dtype", "float16", "--json")
    assert sharded.json["verification"]["loaders"] == ["torchvision", "transformers"]
    cli("pull", repo, "--out", "pulled")
    assert len(run_snippets("pulled/README.md")) == 2
    assert commits(hub, repo) == 2


def test_weight_set_brings_its_preprocessing_and_labels(cli):
    state = classifier("resnet50").state_dict()
    torch.save({name: value for name, value in state.items() if "num_batches" not in name}, "file.pth")
    name = f"resnet50-{hashlib.sha256(Path('file.pth').read_bytes()).hexdigest()[:8]}.pth"
    with serving(".") as (url, _):
        Path(name).write_bytes(Path("file.pth").read_bytes())
        flags = ("--set", f"source.url={url}/{name}", "--set", "weights=IMAGENET1K_V2")
        cli("convert", "resnet50", *flags, "--out", "downloaded")
    cli("convert", "resnet50", *flags, "--source", "file.pth", "--out", "copied")
    assert hashes("downloaded") == hashes("copied")
    pixels = T.AutoImageProcessor.from_pretrained("copied")(PICTURE)["pixel_values"][0]
    assert torch.equal(pixels, torchvision.models.ResNet50_Weights.IMAGENET1K_V2.transforms()(PICTURE))
    assert read_json("copied/config.json")["label_names"][1] == "goldfish"
    assert "0676ba61" in cli("convert", "resnet50", "--source", "file.pth", code=1).err


def test_official_file_cannot_pass_for_another_weight_set(cli):
    saved("my.pth", "resnet18")
    sets = torchvision.models.ResNet18_Weights
    other = sets.IMAGENET1K_V1.url.replace(sets.IMAGENET1K_V1.url.rpartition("/")[2], "other.pth")
    Path("r.toml").write_text(f'arch = "resnet18"\nweights = "IMAGENET1K_V1"\n[source]\nurl = "{other}"')
    assert sets.IMAGENET1K_V1.url in cli("convert", "r.toml", "--source", "my.pth", code=2).err


@torch.no_grad()
def test_googlenet_trained_from_scratch(cli):
    original = classifier("googlenet", num_classes=3, init_weights=False)
    torch.save({"model": original.state_dict(), "model_ema": dict(original.state_dict())}, "my.pth")
    notes = cli("convert", "my.pth", "--set", "arch=googlenet", *UNVERIFIED).err
    assert "transform_input=True" in notes and "model_ema" in notes
    cli("convert", "my.pth", "--set", "arch=googlenet", "--set", "transform_input=false", "--out", "out")
    [snippet] = run_snippets("out/README.md", "out")
    pixels = snippet["prepare"](PICTURE)[None]
    torch.testing.assert_close(snippet["model"](pixels), original(pixels))
    cli("reproduce", "out", "--source", "my.pth")


def test_recipe_with_only_a_weight_set_finds_its_url(cli):
    Path("r.toml").write_text('arch = "resnet18"\nweights = "IMAGENET1K_V1"\n')
    name = torchvision.models.ResNet18_Weights.IMAGENET1K_V1.url.rpartition("/")[2]
    assert f"--source path/to/{name}" in cli("convert", "r.toml", "--offline", code=3).err


class Trap:
    def __reduce__(self):
        return os.mkdir, (str(Path("ran").absolute()),)


def test_refusals(cli):
    torch.save(saved("my.pth", "resnet18", num_classes=3), "whole.pth")
    torch.save({"state_dict": {}, "trap": Trap()}, "trap.pth")
    Path("cut.pth").write_bytes(Path("my.pth").read_bytes()[:5000])
    for arguments, expected in [
        (("whole.pth", *RESNET18), ".state_dict()"),
        (("trap.pth", *RESNET18), "runs code"),
        (("cut.pth", *RESNET18), "cut.pth is truncated"),
        (("my.pth",), "--set arch="),
        (("my.pth", "--set", "arch=resnet34"), "is not torchvision's resnet34"),
        (("my.pth", "--set", "arch=resnet-18"), "Did you mean 'resnet18'"),
        (("my.pth", *RESNET18, "--set", "transform_input=false"), "applies to googlenet"),
        (("my.pth", *RESNET18, "--set", "labels=a,b"), "3 classes"),
        (("my.pth", *RESNET18, "--set", "trained_with=bert4keras"), "does not apply"),
    ]:
        assert expected in cli("convert", *arguments, code=2).err
    assert not Path("ran").exists()
