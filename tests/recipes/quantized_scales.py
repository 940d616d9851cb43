"""Weights that are quantised with scale tensors: ONNX Runtime's quantiser, and FP8 checkpoints."""

import types
from pathlib import Path

import numpy as np
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantType
from torch import nn

from kit import case, copy_of, differs, save_st, step, without
from onnx_kit import Model, crossed, edited, export, export_both, trained

FLAG = "--allow-quantized"
CLOSE = {"status": "close", "via": ["dequantize"]}
FP8 = torch.float8_e4m3fn


def close(export, source="a.pt", **expected):
    return step(f"compare {source} {export} {FLAG}", 0, "close", **expected)


def faulty(export, source="a.pt", **expected):
    return step(f"compare {source} {export} {FLAG}", 1, "different", **expected)


def with_initializer(ending, change):
    def edit(graph):
        tensor = next(tensor for tensor in graph.initializer if tensor.name.endswith(ending))
        values = numpy_helper.to_array(tensor).copy()
        tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(values), values.dtype), tensor.name))

    return edit


def wiped_row(values):
    values[3] = 0
    return values


def encoder():
    layers = {"fc1": nn.Linear(8, 8), "fc2": nn.Linear(8, 8), "head": nn.Linear(8, 5)}
    compute = lambda m, x: m.head(m.fc2(m.fc1(m.embed(x)).tanh()).tanh().mean(1))  # noqa: E731
    return Model(compute, embed=nn.Embedding(12, 8), **layers), torch.randint(12, (2, 6))


def quantize_static(path, new_path, example, **options):
    feeds = iter([{"x": example.numpy()}])
    reader = types.SimpleNamespace(get_next=lambda: next(feeds, None))
    quantization.quantize_static(path, new_path, reader, **options)


@case
def onnx_dynamic():
    """Gather, MatMul and Gemm weights, with one scale or one for each column, against a checkpoint or a float graph."""
    weights = [f"{layer}.weight" for layer in ("embed", "fc1", "fc2", "head")]
    variants = {
        "plain": {},
        "columns": {"per_channel": True, "reduce_range": True},
        "unsigned": {"weight_type": QuantType.QUInt8},
    }
    for path in export_both(*encoder()):
        for name, options in variants.items():
            quantization.quantize_dynamic(edited(path, "bare.onnx", without_shapes), f"{name}-{path}", **options)
            counts = {"compared": 7, "close": 4, "extra": 0}
            yield close(f"{name}-{path}", counts=counts, entries=dict.fromkeys(weights, CLOSE))
        yield close(f"plain-{path}", path, counts={"close": 4})
        yield step(f"compare a.pt plain-{path}", 1, "different", entries=dict.fromkeys(weights, differs("quantized")))
        yield step(f"compare plain-{path} {copy_of(f'plain-{path}')}", 0, "identical")
    Path("bare.onnx").unlink()

    good = "columns-traced.onnx"
    yield faulty(
        edited(good, "wiped.onnx", with_initializer("Transposed_quantized", wiped_row)), counts={"different": 1}
    )
    scaled = edited(good, "scaled.onnx", with_initializer("embed.weight_scale", lambda scale: scale * 1.05))
    yield faulty(scaled, counts={"different": 1}, entries={"embed.weight": differs("scaled")})
    shifted = edited(good, "zero.onnx", with_initializer("embed.weight_zero_point", lambda zero: zero + 1))
    yield faulty(shifted, counts={"different": 1})
    quantization.quantize_dynamic(edited("traced.onnx", "crossed.onnx", crossed("MatMul")), "crossed.onnx")
    yield faulty("crossed.onnx", counts={"different": 2})

    # Each value is within half a step of its source, but the step is the file's own.
    edits = (
        with_initializer("Transposed_quantized", np.zeros_like),
        with_initializer("Transposed_scale", lambda s: s + 9),
    )
    yield faulty(edited(good, "coarse.onnx", *edits), counts={"different": 1}, says=["far coarser"])


def without_shapes(graph):
    """ONNX Runtime transposes a Gemm's weight, and then finds fault with the shape that dynamo declared for it."""
    for info in graph.value_info:
        info.ClearField("type")


