"""The outputs of ONNX models. Each case runs once on each engine; a step that names an engine keeps it."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import torch
from onnx import numpy_helper
from torch import nn

from kit import EXTRA, IGNORED, MISSING, case, differs, save_st, step

AGREES = ["identical", "close"]
EMBEDDED, ORT = "--engine embedded", "--engine onnxruntime"
INSTALL = "pip install onnxruntime"

onnxruntime.disable_telemetry_events()


class Pose(nn.Module):
    """Dilated convolutions over time, a mean, and a two-layer head."""

    def __init__(self):
        super().__init__()
        self.c1 = nn.Conv1d(6, 8, 3, padding=1)
        self.c2 = nn.Conv1d(8, 12, 3, padding=2, dilation=2)
        self.fc1 = nn.Linear(12, 16)
        self.fc2 = nn.Linear(16, 4)

    def forward(self, x):
        return self.fc2(self.fc1(self.c2(self.c1(x).relu()).relu().mean(2)).relu()).sigmoid()


class Encoder(nn.Module):
    """Token, type and position embeddings, and one masked attention."""

    def __init__(self, masks=True):
        super().__init__()
        self.masks = masks
        self.tokens, self.types, self.positions = nn.Embedding(11, 4), nn.Embedding(1, 4), nn.Embedding(40, 4)
        self.query = nn.Linear(4, 4)

    def forward(self, input_ids, attention_mask, token_type_ids):
        x = self.tokens(input_ids) + self.types(token_type_ids) + self.positions.weight[: input_ids.shape[1]]
        hidden = (1 - attention_mask[:, None].float()) * (-1e4 if self.masks else -1e-9)
        return (self.query(x) @ x.transpose(1, 2) + hidden).softmax(-1) @ x


def export(model, path, dynamo=False, external=False, axes=(0,), **examples):
    examples = examples or {"x": torch.zeros(2, 6, 20)}
    if dynamo:
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in examples)
        options = {"dynamic_shapes": shapes, "external_data": external, "verbose": False}
    else:
        options = {"dynamic_axes": {name: {axis: f"{name}_{axis}" for axis in axes} for name in examples}}
    names = {"input_names": list(examples), "output_names": ["y"]}
    torch.onnx.export(model.eval(), tuple(examples.values()), path, dynamo=dynamo, opset_version=18, **names, **options)
    proto = onnx.load(path, load_external_data=False)
    for node in proto.graph.node:  # Stack traces hold local paths.
        del node.metadata_props[:]
    Path(path).write_bytes(proto.SerializeToString())


def write(path, signature, body, opset=18, **weights):
    """A small model from ONNX's text form."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> g {signature} {{ {body} }}')
    model.graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in weights.items())
    onnx.checker.check_model(model)
    onnx.save(model, path)


def record(model, path, *inputs):
    with torch.no_grad():
        cases = [{"input.x": x, "output.y": model(x)} for x in inputs]
    save_st({f"{i}.{name}": value for i, values in enumerate(cases) for name, value in values.items()}, path)


def run(path, **inputs):
    return onnxruntime.InferenceSession(path).run(None, inputs)[0]


def record_run(model, path, x):
    np.savez(path, **{"input.x": x, "output.y": run(model, x=x)})


def gap(model, path, x):
    """What ONNX Runtime itself says, so that no expectation rests on a guess."""
    return np.abs(run(path, x=x.numpy()) - model(x).detach().numpy()).max()


def edited(path, new_path, edit):
    proto = onnx.load(path)
    edit(proto.graph)
    onnx.save(proto, new_path)


