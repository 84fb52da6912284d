"""Jobs for two processes, each with its own shards of a model. `run_on_two_ranks` starts this file as a script."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def run_on_two_ranks(job, source, folder):
    subprocess.run([sys.executable, "-P", __file__, job, source, folder], check=True, timeout=300)


def save(rank, state_file, folder):
    mesh = init_device_mesh("cpu", (2,))
    state = {}
    for name, tensor in torch.load(state_file).items():
        axis = 1 if "o_proj" in name else 0  # as tensor parallelism cuts it
        state[name] = distribute_tensor(tensor, mesh, [Shard(axis)]) if tensor.ndim else tensor
    optimizer = {"state": {name: {"exp_avg": tensor * 0} for name, tensor in state.items()}, "lr": 0.1}
    dcp.save({"app": {"model": state, "optim": optimizer}}, checkpoint_id=folder)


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