@case
def onnx_static():
    """QDQ graphs: biases are quantised too, and the scales of activations are named as beyond any check."""
    model, example = encoder()
    export(model, example, "traced.onnx")
    variants = {"plain": {}, "channels": {"per_channel": True}, "nibbles": {"weight_type": QuantType.QInt4}}
    for name, options in variants.items():
        quantize_static("traced.onnx", f"{name}.onnx", example, **options)
        yield close(f"{name}.onnx", counts={"compared": 7, "extra": 0}, says=["quantises values as it runs"])
    yield close("channels.onnx", "traced.onnx")
    yield faulty(
        edited("channels.onnx", "bias.onnx", with_initializer("head.bias_quantized", lambda q: q + 2)), codes=["drift"]
    )
    edits = (
        with_initializer("head.bias_quantized", np.zeros_like),
        with_initializer("bias_quantized_scale", np.ones_like),
    )
    yield faulty(edited("channels.onnx", "coarse.onnx", *edits), counts={"different": 1}, says=["far coarser"])


@case
def onnx_convolutions():
    """A BatchNorm is folded into a convolution before that is quantised."""
    layers = {"conv": nn.Conv2d(3, 4, 3), "norm": trained(nn.BatchNorm2d(4)), "last": nn.Conv2d(4, 2, 1)}
    model, example = Model(lambda m, x: m.last(m.norm(m.conv(x)).relu()), **layers), torch.randn(1, 3, 6, 6)
    export(model, example, "traced.onnx")
    quantization.quantize_dynamic("traced.onnx", "dynamic.onnx", weight_type=QuantType.QUInt8)
    quantize_static("traced.onnx", "static.onnx", example, per_channel=True)
    stale = model.state_dict() | {"norm.running_var": model.norm.running_var * 1.2}
    torch.save(stale, "stale.pt")
    for path in ("dynamic.onnx", "static.onnx"):
        yield close(path, entries={"conv.weight": {"status": "close", "via": ["fold", "dequantize"]}})
        yield faulty(path, "stale.pt", codes=["drift"])


@case
def onnx_operators():
    """In the QOperator format each node takes its scales, and a bias has none of its own."""
    layers = {"conv": nn.Conv2d(3, 4, 3), "fc1": nn.Linear(4, 4), "fc2": nn.Linear(4, 4), "head": nn.Linear(16, 16)}

    def compute(m, x):
        x = nn.functional.max_pool2d(m.conv(x).relu(), 2).reshape(1, 4, 4)
        return m.head(m.fc2(m.fc1(x).sigmoid()).tanh().flatten(1))

    model, example = Model(compute, **layers), torch.randn(1, 3, 6, 6)
    export(model, example, "traced.onnx")
    operators = {"quant_format": quantization.QuantFormat.QOperator}
    for name, per_channel in {"plain.onnx": False, "channels.onnx": True}.items():
        quantize_static("traced.onnx", name, example, per_channel=per_channel, **operators)
        yield close(name, counts={"close": 8, "extra": 0}, says=["quantises values as it runs"])
        yield close(name, "traced.onnx")
    yield step("compare a.pt plain.onnx", 1, "different", entries={"head.weight": differs("quantized")})
    faults = {
        "conv.weight_quantized": wiped_row,
        "conv.bias_quantized": lambda codes: codes + 2,
        "head.weight_quantized": np.transpose,
        "head.weight_scale": lambda scales: scales * 1.05,
    }
    for name, change in faults.items():
        entries = {name.rpartition("_")[0]: {"status": "different"}}
        yield faulty(edited("channels.onnx", f"{name}.onnx", with_initializer(name, change)), entries=entries)
    quantize_static(edited("traced.onnx", "crossed.onnx", crossed("MatMul")), "crossed.onnx", example, **operators)
    yield faulty("crossed.onnx", counts={"different": 2})


def in_fp8(weight, block, scale_dtype=torch.float32):
    """The codes, and the scale of each block."""
    peaks = nn.functional.max_pool2d(weight.float().abs()[None], block, ceil_mode=True)[0]
    scales = (peaks / torch.finfo(FP8).max).to(scale_dtype)
    spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(weight), : weight.shape[1]]
    codes = (weight / spread).clamp(-448, 448).to(FP8)
    return codes, scales, codes.float() * spread.float()