@case
def outputs_match_recording():
    """Recorded PyTorch outputs at three batch sizes, as safetensors and as a one-case .npz."""
    model = Pose().eval()
    inputs = [torch.randn(batch, 6, 20) for batch in (1, 3, 8)]
    record(model, "recording.safetensors", *inputs)
    np.savez("recording.npz", **{"input.x": inputs[0].numpy(), "output.y": model(inputs[0]).detach().numpy()})
    for name in ("dynamo", "traced"):
        export(model, f"{name}.onnx", name == "dynamo")
        assert gap(model, f"{name}.onnx", inputs[2]) < 1e-6
        line = f"parity recording.safetensors {name}.onnx --atol 1e-5"
        yield step(line, 0, AGREES, counts={"compared": 3}, says=["--atol 1e-5 --rtol 0. The smallest"])
    says = ["--atol 1e-4 --rtol 1e-4", "only one size"]
    yield step("parity recording.npz dynamo.onnx", 0, AGREES, counts={"compared": 1}, says=says)
    yield step("parity traced.onnx dynamo.onnx --strict", 0, AGREES, counts={"compared": 3})
    yield step(f"parity traced.onnx traced.onnx {EMBEDDED}", 0, "identical", prints=[r"engine +rten 0\.28"])
    yield step(f"parity traced.onnx traced.onnx {ORT}", 0, "identical", prints=[r"engine +ONNX Runtime 1\.\d+\.\d"])


@case
def wrong_graph_right_weights():
    """One activation changed. The first bad node is named, also when the graphs share no names."""
    model, x = Pose().eval(), torch.randn(3, 6, 20)
    record(model, "recording.safetensors", x)
    export(model, "good.onnx")
    export(model, "dynamo.onnx", dynamo=True)

    def replace_activation(graph):
        next(node for node in graph.node if node.name == "/Relu_1").op_type = "Tanh"

    edited("good.onnx", "bad.onnx", replace_activation)
    assert gap(model, "bad.onnx", x) > 1e-3
    yield step("parity recording.safetensors bad.onnx", 1, "different", says=["smallest that would pass is --atol 0.0"])
    for reference in ("good", "dynamo"):
        yield step(f"parity {reference}.onnx bad.onnx", 1, "different", says=[r"first .* /Relu_1 \(Tanh\)"])
    yield step("parity good.onnx bad.onnx --atol 1", 0, "close")
    yield step("parity good.onnx bad.onnx", 1, "different", says=["changed slightly"], never_says=["training|baked"])


@case
def batch_size_baked_in():
    """The batch axis is declared dynamic, but tracing unrolled a loop over it."""

    class Looped(Pose):
        def forward(self, x):
            return torch.cat([Pose.forward(self, x[i : i + 1]) for i in range(len(x))])

    model, plain = Looped().eval(), Pose().eval()
    plain.load_state_dict(model.state_dict())
    export(model, "baked.onnx", x=torch.zeros(1, 6, 20))
    export(plain, "good.onnx")
    assert gap(model, "baked.onnx", torch.randn(1, 6, 20)) < 1e-6
    record(model, "recording.safetensors", torch.randn(1, 6, 20), torch.randn(3, 6, 20))
    yield step("parity recording.safetensors baked.onnx", 1, "different", entries={"1.output.y": differs()})
    yield step("parity good.onnx baked.onnx", 1, "different", says=[r"agrees on x: f32 \[1, 6, 20\] .* baked in"])


@case
def fails_on_a_declared_shape():
    """A size frozen into a Reshape or a Slice never passes, not even against itself."""
    signature = "(float[batch, 4] x) => (float[batch, 4] y)"
    write("good.onnx", signature, "y = Identity(x)")
    write("reshape.onnx", signature, "y = Reshape(x, size)", size=np.array([1, 4]))
    write("slice.onnx", signature, "y = Slice(x, start, end, start)", start=np.array([0]), end=np.array([1]))
    write("static.onnx", "(float[1, 4] x) => (float[1, 4] y)", "y = Identity(x)")
    save_st({"input.x": torch.ones(2, 4), "output.y": torch.ones(2, 4)}, "recording.safetensors")
    yield step("parity good.onnx reshape.onnx", 1, "different", says=["fails on .*declares.*batch=3"])
    yield step("parity recording.safetensors reshape.onnx", 1, "different", says=[r"x: f32 \[2, 4\]"])
    yield step("parity reshape.onnx reshape.onnx", 2, "error", says=["batch", "--inputs"])
    yield step("parity slice.onnx slice.onnx", 1, "different", says=["baked in"])
    yield step("parity good.onnx static.onnx --strict", 1, "identical", says=["batch .* only at 1"])


