"""Archives that hold a program beside its weights: TorchScript and .pt2."""

import re

import torch

from kit import (
    case,
    differs,
    identical,
    nudged,
    rezip,
    save_st,
    step,
)


def small_model():
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    model(torch.randn(5, 4))
    return model.eval()


def save_script(module, path):
    """Debug records are dropped, since they hold the paths of the source files."""
    torch.jit._serialization.save(module, path)
    rezip(path, lambda name, data: None if name.endswith(".debug_pkl") else data)


def save_program(model, path):
    """Stack traces are emptied, since they hold the paths of the source files."""
    torch.export.save(torch.export.export(model, (torch.randn(2, 4),)), path)
    trace = re.compile(rb'"stack_trace": "(\\.|[^"\\])*"')
    rezip(path, lambda name, data: trace.sub(b'"stack_trace": ""', data) if name.endswith(".json") else data)
    return torch.export.load(path)


@case
def torchscript_archive():
    """torch.jit.save output, named .pt like any checkpoint."""
    model = small_model()
    save_script(torch.jit._script.script(model), "a.pt")
    assert len(torch.jit._serialization.load("a.pt").state_dict()) == 7
    save_st(model.state_dict())
    yield identical(7)


@case
def frozen_torchscript():
    """Freezing moves the weights into unnamed constants, where a change is still found."""
    model = torch.nn.Linear(4, 3).eval()
    for name in ("a", "same", "changed"):
        if name == "changed":
            model.weight.data[1, 2] += 1
        save_script(torch.jit._freeze.freeze(torch.jit._script.script(model)), f"{name}.pt")
    yield step("compare a.pt same.pt", 0, "identical")
    yield step("compare a.pt changed.pt", 1, "different", counts={"different": 1})
    yield step("inspect a.pt", 0, "sound", counts={"tensors": 2, "elements": 15})


@case
def exported_program():
    """A .pt2 holds the state dict, with a strided weight and an integer buffer."""
    model = small_model()
    model[0].weight.data = torch.randn(4, 3).t()
    state = save_program(model, "a.pt2").state_dict
    save_st(state)
    save_st(state | {"0.weight": nudged(state["0.weight"], 6)}, "changed.safetensors")
    yield identical(7, "compare a.pt2 b.safetensors")
    entries = {"0.weight": differs(mismatched=1, first_index=[1, 2])}
    yield step("compare a.pt2 changed.safetensors", 1, "different", entries=entries)
    yield step("check a.pt2", 0, "sound")


class Scaled(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("scale", torch.rand(3), persistent=False)

    def forward(self, x):
        return super().forward(x) * self.scale


@case
def exported_constants():
    """A buffer outside the state dict is part of the program, so a change in it counts."""
    model = Scaled()
    save_program(model, "a.pt2")
    model.scale[1] += 1
    save_program(model, "changed.pt2")
    yield step("compare a.pt2 changed.pt2", 1, "different", counts={"different": 1}, says=["scale"])