@case
def fp8():
    """One scale for a tensor, for a row or for a block of 128 by 128. Scales belong to their weight's entry."""
    shapes = {"tensor": (6, 8), "rows": (6, 8), "blocks": (130, 136)}
    source = {f"{name}.weight": (torch.randn(shape) * 0.02).bfloat16() for name, shape in shapes.items()}
    source["norm.weight"] = torch.randn(8).bfloat16()
    source["blocks.weight"][128:, 128:] *= 16
    save_st(source, "a.safetensors")
    state, decoded = dict(source), dict(source)
    layouts = [("tensor", (6, 8), "_scale"), ("rows", (1, 8), "_scale"), ("blocks", (128, 128), "_scale_inv")]
    for name, block, ending in layouts:
        key, scale_dtype = f"{name}.weight", torch.bfloat16 if name == "rows" else torch.float32
        state[key], state[key + ending], decoded[key] = in_fp8(source[key], block, scale_dtype)
    state["tensor.weight_scale"], state["tensor.input_scale"] = state["tensor.weight_scale"][0, 0], torch.tensor(0.01)
    save_st(state)
    yield close("b.safetensors", "a.safetensors", counts={"compared": 4, "close": 3, "extra": 0}, prints=["f8_e4m3fn"])
    yield step("compare a.safetensors b.safetensors", 1, "different", entries={"rows.weight": differs("quantized")})
    yield step(f"compare b.safetensors {copy_of('b.safetensors')}", 0, "identical", counts={"compared": 8})
    save_st(without(decoded, "blocks.weight"), "decoded.safetensors")
    yield step("compare b.safetensors decoded.safetensors --ignore blocks.weight", 0, "equivalent")

    small = without(state, "blocks.weight", "blocks.weight_scale_inv")
    wiped = state["rows.weight"].float().index_fill(0, torch.tensor(2), 0).to(FP8)
    faults = {
        "wiped": ({"rows.weight": wiped}, "zeroed"),
        "inverted": ({"tensor.weight_scale": 1 / state["tensor.weight_scale"]}, "scaled"),
        "misplaced": ({"rows.weight_scale": state["rows.weight_scale"].roll(1, 0)}, None),
        "coarse": ({"rows.weight": torch.zeros(6, 8).to(FP8), "rows.weight_scale": torch.full((6, 1), 1e3)}, None),
    }
    for name, (change, cause) in faults.items():
        save_st(small | change, f"{name}.safetensors")
        entries = {next(iter(change)).removesuffix("_scale"): differs(cause)}
        yield faulty(f"{name}.safetensors --ignore blocks.*", "a.safetensors", counts={"different": 1}, entries=entries)
    save_st(without(small, "rows.weight_scale"), "lost.safetensors")
    yield faulty("lost.safetensors --ignore blocks.*", "a.safetensors", entries={"rows.weight": differs()})
    save_st(small | {"tensor.input_scale": torch.tensor(0.0)}, "uncalibrated.safetensors")
    yield step(f"compare a.safetensors uncalibrated.safetensors {FLAG}", 1, "broken", says=["tensor.input_scale"])
    save_st(state | {"blocks.weight_scale_inv": state["blocks.weight_scale_inv"].flip(0)}, "flipped.safetensors")
    yield faulty("flipped.safetensors", "a.safetensors", counts={"different": 1})


@case
def fp8_spellings():
    """A scale may be named after its layer."""
    weight = torch.randn(6, 8)
    save_st({"fc.weight": weight}, "a.safetensors")
    codes, scale, _ = in_fp8(weight, (6, 8))
    for name, of_input in {"scale_weight": "scale_input", "scale": "activation_scale"}.items():
        state = {"fc.weight": codes, f"fc.{name}": scale, f"fc.{of_input}": torch.tensor(0.1)}
        save_st(state, f"{name}.safetensors")
        yield close(f"{name}.safetensors", "a.safetensors", counts={"compared": 1, "extra": 0})
    save_st(state | {"fc.scale": scale * 2}, "doubled.safetensors")
    yield faulty("doubled.safetensors", "a.safetensors", entries={"fc.weight": differs("scaled")})


@case
def pytorch():
    """PyTorch's own quantised tensors are judged the same way."""
    weight = torch.randn(6, 8)
    torch.save({"w": weight}, "a.pt")
    for name, scale in {"fine": weight.abs().max() / 127, "coarse": weight.abs().max() / 3}.items():
        torch.save({"w": torch.quantize_per_tensor(weight, float(scale), 0, torch.qint8)}, f"{name}.pt")
    yield close("fine.pt")
    yield faulty("coarse.pt", says=["far coarser"])