@case
def nothing_to_compare():
    """A recording without outputs, and a model whose output is NaN, never pass."""
    signature = "(float[batch, 2] x) => (float[batch, 2] y)"
    write("good.onnx", signature, "y = Add(x, bias)", bias=np.float32([0, 1]))
    write("nan.onnx", signature, "y = Add(x, bias)", bias=np.float32([0, np.nan]))
    save_st({"input.x": torch.ones(1, 2)}, "inputs-only.safetensors")
    record_run("nan.onnx", "nan.npz", np.float32([[1, 2]]))
    yield step("parity inputs-only.safetensors good.onnx", 2, "error", says=[r"y: f32 \[batch, 2\]"])
    yield step("parity nan.onnx nan.onnx", 2, "error", says=["NaN"])
    yield step("parity nan.npz nan.onnx", 2, "error", says=["NaN"])
    yield step("parity good.onnx nan.onnx", 1, "different", says=["NaN", "No tolerance"])
    yield step("parity good.onnx good.onnx --ignore y", 2, "error", says=["No output was compared"])


@case
def every_output_counts():
    """An output that only one side has fails until it is ignored."""
    write("one.onnx", "(float[2] x) => (float[2] y)", "y = Neg(x)")
    write("two.onnx", "(float[2] x) => (float[2] y, int64[1] best)", "y = Neg(x) best = ArgMax(x)")
    record_run("one.onnx", "recording.npz", np.float32([1, 2]))
    yield step("parity recording.npz two.onnx", 1, "different", entries={"output.best": EXTRA}, says=["--ignore"])
    yield step("parity recording.npz two.onnx --ignore best", 0, "identical", entries={"output.best": IGNORED})
    yield step("parity two.onnx one.onnx", 1, "different", entries={"seed=0.output.best": MISSING})
    np.savez("both.npz", **np.load("recording.npz"), **{"output.best": np.int64([1])})
    yield step("parity both.npz two.onnx", 0, "identical", counts={"compared": 2})


@case
def recording_does_not_fit():
    """A wrong name, dtype, rank or size is answered with what the graph expects."""
    write("model.onnx", "(float[batch, 2] x) => (float[batch, 2] y)", "y = Neg(x)")
    x = torch.ones(1, 2)
    for name, recording in {
        "name": {"input.pixels": x, "output.y": -x},
        "output": {"input.x": x, "output.logits": -x},
        "dtype": {"input.x": x.double(), "output.y": -x},
        "rank": {"input.x": x[0], "output.y": -x},
        "size": {"input.x": torch.ones(1, 3), "output.y": -x},
        "weights": {"fc.weight": x},
        "lost-input": {"0.input.x": x, "0.output.y": -x, "1.output.y": -x},
    }.items():
        save_st(recording, f"{name}.safetensors")
        yield step(f"parity {name}.safetensors model.onnx", 2, "error", says=[r"takes x: f32 \[batch, 2\] and gives y"])
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:30])
    yield step("parity model.onnx cut.onnx", 1, "broken", says=["cut.onnx"])
    yield step("parity model.onnx name.safetensors", 2, "error", says=["not an ONNX model"])
    yield step("parity name.safetensors model.onnx --inputs name.safetensors", 2, "error", says=["--inputs"])
    yield step("parity model.onnx model.onnx --atol=-1", 2, "error", says=["--atol"])


