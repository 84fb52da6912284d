"""timm's models, and torchvision files as training scripts leave them."""

import argparse
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file

from tests.support.plain import UNVERIFIED, read_json, run_snippets
from tests.support.vision_cases import classifier, trained

RESNET18 = ("--set", "arch=resnet18")
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8))
SCRIPT_DEFAULTS = dict.fromkeys(("gp", "img_size", "in_chans", "input_size", "crop_pct", "mean", "std", "bn_eps"))


def card(folder="out"):
    return Path(folder, "README.md").read_text(encoding="utf-8")


@torch.no_grad()
def assert_same_in_timm(original, steps, picture=PICTURE):
    expected = original.eval()(timm.data.create_transform(**steps)(picture)[None])
    snippet = run_snippets("out/README.md", "out")[0]
    torch.testing.assert_close(snippet["model"](snippet["prepare"](picture)[None]), expected)


def save_as_timms_script_does(model, averaged=None, /, **arguments):
    args = argparse.Namespace(**SCRIPT_DEFAULTS | {"interpolation": "", "model_kwargs": {}} | arguments)
    Path("run").mkdir()
    optimizer = torch.optim.SGD(model.parameters())
    saver = timm.utils.CheckpointSaver(model, optimizer, args, averaged, checkpoint_dir="run", recovery_dir="run")
    saver.save_checkpoint(0, metric=1.0)
    return timm.data.resolve_data_config(vars(args), model=model)


def test_timms_training_script(cli):
    model, averaged = (
        trained(timm.create_model("test_efficientnet", num_classes=5, global_pool="max", bn_eps=0.01)) for _ in "ab"
    )
    stated = {"input_size": [3, 32, 48], "crop_pct": 0.9, "mean": [0.4, 0.5, 0.6], "interpolation": "bilinear"}
    steps = save_as_timms_script_does(
        model, averaged, model="test_efficientnet", num_classes=5, gp="max", bn_eps=0.01, **stated
    )
    result = cli("convert", "run", "--out", "out", "--json")
    assert result.json["verification"]["loaders"] == ["timm", "transformers"]
    assert "--set ema=true" in result.err and "as trained, and not" in card() and "assumed" not in card()
    assert_same_in_timm(model, steps)
    cli("convert", "run/model_best.pth.tar", "--out", "out", "--set", "ema=true")
    assert "the averaged (EMA) weights" in card()
    assert_same_in_timm(averaged, steps)
    cli("reproduce", "out", "--source", "run/last.pth.tar")
    cli("verify", "out", "--source", "run")


def test_grey_pictures_and_a_changed_size(cli):
    model = trained(timm.create_model("test_vit", num_classes=2, in_chans=1, img_size=32))
    stated = {"input_size": [1, 32, 32], "mean": [0.3], "std": [0.2], "model_kwargs": {"img_size": 32}}
    steps = save_as_timms_script_does(model, model="test_vit", num_classes=2, **stated)
    cli("convert", "run", "--out", "out")
    assert_same_in_timm(model, steps, PICTURE.convert("L"))


@pytest.mark.parametrize("classes", [3, 0])
def test_save_for_hf_with_model_args(classes, cli):
    arguments = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
    model = trained(timm.create_model("vit_tiny_patch16_224", num_classes=classes, **arguments))
    labels = {"label_names": ["ant", "bee", "cat"]} if classes else {}
    timm.models.save_for_hf(model, "saved", model_config=labels, model_args=arguments)
    cli("convert", "saved", "--out", "out")
    assert_same_in_timm(model, timm.data.resolve_model_data_config(timm.create_model("local-dir:saved")))
    config = read_json("out/config.json")
    assert config.get("label_names") == labels.get("label_names")
    assert not {"tag", "license"} & config["pretrained_cfg"].keys() and "apache" not in card()


def test_bare_file_of_a_name_that_both_libraries_have(cli):
    model = trained(timm.create_model("efficientnet_b0", num_classes=2))
    torch.save(model.state_dict(), "my.pth")
    cli("convert", "my.pth", "--set", "arch=efficientnet_b0", "--set", "crop=64", "--set", "resize=80", "--out", "out")
    assert_same_in_timm(model, timm.data.resolve_model_data_config(model) | {"input_size": 64, "crop_pct": 0.8})
    assert "interpolation, mean, std come from" in card()


