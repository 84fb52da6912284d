"""Inputs of real size. They are made once, and kept."""

import math
import re
import shutil
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.numpy import save_file

import hubtool
from hubtool.checkpoints.weights import read_folder
from hubtool.tensors import ops
from hubtool.tensors.lazy import LazyTensor, Rows, from_array
from tests.support.plain import read_json, write_json, write_weights
from tests.support.tf_files import pegasus_stand_in

FOLDER = Path(".bench").absolute()
# Hidden size, feed-forward size, layers, vocabulary.
LLAMAS = {"0.5 GB": (1024, 4096, 11, 32_000), "5 GB": (2048, 8192, 30, 128_256), "7B": (4096, 11_008, 32, 32_000)}
_RANK = 32


def _kept(name: str, make: Callable[[Path], object]) -> Path:
    folder, partial = FOLDER / name, FOLDER / f"{name}.part"
    if not folder.exists():
        print(f"Making {folder.name}", file=sys.stderr)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        make(partial)
        partial.rename(folder)
    return folder


def _downloaded(repo: str) -> Path:
    patterns = ["*.json", "*.txt", "model.safetensors", "README.md"]
    return Path(snapshot_download(repo, allow_patterns=patterns, ignore_patterns=["*/*"]))


def _write_lora(folder: Path, base: Path, base_name: str, targets: list[str], **config: object) -> None:
    generator, factors = np.random.default_rng(0), {}
    for shard in base.glob("*.safetensors"):
        with safe_open(shard, "numpy") as weights:
            for name in weights.keys():  # noqa: SIM118
                module, _, leaf = name.rpartition(".")
                if leaf == "weight" and module.rpartition(".")[2] in targets:
                    rows, columns = weights.get_slice(name).get_shape()
                    for part, shape in (("A", (_RANK, columns)), ("B", (rows, _RANK))):
                        values = 0.005 * generator.standard_normal(shape, np.float32)
                        factors[f"base_model.model.{module}.lora_{part}.weight"] = values
    save_file(factors, folder / "adapter_model.safetensors")
    stated = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 64, "target_modules": targets}
    write_json(folder / "adapter_config.json", base_model_name_or_path=base_name, **stated, **config)


def whisper() -> tuple[Path, Path]:
    """The adapter, which names its base by its Hub id, and that base."""
    base, targets = _downloaded("openai/whisper-small"), ["q_proj", "k_proj", "v_proj", "out_proj", "fc1", "fc2"]
    trained_on = {"base_model_class": "WhisperForConditionalGeneration"}
    return _kept(
        "whisper", lambda folder: _write_lora(folder, base, "openai/whisper-small", targets, auto_mapping=trained_on)
    ), base


def lora_for(repo: str, targets: list[str]) -> Path:
    base = _downloaded(repo)
    return _kept(repo.partition("/")[2], lambda folder: _write_lora(folder, base, repo, targets))


def t5() -> Path:
    return _kept("t5", lambda folder: pegasus_stand_in(_downloaded("google/flan-t5-base"), folder))


def resnet() -> tuple[Path, Path]:
    """The release, and its text."""
    release = hubtool.convert("resnet50-a1", FOLDER / "resnet").path
    return release, _kept("resnet-text", lambda folder: hubtool.export(release, folder, format="text"))


