"""Small modules for the tests of the Python package."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.encoder = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.5))
        self.head = nn.Linear(8, 3)
        self.encoder[1].running_mean.normal_()

    def forward(self, x):
        return self.head(self.encoder(x))


class Calling(Net):
    """A `Net` that returns `then(its output)`."""

    def __init__(self, then):
        super().__init__()
        self.then = then

    def forward(self, x):
        return self.then(super().forward(x))


class Pair(nn.Module):
    """Two inputs of one shape that must not change places, and two such outputs."""

    def __init__(self, pack=tuple):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.pack = nn.Linear(4, 3), nn.Linear(4, 3), pack

    def forward(self, left, right, scale=1):
        return self.pack([self.a(left) * scale, self.b(right) - self.a(left)])


def nudge(tensor):
    with torch.no_grad():
        tensor[(-1,) * tensor.ndim] += 1


def named(report, status):
    return sorted(entry.source or entry.export for entry in report.entries if entry.status == status)


def cloned(state):
    return {name: tensor.detach().clone().contiguous() for name, tensor in state.items()}