@pytest.fixture(scope="module")
def resnet():
    return classifier("resnet18", num_classes=3)


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def with_head(model, *layers):
    changed = torchvision.models.resnet18(num_classes=3)
    changed.load_state_dict(model.state_dict())
    changed.fc = torch.nn.Sequential(*(changed.fc if layer is None else layer for layer in layers))
    return changed.state_dict()


def test_what_training_scripts_leave_around_the_weights(resnet, cli):
    files = {
        "dropout": with_head(resnet, torch.nn.Dropout(), None),
        "average": torch.optim.swa_utils.AveragedModel(resnet).state_dict(),
        "lightning": {"state_dict": prefixed("model.", resnet) | {"criterion.pos_weight": torch.ones(3)}},
        "scores": {"model": resnet.state_dict(), "per_class": np.arange(3.0), "folder": Path("runs")},
    }
    for name, content in files.items():
        torch.save(content, f"{name}.pth")
        cli("convert", f"{name}.pth", *RESNET18, "--out", name, *(() if name == "dropout" else UNVERIFIED))
        torch.testing.assert_close(load_file(f"{name}/model.safetensors"), dict(resnet.state_dict()), rtol=0, atol=0)
    assert "only by a dropout layer" in card("dropout") and "(EMA)" in card("average") and "EMA" not in card("scores")


def test_an_average_kept_inside_a_lightning_module(resnet, cli):
    averaged = torchvision.models.resnet18(num_classes=3)
    torch.save({"state_dict": prefixed("net.", resnet) | prefixed("ema.module.", averaged)}, "my.ckpt")
    for ema, model in (("false", resnet), ("true", averaged)):
        cli("convert", "my.ckpt", *RESNET18, "--set", f"ema={ema}", "--out", "out", *UNVERIFIED)
        assert torch.equal(load_file("out/model.safetensors")["fc.weight"], model.fc.weight)


def test_torchvisions_reference_script_gives_the_architecture_and_sizes(resnet, cli):
    args = argparse.Namespace(model="resnet18", val_resize_size=72, val_crop_size=64, interpolation="bicubic")
    torch.save({"model": resnet.state_dict(), "args": args}, "my.pth")
    cli("convert", "my.pth", "--out", "out", *UNVERIFIED)
    assert "resized to 72 (bicubic), cropped to the central 64" in card() and "so mean, std come from" in card()


def test_labels_must_agree_with_class_to_idx(resnet, cli):
    torch.save({"model": resnet.state_dict(), "class_to_idx": {"dog": 1, "cat": 0, "fox": 2}}, "my.pth")
    convert = ("convert", "my.pth", *RESNET18, "--out", "out", *UNVERIFIED)
    message = cli(*convert, "--set", "labels=Dog,cat,fox", code=2).err
    assert "class_to_idx" in message and "cat, dog, fox" in message
    cli(*convert)
    assert read_json("out/config.json")["label_names"] == ["cat", "dog", "fox"]
    assert "cat to Katze" in cli(*convert, "--set", "labels=Katze,Hund,fox").err


def test_refusals(resnet, cli):
    state = resnet.state_dict()
    for content, flags, expected in [
        (with_head(resnet, torch.nn.Dropout(), None, torch.nn.Sigmoid()), (), "fc.1.weight"),
        (with_head(resnet, None, torch.nn.LogSoftmax(1)), (), "fc.0.weight"),
        (state | {"temperature": torch.ones(1)}, (), "also has temperature"),
        (state | {"fc.bias": torch.full([3], torch.nan)}, (), "NaN or infinity in fc.bias"),
        (state, ("--set", "ema=true"), "no averaged"),
    ]:
        torch.save(content, "my.pth")
        result = cli("convert", "my.pth", *RESNET18, *flags, "--out", "out", *UNVERIFIED, code=None)
        assert result.code in (1, 2) and expected in result.err and not Path("out").exists()