def llama(size: str) -> tuple[Path, Path]:
    """An adapter on every projection, and its base of random bfloat16 weights."""
    hidden, wide, layers, vocabulary = LLAMAS[size]
    projections = {f"self_attn.{x}_proj": (hidden, hidden) for x in "qkvo"}
    projections |= {"mlp.gate_proj": (wide, hidden), "mlp.up_proj": (wide, hidden), "mlp.down_proj": (hidden, wide)}
    layer = projections | dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    shapes = {f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, hidden)) | {"model.norm": (hidden,)}

    def write_base(folder: Path) -> None:
        write_weights(
            folder, {f"{name}.weight": _random(name, shape) for name, shape in shapes.items()}, 4 * 10**9, int
        )
        sizes = {
            "hidden_size": hidden,
            "intermediate_size": wide,
            "num_hidden_layers": layers,
            "vocab_size": vocabulary,
        }
        kind = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16"}
        write_json(folder / "config.json", num_attention_heads=hidden // 128, **sizes, **kind)

    name, targets = f"llama-{size.replace(' ', '')}", [module.rpartition(".")[2] for module in projections]
    base = _kept(f"{name}-base", write_base)
    return _kept(name, lambda folder: _write_lora(folder, base, str(base), targets, task_type="CAUSAL_LM")), base


def llama_in_fp8() -> tuple[Path, Path]:
    """An adapter on every projection, and its base: the 5 GB Llama with twice the layers, which FP8 halves again."""
    adapter, original = llama("5 GB")
    more_layers = 2 * LLAMAS["5 GB"][2]

    def write_base(folder: Path) -> None:
        tensors = {}
        for name, tensor in read_folder(original).items():
            layer = re.search(r"layers\.(\d+)\.", name)
            later = name.replace(layer[0], f"layers.{int(layer[1]) + more_layers // 2}.") if layer else name
            for each in {name, later}:
                tensors[each] = tensor
                if name.endswith("proj.weight"):
                    tensors[each] = ops.cast(ops.scaled(tensor, 4096), np.dtype(ml_dtypes.float8_e4m3fn), name)
                    grid = [size // 128 for size in tensor.shape]
                    tensors[f"{each}_scale_inv"] = from_array(np.full(grid, 1 / 4000, np.float32))
        write_weights(folder, tensors, 4 * 10**9, int)
        in_fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        config = read_json(original / "config.json") | {"num_hidden_layers": more_layers}
        write_json(folder / "config.json", **config, quantization_config=in_fp8)

    base, targets = _kept("fp8-base", write_base), read_json(adapter / "adapter_config.json")["target_modules"]
    return _kept("fp8", lambda folder: _write_lora(folder, base, str(base), targets, task_type="CAUSAL_LM")), base


def mixture_of_experts() -> tuple[Path, Path]:
    """An adapter on the attention and on every fused expert, and its base: a Qwen3-MoE of 5 GB, as it is stored."""
    hidden, wide, experts, layers, vocabulary, rank = 2048, 512, 64, 11, 32_000, 8
    layer = {f"self_attn.{x}_proj": (hidden, hidden) for x in "qkvo"} | {"mlp.gate": (experts, hidden)}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
    layer |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (128,))
    parts = {"gate_proj": (wide, hidden), "up_proj": (wide, hidden), "down_proj": (hidden, wide)}
    layer |= {f"mlp.experts.{expert}.{part}": shape for expert in range(experts) for part, shape in parts.items()}
    shapes = {f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, hidden)) | {"model.norm": (hidden,)}

    def write_base(folder: Path) -> None:
        import transformers

        write_weights(
            folder, {f"{name}.weight": _random(name, shape) for name, shape in shapes.items()}, 4 * 10**9, int
        )
        sizes = {"hidden_size": hidden, "moe_intermediate_size": wide, "num_experts": experts, "vocab_size": vocabulary}
        heads = {"num_attention_heads": 16, "num_key_value_heads": 16, "num_hidden_layers": layers}
        kind = {"architectures": ["Qwen3MoeForCausalLM"], "dtype": "bfloat16"}
        transformers.Qwen3MoeConfig(**sizes, **heads, **kind).save_pretrained(folder)

    def write_adapter(folder: Path) -> None:
        import peft
        import torch
        import transformers

        targets = {"target_modules": ["q_proj", "v_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=16, task_type="CAUSAL_LM", **targets))
        torch.manual_seed(0)
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            torch.nn.init.normal_(weight, std=0.005)
        model.save_pretrained(folder)

    base = _kept("experts-base", write_base)
    return _kept("experts", write_adapter), base


@dataclass(frozen=True)
class _Noise(Rows):
    seed: int
    width: int

    def read(self, start: int, stop: int) -> np.ndarray:
        values = np.random.default_rng([self.seed, start]).random((stop - start, self.width), np.float32)
        return ((values - 0.5) / 16).astype(ml_dtypes.bfloat16)


def _random(name: str, shape: tuple[int, ...]) -> LazyTensor:
    return LazyTensor(shape, np.dtype(ml_dtypes.bfloat16), _Noise(zlib.crc32(name.encode()), math.prod(shape[1:])))
