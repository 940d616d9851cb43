"""Write a ZeRO-3 checkpoint with two real DeepSpeed ranks on the CPU: distributed_zero.py FOLDER GIGABYTES"""

import importlib
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import start_processes

RANKS = 2
WIDTH = 2048


def save_rank(rank: int, rendezvous: str, folder: Path, layers: int) -> None:
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(RANKS), "LOCAL_SIZE": str(RANKS)}
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    deepspeed = importlib.import_module("deepspeed")
    vars(sys.modules["deepspeed.comm.torch"])["build_shm_op"] = lambda: None  # Plain gloo needs no compiler.
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(layers)))
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3, "reduce_bucket_size": 1 << 22}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
    engine.backward(engine(torch.ones(1, WIDTH)).sum())
    engine.step()
    engine.save_checkpoint(folder / "run")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    count = max(1, round(float(sys.argv[2]) * 1e9 / (4 * WIDTH**2)))
    with tempfile.TemporaryDirectory() as scratch:
        start_processes(save_rank, (f"{scratch}/meet", Path(sys.argv[1]), count), RANKS, start_method="fork")