@case
def given_inputs():
    """--inputs reaches values that seeded inputs do not, under bare names or as in a recording."""
    signature = '(float[n] "input.1") => (float[n] y)'
    write("plain.onnx", signature, 'y = Identity("input.1")')
    write("clipped.onnx", signature, 'y = Min("input.1", most)', most=np.float32([100]))
    np.savez("bare.npz", **{"input.1": np.float32([1, 500])})
    torch.save([{"input": {"input.1": torch.tensor([value])}} for value in (1.0, 500.0)], "cases.pt")
    yield step("parity plain.onnx clipped.onnx", 0, "identical")
    line = "parity plain.onnx clipped.onnx --inputs"
    yield step(f"{line} bare.npz", 1, "different", entries={"output.y": differs(max_abs=400.0)})
    yield step(f"{line} cases.pt", 1, "different", counts={"identical": 1, "different": 1})


@case
def seeded_text():
    """Ids stay within their tables, lengths within the positions, and masks hide something."""
    model, unmasked = Encoder(), Encoder(masks=False)
    unmasked.load_state_dict(model.state_dict())
    names = ("input_ids", "attention_mask", "token_type_ids")
    examples = {name: torch.zeros(2, 8, dtype=torch.int64) for name in names}
    export(model, "traced.onnx", axes=(0, 1), **examples)
    export(model, "dynamo.onnx", dynamo=True, axes=(0, 1), **examples)
    export(unmasked, "unmasked.onnx", axes=(0, 1), **examples)
    model.positions.weight.data = model.positions.weight.data[:8]
    export(model, "short.onnx", axes=(0, 1), **examples)
    yield step("parity traced.onnx dynamo.onnx", 0, AGREES, counts={"compared": 3}, says=["Smaller sizes"])
    yield step("parity dynamo.onnx traced.onnx", 0, AGREES, counts={"compared": 3}, says=["Smaller sizes"])
    yield step("parity dynamo.onnx unmasked.onnx", 1, "different", codes=["different"])
    yield step("parity dynamo.onnx short.onnx", 1, "different", says=["fails on"])


@case
def seeded_shapes():
    """Channels, an image size that only looks dynamic, a cache of past keys, and a logarithm."""
    image = "(float[batch, num_channels, height, width] x) => (float[batch, 1, a, b] y)"
    patches = "p = Conv<kernel_shape = [16, 16], strides = [16, 16]>(x, kernel)"
    kernel = torch.randn(1, 3, 16, 16).numpy()
    write("conv.onnx", image, f"{patches} y = Relu(p)", kernel=kernel)
    write("vit.onnx", image, f"{patches} y = Add(p, places)", kernel=kernel, places=torch.randn(14, 14).numpy())
    yield step("parity conv.onnx conv.onnx --strict", 0, "identical", counts={"compared": 3})
    yield step("parity vit.onnx vit.onnx", 0, "identical", counts={"compared": 3}, says=["height .* only at 224"])
    cache = '(float[b, length] x, float[b, past_length] past, float[b, "past_length + 1"] mask) => (float[b, n] y)'
    write("cache.onnx", cache, "all = Concat<axis = 1>(past, x) y = Mul(all, mask)")
    yield step("parity cache.onnx cache.onnx --strict", 0, "identical", counts={"compared": 3})
    write("log.onnx", "(float[n, 9] x) => (float[n, 9] y)", "y = Log(x)")
    yield step("parity log.onnx log.onnx", 0, "identical", counts={"compared": 3}, says=["only positive"])


@case
def side_file():
    """Weights in a side file reach the engine; a lost one, or one outside the folder, is never looked for."""
    model = Pose().eval()
    for folder in ("whole", "lost", "outside"):
        Path(folder).mkdir()
    export(model, "whole/model.onnx", dynamo=True, external=True)
    assert Path("whole/model.onnx.data").stat().st_size
    record(model, "recording.safetensors", torch.randn(3, 6, 20))
    proto = onnx.load("whole/model.onnx", load_external_data=False)
    Path("lost/model.onnx").write_bytes(proto.SerializeToString())
    for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = "../whole/model.onnx.data"
    Path("outside/model.onnx").write_bytes(proto.SerializeToString())
    yield step("parity recording.safetensors whole/model.onnx", 0, AGREES)
    yield step("parity recording.safetensors lost/model.onnx", 1, "broken", says=["model.onnx.data"])
    yield step("parity recording.safetensors outside/model.onnx", 1, "broken", says=["outside"])


