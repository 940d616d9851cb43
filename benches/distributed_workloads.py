"""Write one model as an export and as checkpoints of real ranks: distributed_workloads.py FOLDER GIBIBYTES FORM...

Every layer holds the same tensors, so the model may be far larger than the memory.
"""

import math
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.multiprocessing.spawn import start_processes

from workloads import LAYER, State, noise

RANKS = 8
AXES = {"rows": 0, "columns": 1}


def numbered(layer: State, number: int) -> State:
    return {f"layers.{number}.{part}.weight": value for part, value in layer.items()}


def save_rank(rank: int, rendezvous: str, folders: list[Path], layer: State, count: int) -> None:
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    for folder in folders:
        own: State = {
            part: distribute_tensor(value, mesh, [Shard(min(AXES[folder.name], value.ndim - 1))], src_data_rank=None)
            for part, value in layer.items()
        }
        # A shard that views the whole tensor would be copied once for each layer.
        own = {part: value.clone() for part, value in own.items()}
        model = {name: value for number in range(count) for name, value in numbered(own, number).items()}
        save({"model": model, "step": 1}, checkpoint_id=folder)
    dist.destroy_process_group()


def main(folder: Path, gibibytes: float, forms: list[str]) -> None:
    layer = {part: noise(shape) for part, shape in LAYER.items()}
    count = math.ceil(gibibytes * 2**30 / sum(value.nbytes for value in layer.values()))
    (folder / "export").mkdir()
    for number in range(count):
        save_file(numbered(layer, number), folder / f"export/model-{number + 1:05}-of-{count:05}.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (f"{scratch}/meet", [folder / form for form in forms], layer, count)
        start_processes(save_rank, arguments, RANKS, start_method="fork")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    main(Path(sys.argv[1]), float(sys.argv[2]), sys.argv[3:])
