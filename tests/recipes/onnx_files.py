"""ONNX files: where their tensors may be stored, what can be wrong with them, and folders of them."""

import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node
from torch import nn

from kit import PASSES, case, differs, nudged, save_st, step, with_folder, write_json
from onnx_kit import by_hand, export, value


def relu():
    return by_hand([make_node("Relu", ["x"], ["y"])])


def holding(tensors, **options):
    """A model whose outputs are its initializers."""
    model = by_hand([make_node("Relu", ["x"], ["y"])], tensors, **options)
    model.graph.output.extend(value(it.name, it.dims, it.data_type) for it in tensors)
    return model


def save(model, path):
    with_folder(path).write_bytes(model.SerializeToString())
    return path


@case
def external_data():
    """Weights in a side file, which must be there, whole, and inside the model's folder."""
    model = nn.Sequential(nn.Linear(20, 30), nn.Linear(30, 20))
    torch.save(model.state_dict(), "a.pt")
    export(model, torch.zeros(2, 20), "whole/model.onnx", external=True)
    data = Path("whole/model.onnx.data").read_bytes()
    yield step("compare a.pt whole/model.onnx", 0, PASSES, counts={"compared": 4})
    yield step("check whole", 0, "sound")
    for folder in ("lost", "cut"):
        shutil.copy("whole/model.onnx", with_folder(f"{folder}/model.onnx"))
    Path("cut/model.onnx.data").write_bytes(data[:-1])
    yield step("compare a.pt lost/model.onnx", 1, "broken", says=["model.onnx.data"])
    yield step("check cut/model.onnx", 1, "broken", says=["model.onnx.data is truncated"])
    for name, key, text, says in [
        ("outside", "location", "../whole/model.onnx.data", "outside"),
        ("negative", "offset", "-4", "valid offset"),
        ("short", "length", "4", "does not fit"),
    ]:
        proto = onnx.load("whole/model.onnx", load_external_data=False)
        entries = (entry for tensor in proto.graph.initializer for entry in tensor.external_data)
        next(entry for entry in entries if entry.key == key).value = text
        yield step(f"check {save(proto, f'cut/{name}.onnx')}", 1, "broken", says=[says])


@case
def typed_fields():
    """Every element type in its typed field and as raw bytes, long enough to be read in several runs."""
    generator = np.random.default_rng(0)
    signed = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, np.int8, np.int16]
    arrays = {dtype: generator.integers(-8, 8, (3, 7)) for dtype in [*signed, np.int32, ml_dtypes.int4]}
    arrays |= {dtype: generator.integers(0, 16, (3, 7)) for dtype in [np.uint8, np.uint32, ml_dtypes.uint4]}
    arrays |= {np.bool_: generator.integers(0, 2, 5), np.int64: generator.integers(-20, 2000, (3, 701))}
    arrays = {f"{np.dtype(dtype).name}.values": array.astype(dtype) for dtype, array in arrays.items()}
    state = {name: torch.from_numpy(array.astype(np.float32)) for name, array in arrays.items()}
    save_st(state)
    save_st(state | {"int64.values": nudged(state["int64.values"], 2102)}, "changed.safetensors")
    code = helper.np_dtype_to_tensor_dtype
    typed = [helper.make_tensor(name, code(it.dtype), it.shape, it.flatten()) for name, it in arrays.items()]
    assert not any(tensor.raw_data for tensor in typed)
    save(holding(typed), "typed.onnx")
    save(holding([numpy_helper.from_array(array, name) for name, array in arrays.items()]), "raw.onnx")
    yield step("compare typed.onnx raw.onnx", 0, "identical", counts={"compared": len(arrays)})
    yield step("compare b.safetensors typed.onnx", 0, "equivalent", counts={"compared": len(arrays)})
    yield step("compare changed.safetensors typed.onnx", 1, entries={"int64.values": differs(first_index=[2, 700])})


@case
def other_places():
    """Weights in a sparse initializer, in Constant nodes and in the branches of an If."""
    state = {f"{name}.weight": torch.randn(2) for name in ("node", "list", "then", "else")}
    state["sparse.weight"] = torch.tensor([0, 1.5])
    save_st(state)
    save_st(state | {"else.weight": nudged(state["else.weight"])}, "changed.safetensors")

    def tensor(name):
        return numpy_helper.from_array(state[f"{name}.weight"].numpy(), f"{name}.weight")

    def branch(name):
        return helper.make_graph(
            [make_node("Sub", ["s", f"{name}.weight"], [name])], name, [], [value(name)], [tensor(name)]
        )

    steps = [
        make_node("Constant", [], ["node.weight"], value=tensor("node")),
        make_node("Constant", [], ["list.weight"], value_floats=state["list.weight"].tolist()),
        make_node("Constant", [], ["label"], value_string="text"),
        make_node("Sum", ["x", "node.weight", "list.weight", "sparse.weight"], ["s"]),
        make_node("If", ["flag"], ["y"], then_branch=branch("then"), else_branch=branch("else")),
    ]
    parts = numpy_helper.from_array(np.float32([1.5]), "sparse.weight"), numpy_helper.from_array(np.int64([1]))
    inputs = [value("x"), value("flag", (), TensorProto.BOOL)]
    model = by_hand(steps, inputs=inputs, sparse_initializer=[helper.make_sparse_tensor(*parts, [2])])
    onnx.checker.check_model(model)
    yield step(f"check {save(model, 'model.onnx')}", 0, "sound")
    yield step("compare b.safetensors model.onnx", 0, "equivalent", counts={"compared": 5})
    yield step("compare changed.safetensors model.onnx", 1, "different", entries={"else.weight": differs()})