@case
def half_precision():
    """Outputs in f16 get a wider tolerance, and each model gets the seeded inputs in its own dtype."""
    weight = torch.randn(8, 8).numpy()
    write("full.onnx", "(float[n, 8] x) => (float[n, 8] y)", "y = MatMul(x, w)", w=weight)
    write("half.onnx", "(float16[n, 8] x) => (float16[n, 8] y)", "y = MatMul(x, w)", w=weight.astype(np.float16))
    yield step(f"parity full.onnx half.onnx {ORT}", 0, "close", says=["tolerance was measured"])
    yield step(f"parity full.onnx half.onnx {ORT} --atol 1e-5", 1, "different", codes=["drift"])
    yield step(f"parity full.onnx half.onnx {EMBEDDED}", 2, "error", says=["f16", INSTALL])


@case
def limits_of_the_embedded_engine():
    """What it would compute wrongly is an error there, and passes on ONNX Runtime."""
    floats, integers = "(float[1, 2, 2] x) => (float[1, 2, 2] y)", "(int64[2] x) => (int64[2] y)"
    x, n = np.float32([[[0.1234, 1], [2, 3]]]), np.int64([70000, 3])
    quantise = "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)"
    for name, signature, body, given, options in [
        ("through-f16", floats, "h = Cast<to = 10>(x) y = Cast<to = 1>(h)", x, {}),
        ("through-f64", floats, "h = Cast<to = 11>(x) y = Cast<to = 1>(h)", x, {}),
        ("old-softmax", floats, "y = Softmax<axis = 1>(x)", x, {"opset": 11}),
        ("quantised", floats, quantise, x, {}),
        ("unknown-operator", "(float[1, 2, 2] x) => (float[1] y)", "y = Det(x)", x, {}),
        ("large-input", integers, "y = Identity(x)", n << 20, {}),
        ("large-constant", integers, "y = Max(x, c)", n, {"c": np.int64([1 << 40])}),
        ("large-product", integers, "y = Mul(x, x)", n, {}),
        ("large-cast", "(float[2] x) => (int64[2] y)", "y = Cast<to = 7>(x)", np.float32([1e12, 1]), {}),
    ]:
        write(f"{name}.onnx", signature, body, **options)
        record_run(f"{name}.onnx", f"{name}.npz", given)
        yield step(f"parity {name}.npz {name}.onnx {EMBEDDED}", 2, "error", says=[INSTALL])
        yield step(f"parity {name}.npz {name}.onnx {ORT}", 0, AGREES)
    branch = "{0}_branch = {0} () => (int64[2] {0}_y) {{ {0}_y = {1} }}".format
    for name, result in (("moves", "Identity(x)"), ("computes", "Mul(x, x)")):
        body = f"y = If<{branch('then', result)}, {branch('else', 'Neg(x)')}>(flag)"
        write(f"branch-{name}.onnx", integers, body, flag=np.array(True))
        record_run(f"branch-{name}.onnx", f"branch-{name}.npz", n)
    yield step("parity branch-moves.npz branch-moves.onnx", 0, "identical")
    yield step(f"parity branch-computes.npz branch-computes.onnx {EMBEDDED}", 2, "error", says=["subgraph", INSTALL])
    ends = {"start": np.int64([0]), "end": np.int64([np.iinfo(np.int64).max])}
    write("open-slice.onnx", integers, "y = Slice(x, start, end)", **ends)
    record_run("open-slice.onnx", "open-slice.npz", n)
    yield step("parity open-slice.npz open-slice.onnx", 0, "identical")


def integers(name, *values):
    return f"{name} = Constant<value = int64[{len(values)}] {{{', '.join(map(str, values))}}}>()\n"


