"""Jobs for two processes, each with its own shards of a model. `run_on_two_ranks` starts this file as a script."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


def run_on_two_ranks(job, source, folder):
    subprocess.run([sys.executable, "-P", __file__, job, source, folder], check=True, timeout=300)


def save(rank, state_file, folder):
    state = _sharded(state_file)
    optimizer = {"state": {name: {"exp_avg": tensor * 0} for name, tensor in state.items()}, "lr": 0.1}
    dcp.save({"app": {"model": state, "optim": optimizer}}, checkpoint_id=folder)


def _sharded(state_file, mesh=None, placements=None):
    mesh = mesh or init_device_mesh("cpu", (2,))
    return {
        name: distribute_tensor(tensor, mesh, placements or [Shard(1 if "o_proj" in name else 0)])
        if tensor.ndim
        else tensor
        for name, tensor in torch.load(state_file).items()
    }


def variants(rank, state_file, folder):
    """Each way in which torch can save a sharded state dict, in a folder of its own."""
    state = _sharded(state_file)
    as_safetensors = dcp.filesystem.SerializationFormat.SAFETENSORS
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "safetensors", serialization_format=as_safetensors))
    dcp.save(state, checkpoint_id=folder / "no collectives", use_collectives=False)
    dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "huggingface"), save_distributed=True))
    torch.serialization.set_crc32_options(False)
    dcp.save(state, checkpoint_id=folder / "no crc")
    torch.serialization.set_crc32_options(True)
    grid = init_device_mesh("cpu", (2, 1), mesh_dim_names=("ddp", "fsdp"))
    for name, saved in (("ranks", state), ("replicated ranks", _sharded(state_file, grid, [Replicate(), Shard(0)]))):
        (folder / name).mkdir(exist_ok=True)
        torch.save(saved, folder / name / f"model_world_size_2_rank_{rank}.pt")
        torch.save({"state": {}}, folder / name / f"optim_world_size_2_rank_{rank}.pt")


def record(rank, checkpoint, folder):
    import transformers
    from torch.distributed.fsdp import fully_shard

    sys.path.append(str(Path(__file__).parents[2] / "recorder"))
    import hubtool_record

    model, mesh = transformers.AutoModelForCausalLM.from_pretrained(checkpoint), init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    assert bool(hubtool_record.record(model, folder)) == (rank == 0)
    assert all(hasattr(weight, "placements") for weight in model.parameters()), "a weight was left gathered"


def _as_rank(rank, job, source, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}.rendezvous", rank=rank, world_size=2)
    globals()[job](rank, source, folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(
        _as_rank, (*sys.argv[1:3], Path(sys.argv[3]).absolute()), 2, start_method="fork"
    )