@case
def invalid_graph():
    """Each of these is refused by onnx.checker too."""

    def changed(edit):
        model = relu()
        edit(model)
        return model

    def one(op, inputs=("x",), **attributes):
        return by_hand([make_node(op, inputs, ["y"], **attributes)])

    weight = numpy_helper.from_array(np.float32([1, 2]), "w")
    short = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[3], raw_data=bytes(8))
    few = TensorProto(name="w", data_type=TensorProto.INT64, dims=[3], int64_data=[1000, 1000])
    both = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1], raw_data=bytes(4), float_data=[1])
    untyped = one("LeakyRelu", alpha=0.5)
    untyped.graph.node[0].attribute[0].ClearField("type")
    inner = helper.make_graph([make_node("Relu", ["elsewhere"], ["z"])], "branch", [], [value("z")])
    models = {
        "nowhere, which nothing produces": one("Relu", ["nowhere"]),
        "before the node": by_hand([make_node("Relu", ["a"], ["y"]), make_node("Relu", ["x"], ["a"])]),
        "a second time": by_hand([make_node("Relu", ["x"], ["y"])] * 2),
        "not a known operator": one("Rellu"),
        "needs opset 20": one("Gelu"),
        "withdrawn": one("Upsample", ["x", "x"]),
        "imports no opset": one("Relu", domain="com.example"),
        "at least 2": one("Add"),
        "required input 0 empty": one("Relu", [""]),
        "required output 0 empty": by_hand([make_node("Relu", ["x"], ["y"]), make_node("Relu", ["x"], [""])]),
        "unknown attribute": one("Relu", slope=1),
        "lacks the attribute to": one("Cast"),
        "not of type float": one("LeakyRelu", alpha=1),
        "reads elsewhere": one("If", then_branch=inner, else_branch=inner),
        "output y": by_hand([make_node("Relu", ["x"], ["z"])]),
        "declared twice": by_hand([make_node("Relu", ["w"], ["y"])], [weight, weight]),
        "does not fit": holding([short]),
        "the 3 values": holding([few]),
        "more than one field": holding([both]),
        "An attribute declares no type": untyped,
        "metadata key is repeated": changed(lambda model: [model.metadata_props.add(key="k") for _ in range(2)]),
        "names the default domain": one("Relu", domain="ai.onnx"),
        "no IR version": changed(lambda model: model.ClearField("ir_version")),
        "no opset": changed(lambda model: model.ClearField("opset_import")),
        "declares no type": changed(lambda model: model.graph.input[0].ClearField("type")),
    }
    for says, model in models.items():
        try:
            onnx.checker.check_model(model)
        except onnx.checker.ValidationError:
            path = "-".join(says.replace(",", "").lower().split()) + ".onnx"
            yield step(f"check {save(model, path)}", 1, "broken", says=[says])
        else:
            raise AssertionError(f"onnx.checker passes {says}")
    yield step(
        f"check {save(changed(lambda model: setattr(model, 'ir_version', 99)), 'new.onnx')}",
        2,
        "error",
        codes=["unsupported"],
    )


@case
def valid_graph():
    """A graph without weights, another domain's operator, and a function of the model's own."""
    custom = by_hand([make_node("Twice", ["x"], ["a"], domain="own"), make_node("Any", ["a"], ["y"], domain="other")])
    body = [make_node("Add", ["p", "p"], ["q"])]
    custom.functions.append(helper.make_function("own", "Twice", ["p"], ["q"], body, custom.opset_import))
    custom.opset_import.extend(helper.make_opsetid(domain, 1) for domain in ("own", "other"))
    for path, model in {"relu.onnx": relu(), "custom.onnx": custom}.items():
        onnx.checker.check_model(model)
        yield step(f"check {save(model, path)} --strict", 0, "sound")


@case
def bad_input():
    """Files that were cut short, or never were ONNX."""
    whole = holding([numpy_helper.from_array(np.ones(100, np.float32), "w")]).SerializeToString()
    files = {
        "half": (whole[:200], 1, "truncated"),
        "no-opset": (whole[:-6], 1, "cut off"),
        "garbled": (whole[:8] + b"\xff" * (len(whole) - 8), 1, "damaged"),
        "page": (b"<!DOCTYPE html><html>Sign in</html>", 1, "HTML"),
        "tensor": (numpy_helper.from_array(np.ones((1, 3), np.float32)).SerializeToString(), 2, "not a known model"),
    }
    for name, (data, exit, says) in files.items():
        Path(f"{name}.onnx").write_bytes(data)
        yield step(f"check {name}.onnx", exit, says=[says])


@case
def folders():
    """A folder of ONNX files stands for its model.onnx. Beside other weights they are not read."""
    model = nn.Linear(4, 3)
    save_st(model.state_dict(), "source/model.safetensors")
    export(model, torch.zeros(2, 4), "repo/onnx/model.onnx")
    export(nn.Linear(4, 3), torch.zeros(2, 4), "repo/onnx/model_other.onnx")
    for folder in ("source", "repo"):
        write_json(f"{folder}/config.json", {"hidden_size": 4})
    for path in ("source/model.onnx", "two/encoder.onnx", "two/decoder.onnx"):
        shutil.copy("repo/onnx/model_other.onnx", with_folder(path))
    yield step("compare source repo", 0, "identical", says=["model_other.onnx"])
    yield step("compare source repo --variant other", 1, "different", codes=["unrelated"])
    yield step("compare source repo/onnx --weights-only", 0, "identical")
    yield step("check two", 2, "error", says=["decoder.onnx, encoder.onnx"])