@case
def declared_sizes_must_run():
    """A batch size fails in both models, or only in the one that a static reference would never ask."""
    signature = "(float[b, 4] x) => (float[b, 4] y)"
    write(
        "two.onnx", signature, integers("zero", 0) + integers("two", 2) + "t = Slice(x, zero, two, zero)\ny = Add(t, x)"
    )
    write("static.onnx", "(float[1, 4] x) => (float[1, 4] y)", "y = Relu(x)")
    write("baked.onnx", signature, integers("shape", 1, 4) + "r = Reshape(x, shape)\ny = Relu(r)")
    write("dynamic.onnx", signature, "y = Relu(x)")
    yield step("parity two.onnx two.onnx", [1, 2], says=["shape that it declares"])
    yield step("parity static.onnx baked.onnx", 1, "different", says=["shape that it declares"])
    yield step("parity static.onnx dynamic.onnx", 0, "identical")


@case
def seeds_reach_every_input():
    """An export that ignores a mask, misreads bytes, ties two axes or cuts a leading sequence is caught."""
    pairs = {
        "mask": ("(float[1, 8] x, float[1, 8] mask) => (float[1, 8] y)", "y = Mul(x, mask)", "y = Identity(x)"),
        "bytes": (
            "(uint8[b, 4] x) => (float[b, 4] y)",
            "y = Cast<to = 1>(x)",
            "i = Cast<to = 3>(x)\ny = Cast<to = 1>(i)",
        ),
        "axes": (
            "(float[N, 4] x, float[M, 4] w) => (float[N, M] y)",
            "y = Gemm<transB = 1>(x, w)",
            "p = Gemm<transB = 1>(x, w)\nn = Shape<end = 1>(x)\nq = Concat<axis = 0>(n, n)\ny = Reshape(p, q)",
        ),
        "sequence": (
            "(float[seq, 1, 4] x) => (float[n, 1, 4] y)",
            "y = Relu(x)",
            integers("zero", 0) + integers("end", 8) + "t = Slice(x, zero, end, zero)\ny = Relu(t)",
        ),
    }
    codes = {"mask": "different", "bytes": "different", "axes": "run-fails", "sequence": "cropped"}
    for name, (signature, right, wrong) in pairs.items():
        write(f"{name}.onnx", signature, right)
        write(f"{name}-wrong.onnx", signature, wrong)
        yield step(f"parity {name}.onnx {name}-wrong.onnx", 1, "different", codes=[codes[name]])


@case
def avoided_inputs_are_named():
    """Inputs on which the reference gives NaN are a warning, and an output of only infinities proves nothing."""
    signature = "(float[b, 4] x) => (float[b, 4] y)"
    write("root.onnx", signature, "y = Sqrt(x)")
    write("infinite.onnx", signature, "z = Sub(x, x)\ny = Log(z)")
    yield step("parity root.onnx root.onnx --strict", 1, "identical", says=["NaN on some"])
    yield step("parity infinite.onnx infinite.onnx", 2, "error", codes=["non-finite"])


@case
def embedded_quirks():
    """Where the embedded engine's answer is its own, there is no verdict."""
    bodies = {
        "sign": "r = Relu(x)\ny = Sign(r)",
        "bool": "i = Cast<to = 9>(x)\ny = Cast<to = 1>(i)",
        "tie": "r = Relu(x)\ni = ArgMin<axis = 1>(r)\ny = Cast<to = 1>(i)",
    }
    for name, body in bodies.items():
        write(f"{name}.onnx", "(float[1, 4] x) => (float[1, n] y)", body)
        record_run(f"{name}.onnx", f"{name}.npz", np.array([[-1, 2, -3, 4]], np.float32))
        yield step(f"parity {name}.npz {name}.onnx {EMBEDDED}", 2, "error", says=[INSTALL])
        yield step(f"parity {name}.npz {name}.onnx {ORT}", 0, "identical")
