"""Graphs that only a run can judge: those that are built otherwise, and those in half precision."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from kit import case, save_st, step
from onnx_exports_kit import (
    MASK,
    Stack,
    assert_agrees,
    assert_differs,
    export,
    first,
    gap,
    halve,
    optimise,
    run,
    shaken,
    slim,
    twin,
)


class Block(nn.Module):
    """Masked attention from x to a context, a norm and a feed-forward layer, with switches that change no weight."""

    activation, scale, masked, crossed = staticmethod(functional.gelu), 8**-0.5, True, False

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x, context, mask):
        if self.crossed:
            x, context = context, x
        scores = self.q(x) @ self.k(context).transpose(1, 2) * self.scale
        if self.masked:
            scores = scores + (mask[:, None, :] - 1) * 1e4
        x = self.norm(x + scores.softmax(-1) @ self.v(context))
        return self.down(self.activation(self.up(x))) * mask[:, :, None]


def built_otherwise(model, inputs, rebuild, **faults):
    """The old graph against an honest new build of it, and against builds that differ in one way each."""
    export(model, inputs, "old.onnx", dynamo=False, opset_version=14)
    rebuild(model, inputs, "new.onnx")
    assert_agrees("old.onnx", "new.onnx", inputs)
    yield step("compare old.onnx new.onnx", 0, "close", says=["run on seeded inputs"])
    for name, fault in faults.items():
        faulty, path = copy.deepcopy(model), name.replace("_", "-") + ".onnx"
        fault(faulty)
        rebuild(faulty, inputs, path)
        assert_differs("old.onnx", path, inputs)
        yield step(f"compare old.onnx {path}", 1, "different", says=["does not give the source's outputs"])


def newer_opset(model, inputs, path):
    export(model, inputs, path, dynamo=False, opset_version=20)


def newer_and_slimmed(model, inputs, path):
    newer_opset(model, inputs, path)
    slim(path, path)


def newer_and_optimised(model, inputs, path):
    newer_opset(model, inputs, path)
    optimise(path, path)


def block_inputs():
    return {"x": torch.randn(2, 6, 8), "context": torch.randn(2, 6, 8), "mask": MASK.float()}


@case
def with_another_activation():
    """A re-export at a newer opset passes; one with ReLU in place of GELU does not."""
    yield from built_otherwise(
        shaken(Block()), block_inputs(), newer_opset, relu=lambda model: setattr(model, "activation", functional.relu)
    )


@case
def with_another_epsilon():
    """A norm of single operators becomes one LayerNormalization; its epsilon must survive."""
    yield from built_otherwise(
        shaken(Block()), block_inputs(), newer_and_slimmed, epsilon=lambda model: setattr(model.norm, "eps", 1e-2)
    )


@case
def without_scale_or_mask():
    """After ONNX Runtime's optimiser, attention that lost its scale or its mask is still told from the honest one."""
    yield from built_otherwise(
        shaken(Block()),
        block_inputs(),
        newer_and_optimised,
        no_scale=lambda model: setattr(model, "scale", 1.0),
        no_mask=lambda model: setattr(model, "masked", False),
    )


@case
def with_inputs_exchanged():
    """The other exporter's graph passes; one that reads each of two like inputs in the other's place does not."""
    yield from built_otherwise(
        shaken(Block()), block_inputs(), export, crossed=lambda model: setattr(model, "crossed", True)
    )


def record(model, inputs):
    with torch.no_grad():
        save_st(
            {f"input.{name}": value for name, value in inputs.items()} | {"output.y": first(model(**inputs))},
            "recording.safetensors",
        )


def half_precision(model, inputs, fault):
    record(model, inputs)
    export(twin(model, fault), inputs, "model.onnx", dynamo=False, opset_version=18)
    halve("model.onnx", "changed.onnx", True)
    export(model, inputs, "model.onnx", dynamo=False, opset_version=18)
    halve("model.onnx", "f32-outside.onnx", True)
    halve("model.onnx", "f16-outside.onnx", False)
    peak = np.abs(run("model.onnx", inputs)).max()
    for path in ("f32-outside.onnx", "f16-outside.onnx"):
        assert 1e-4 < gap(model, path, inputs) < 3e-3 * peak, (gap(model, path, inputs), peak)
        yield step(f"parity model.onnx {path}", 0, "close")
        yield step(f"parity recording.safetensors {path}", 0, "close")
    assert gap(model, "changed.onnx", inputs) > 0.1 * peak, (gap(model, "changed.onnx", inputs), peak)
    yield step("parity model.onnx changed.onnx", 1, "different", says=["tolerance was measured"])
    yield step("parity recording.safetensors changed.onnx", 1, "different", says=["tolerance was measured"])


@case
def half_precision_outputs():
    """An f16 conversion is close, whether its inputs and outputs stay f32 or not; one with a changed weight is not."""
    model = Stack(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 4))
    yield from half_precision(shaken(model, 0.2), {"x": torch.randn(2, 5, 8)}, "blocks.5.bias")


@case
def half_precision_overflow():
    """Every weight fits f16, but a model whose outputs pass 65504 does not; at a thousandth of the size it does."""
    inputs = {"x": torch.randn(4, 8)}
    model = Stack(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()
    for name, gain, fits in (("small", 30, True), ("large", 30000, False)):
        scaled = copy.deepcopy(model)
        scaled.blocks[0].weight.data *= 30
        scaled.blocks[2].weight.data *= gain
        export(scaled, inputs, f"{name}.onnx", dynamo=False, opset_version=18)
        halve(f"{name}.onnx", f"{name}-f16.onnx", False)
        assert scaled.blocks[2].weight.abs().max() < 1e4 and np.isfinite(run(f"{name}-f16.onnx", inputs)).all() == fits
    yield step("parity small.onnx small-f16.onnx", 0, "close")
    yield step("parity large.onnx large-f16.onnx", 1, "different", codes=["overflow"])


@case
def faults_of_the_recording():
    """Two inputs that changed places are named. A recording in training mode proves nothing."""
    model, inputs = shaken(Block()), block_inputs()
    record(model, inputs)
    export(model, inputs, "model.onnx", dynamo=False)
    crossed_names = {"context": inputs["x"], "x": inputs["context"], "mask": inputs["mask"]}
    export(model, crossed_names, "crossed.onnx", dynamo=False)
    assert_differs(model, "crossed.onnx", inputs)
    for line in ("parity recording.safetensors", "parity model.onnx", "compare model.onnx"):
        yield step(f"{line} crossed.onnx", 1, "different", codes=["exchanged-inputs"])
    with torch.no_grad():
        for name, is_training in {"steady": False, "noisy": True}.items():
            given = {f"{at}.input.{key}": value.clone() for at in "ab" for key, value in inputs.items()}
            answers = {f"{at}.output.y": functional.dropout(model(**inputs), 0.3, is_training) for at in "ab"}
            save_st(given | answers, f"{name}.safetensors")
    yield step("parity steady.safetensors model.onnx", 0, ["close", "identical"])
    yield step("parity noisy.safetensors model.onnx", 2, "error", codes=["unsteady"])
