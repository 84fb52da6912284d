import io
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as T
from bert4torch.models import build_transformer_model
from safetensors.torch import load_file

from tests.support.chat_models import write_chat_model
from tests.support.plain import DATA, UNVERIFIED, hashes, tf_case
from tests.support.vision_cases import saved


def layer_values(arch, model):
    """What the usual script saves, read off torchvision's own modules."""
    for path, module in model.named_modules():
        name = re.sub(r"(layer\d)\.(\d+)\.", r"\1_bottleneck\2_", path)
        name = f"{arch}_" + name.replace("downsample.0", "downsample_conv2d").replace(
            "downsample.1", "downsample_batchnorm"
        )
        if isinstance(module, torch.nn.Conv2d):
            sizes = (module.kernel_size[0], module.stride[0], module.padding[0])
            yield f"{name}_param.txt", np.array([module.in_channels, module.out_channels, *sizes])
            yield f"{name}_weight.txt", module.weight.detach().permute(0, 2, 3, 1).numpy().ravel()
        elif isinstance(module, torch.nn.BatchNorm2d | torch.nn.Linear):
            if isinstance(module, torch.nn.BatchNorm2d):
                yield f"{name}_param.txt", np.array([module.eps, torch.nn.BatchNorm2d(1).momentum])
            for part, values in module.state_dict().items():
                if part != "num_batches_tracked":
                    yield f"{name}_{part}.txt", values.numpy().ravel()


def assert_equals_savetxt(folder, arch, model, longest=None):
    expected = dict(layer_values(arch, model))
    assert sorted(path.name for path in Path(folder).iterdir()) == sorted(expected)
    for name, values in expected.items():
        np.savetxt(text := io.BytesIO(), values[None, :longest], delimiter="\n")  # one row is much quicker than many
        written = Path(folder, name).read_bytes()
        assert written.startswith(text.getvalue()) and written.count(b"\n") == len(values), name


def test_text_of_a_resnet_with_basic_blocks(cli):
    model = saved("my.pth", "resnet18", num_classes=5)
    cli("export", "my.pth", "--set", "arch=resnet18", "--format", "text", "--out", "text", *UNVERIFIED)
    assert_equals_savetxt("text", "resnet18", model, longest=20_000)
    assert "--force" in cli("export", "my.pth", "--format", "text", "--out", "text", code=2).err


def test_compact_text_reads_back(cli):
    model = saved("my.pth", "resnet18", num_classes=5)
    cli("export", "my.pth", "--set", "arch=resnet18", "--format", "text", "--compact", "--out", "text", *UNVERIFIED)
    for name, values in layer_values("resnet18", model):
        assert np.array_equal(np.float32(list(map(float, Path("text", name).read_bytes().split()))), np.float32(values))
    assert Path("text/resnet18_conv1_param.txt").read_bytes() == b"3\n64\n7\n2\n3\n"


@pytest.mark.parametrize(("arch", "reason"), [("resnext50_32x4d", "grouped"), ("mobilenet_v3_small", "classifier.0")])
def test_text_refuses_layers_that_it_cannot_describe(arch, reason, cli):
    saved("my.pth", arch, num_classes=2)
    assert (
        reason
        in cli(
            "export", "my.pth", "--set", f"arch={arch}", "--format", "text", "--out", "text", *UNVERIFIED, code=2
        ).err
    )
    assert not Path("text").exists()


@torch.no_grad()
def test_torch_export_loads_in_transformers_and_bert4torch(cli, repo):
    source = DATA / "tf" / "mt5"
    cli("publish", source, "--to", repo, "--max-shard-size", "50KB")
    cli("export", repo, "--format", "torch", "--out", "old")
    assert [name for name in hashes("old") if "model." in name] == ["pytorch_model.bin"]
    arrays = np.load(source / "expected.npz")
    ids, decoder_ids = (torch.from_numpy(arrays[name][:1]).long() for name in ("input_ids", "decoder_input_ids"))
    stock = T.T5ForConditionalGeneration.from_pretrained("old")(
        ids, attention_mask=ids != 0, decoder_input_ids=decoder_ids
    )
    other = build_transformer_model(config_path="old/bert4torch_config.json", checkpoint_path="old/pytorch_model.bin")
    for logits in (stock.logits, other.eval()([[ids], [decoder_ids]])[-1]):
        assert np.abs(logits.numpy() - arrays["logits_no_cross_bias"][:1]).max() < 1e-4
    assert "ResNets" in cli("export", repo, "--format", "text", "--out", "text", code=2).err


def test_forced_export_leaves_no_other_model_to_load(cli, release, adapter):
    flags = ("--format", "torch", "--force", "--out")
    assert "model.safetensors" in cli("export", release, *flags, adapter.parent / "base", code=2).err
    source = tf_case("mt5")
    assert "source itself" in cli("export", source, *flags, source, code=2).err


def test_torch_export_keeps_an_included_adapter_out_of_the_model(cli, adapter):
    cli("convert", adapter, "--out", "release", "--set", "include_adapter=true", *UNVERIFIED)
    cli("export", "release", "--format", "torch", "--out", "old")
    assert torch.load("old/pytorch_model.bin").keys() == load_file("release/model.safetensors").keys()
    assert Path("old/adapter/adapter_model.safetensors").is_file()


def test_torch_export_of_a_gguf_release_is_refused_and_its_source_serves(cli, tmp_path):
    source = write_chat_model(tmp_path, "llama", "smollm")
    cli("convert", source, "--format", "gguf", "--out", "release", *UNVERIFIED)
    assert "or the checkpoint" in cli("export", "release", "--format", "torch", "--out", "old", code=2).err
    assert not Path("old").exists()
    cli("export", source, "--format", "torch", "--out", "old", *UNVERIFIED)
    assert "model.norm.weight" in torch.load("old/pytorch_model.bin")
