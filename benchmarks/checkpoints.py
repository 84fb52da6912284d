"""A Llama of 1.1B parameters with Adam's state, as ZeRO-3, as DCP, as verl's ranks and as `.bin` files."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.inputs import FOLDER, _kept

_SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32_000,
}
_RANKS = 2
_BIN = "pytorch_model.bin"
KINDS = {"zero3": "ZeRO-3 on two ranks", "dcp": "DCP", "ranks": "verl's two ranks", "bin": "`.bin`"}


def _random_weights(folder: Path, dtype: str, layers: int = 22) -> dict:
    """Also writes the config."""
    import torch
    import transformers

    config = transformers.LlamaConfig(
        architectures=["LlamaForCausalLM"], dtype=dtype, num_hidden_layers=layers, **_SIZES
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = transformers.LlamaForCausalLM(config).state_dict()
    torch.manual_seed(0)
    return {name: torch.rand(tensor.shape).sub_(0.5).div_(16) for name, tensor in shapes.items()}


def _moments(weights: dict) -> dict:
    import torch

    return {name: {key: torch.zeros(t.shape) for key in ("exp_avg", "exp_avg_sq")} for name, t in weights.items()}


def _write_zero3(folder: Path) -> None:
    """In DeepSpeed's layout, which its own script must then accept. Training this model would take a cluster."""
    import torch

    weights, step = _random_weights(folder, "bfloat16"), folder / "global_step1"
    step.mkdir()
    (folder / "latest").write_text(step.name)
    assert all(math.prod(tensor.shape) % _RANKS == 0 for tensor in weights.values())
    for rank in range(_RANKS):
        flat = torch.cat([tensor.flatten().chunk(_RANKS)[rank] for tensor in weights.values()])
        optimizer = {"zero_stage": 3, "partition_count": _RANKS, "fp32_flat_groups": [flat]}
        optimizer["optimizer_state_dict"] = {"state": _moments({0: flat})}
        torch.save({"optimizer_state_dict": optimizer}, step / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        model = {
            "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in weights},
            "param_shapes": [{name: tensor.shape for name, tensor in weights.items()}],
            "buffer_names": [],
            "shared_params": {},
        }
        torch.save(model, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")


def _write_dcp(folder: Path) -> None:
    import torch.distributed.checkpoint as dcp

    weights = _random_weights(folder, "bfloat16")
    dcp.save({"model": weights}, checkpoint_id=folder / "pytorch_model_fsdp_0", no_dist=True)
    dcp.save({"optimizer": {"state": _moments(weights)}}, checkpoint_id=folder / "optimizer_0", no_dist=True)


def _write_ranks(folder: Path) -> None:
    import torch

    torch.multiprocessing.spawn(_write_rank, (folder,), nprocs=_RANKS)
    (folder / "rendezvous").unlink(missing_ok=True)


def _write_rank(rank: int, folder: Path) -> None:
    """With 26 layers, so that the ranks' float32 files make 5 GB."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.distributed.init_process_group("gloo", f"file://{folder.resolve()}/rendezvous", rank=rank, world_size=_RANKS)
    mesh, weights = init_device_mesh("cpu", (_RANKS,)), _random_weights(folder / "huggingface", "bfloat16", layers=26)
    state = {name: distribute_tensor(weights.pop(name), mesh, [Shard(0)]) for name in list(weights)}
    torch.save(state, folder / f"model_world_size_{_RANKS}_rank_{rank}.pt")
    torch.distributed.destroy_process_group()


def _write_bin(folder: Path) -> None:
    import torch

    weights = _random_weights(folder, "float32")
    torch.save(weights, folder / _BIN)
    with torch.serialization.skip_data():  # no contender reads it, so its values are holes in the file
        torch.save({"state": _moments(weights)}, folder / "optimizer.pt")


def _install_deepspeed(folder: Path) -> None:
    packages = ["deepspeed", "einops", "hjson", "msgpack", "py-cpuinfo"]  # it finds torch in this environment
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *packages], check=True
    )


def full_checkpoint(kind: str) -> tuple[Path, Path]:
    """The checkpoint, and a folder of just the files that hold its weights."""
    writers = {"zero3": _write_zero3, "dcp": _write_dcp, "ranks": _write_ranks, "bin": _write_bin}
    source = _kept(f"full-{kind}", writers[kind])
    if kind != "bin":
        return source, source / {"zero3": "global_step1", "dcp": "pytorch_model_fsdp_0", "ranks": ""}[kind]
    return source, _kept("full-bin-weights", lambda folder: (folder / _BIN).hardlink_to(source / _BIN))


def deepspeed() -> Path:
    """A folder to import it from."""
    return _kept("deepspeed", _install_deepspeed)


def discard(kind: str) -> None:
    """Each is 13 GB with its optimizer's state, and quick to make again."""
    for folder in FOLDER.glob(f"full-{kind}*"):
        shutil.rmtree(folder)
