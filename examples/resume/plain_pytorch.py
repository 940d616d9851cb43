"""A PyTorch training run that resumes exactly: AdamW, a scheduler, dropout and a shuffled loader.

    samemodel resume --steps 12 --stop-after 5 --assert step=12 -- \
        python plain_pytorch.py train {checkpoint} {out} --stop {stop} --total {total}

    python plain_pytorch.py init start.pt
    python plain_pytorch.py predict start.pt .
    samemodel reload --model start.pt --expect predictions.json -- python plain_pytorch.py predict {model} {out}

Add `--drop optimizer`, `scheduler`, `rng` or `loader` to the training command to see that state caught and named.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class ShuffledBatches:
    """Endless batches of indices. Each epoch's order follows from its number, so two counters are the whole state."""

    def __init__(self, samples: int, size: int) -> None:
        self.samples, self.size = samples, size
        self.epoch = self.batch = 0

    def __iter__(self) -> Iterator[list[int]]:
        while True:
            order = torch.randperm(self.samples, generator=torch.Generator().manual_seed(self.epoch))
            for indices in order.split(self.size)[self.batch :]:
                self.batch += 1
                yield indices.tolist()
            self.epoch, self.batch = self.epoch + 1, 0

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "batch": self.batch}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self.batch = state["epoch"], state["batch"]


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3))


def train(checkpoint: Path | None, target: Path, stop: int, total: int, drop: str | None = None) -> None:
    torch.manual_seed(0)
    inputs = torch.randn(64, 8)
    model, batches = make_model(), ShuffledBatches(len(inputs), size=8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
    # Starting a loader draws a seed. With a generator of its own, that leaves dropout's random numbers alone.
    dataset = TensorDataset(inputs, inputs[:, :3].argmax(1))
    loader = DataLoader(dataset, batch_sampler=batches, generator=torch.Generator())
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": batches}

    step = 0
    if checkpoint:
        state = torch.load(checkpoint)
        step = state["step"]
        for name, part in parts.items():
            if name != drop:
                part.load_state_dict(state[name])
        if drop != "rng":
            torch.set_rng_state(state["rng"])

    for _, (features, labels) in zip(range(step, stop), loader, strict=False):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(features), labels).backward()
        optimizer.step()
        scheduler.step()
        step += 1
    saved = {name: part.state_dict() for name, part in parts.items()}
    torch.save({**saved, "rng": torch.get_rng_state(), "step": step}, target)


def predict(checkpoint: Path, out: Path, training_mode: bool) -> None:
    model = make_model().train(training_mode)
    model.load_state_dict(torch.load(checkpoint)["model"])
    with torch.no_grad():
        scores = model(torch.randn(16, 8, generator=torch.Generator().manual_seed(1)))
    rows = [{"id": f"q{at}", "label": int(row.argmax()), "scores": row.tolist()} for at, row in enumerate(scores)]
    (out / "predictions.json").write_text(json.dumps(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["init", "train", "predict"])
    parser.add_argument("checkpoint", type=lambda text: Path(text) if text else None)
    parser.add_argument("out", type=Path, nargs="?", default=Path())
    parser.add_argument("--stop", type=int, default=0)
    parser.add_argument("--total", type=int, default=1)
    parser.add_argument("--drop", choices=["optimizer", "scheduler", "rng", "loader", "eval"], help="forget this")
    arguments = parser.parse_args()
    if arguments.mode == "init":
        train(None, arguments.checkpoint, stop=0, total=1)
    elif arguments.mode == "train":
        train(arguments.checkpoint, arguments.out / "last.pt", arguments.stop, arguments.total, arguments.drop)
    else:
        predict(arguments.checkpoint, arguments.out, training_mode=arguments.drop == "eval")


if __name__ == "__main__":
    main()
