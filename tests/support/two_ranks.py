"""Run as a script: two processes save a state dict with torch.distributed.checkpoint, each with its own shards."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def save(rank, state_file, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}.rendezvous", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    state = {}
    for name, tensor in torch.load(state_file).items():
        axis = 1 if "o_proj" in name else 0  # as tensor parallelism cuts it
        state[name] = distribute_tensor(tensor, mesh, [Shard(axis)]) if tensor.ndim else tensor
    optimizer = {"state": {name: {"exp_avg": tensor * 0} for name, tensor in state.items()}, "lr": 0.1}
    dcp.save({"app": {"model": state, "optim": optimizer}}, checkpoint_id=folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(save, (sys.argv[1], Path(sys.argv[2]).absolute()), 2, start_method="fork")
