"""Write a checkpoint of more ranks than a machine can run, and its export: distributed_ranks.py FOLDER RANKS TENSORS

Each rank holds one row of every tensor. The table is made of PyTorch's own classes, and pickled as PyTorch does it.
"""

import io
import pickle
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

WIDTH = 4


def write(folder: Path, ranks: int, tensors: int) -> None:
    names = [f"model.layers.{number}.weight" for number in range(tensors)]
    (folder / "ranks").mkdir()
    stored = {}
    for rank in range(ranks):
        torch.save(torch.full((1, WIDTH), float(rank)), archive := io.BytesIO())
        file, length = f"__{rank}_0.distcp", archive.tell()
        (folder / "ranks" / file).write_bytes(archive.getvalue() * tensors)
        for number, name in enumerate(names):
            # The coordinator unpickles each rank's results, and so has a string of each name for each rank.
            stored[dcp.MetadataIndex("".join(name), (rank, 0), rank)] = _StorageInfo(file, number * length, length)

    def described() -> dcp.TensorStorageMetadata:
        chunks = [dcp.ChunkStorageMetadata(torch.Size((rank, 0)), torch.Size((1, WIDTH))) for rank in range(ranks)]
        return dcp.TensorStorageMetadata(dcp.TensorProperties(torch.float32), torch.Size((ranks, WIDTH)), chunks)

    with (folder / "ranks/.metadata").open("wb") as table:
        pickle.dump(dcp.Metadata({name: described() for name in names}, storage_data=stored), table)
    whole = torch.arange(float(ranks))[:, None].expand(ranks, WIDTH)
    save_file({name: whole.contiguous() for name in names}, folder / "export.safetensors")


if __name__ == "__main__":
    write(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
