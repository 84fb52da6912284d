"""Makes three_ranks/. It needs DeepSpeed, which the tests do not: python three_ranks.py"""

import os
import tempfile
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param
from safetensors.torch import save_file

HERE = Path(__file__).absolute().with_suffix("")


def train(rank, rendezvous):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=3)
    for stage in (1, 3):
        torch.manual_seed(0)
        sizes = [(7, 5), (5, 5), (5, 5), (5, 5), (5, 1)]
        model = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes)).bfloat16()
        model[3].weight = model[2].weight
        model[1].requires_grad_(False)
        model.register_buffer("counts", torch.arange(4))
        expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        groups = [{"params": [parameter for parameter in trained if parameter.ndim == axes]} for axes in (2, 1)]
        zero = {"stage": stage, "sub_group_size": 10, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}, "zero_optimization": zero}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, 0.03), config=config)
        for _ in range(2):
            engine.backward(engine(torch.randn(2, 7).bfloat16()).square().mean())
            engine.step()
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.requires_grad:
                expected[name] = safe_get_full_fp32_param(parameter).clone()
        engine.save_checkpoint(HERE / f"stage{stage}")
        if rank == 0:
            save_file(expected, HERE / f"stage{stage}.safetensors")
            for script in HERE.glob("*/*.py"):
                script.unlink()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(train, (f"{scratch}/rendezvous",), 3, start_method="fork")
