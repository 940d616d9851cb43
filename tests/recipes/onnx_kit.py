"""What the ONNX recipes share: both of PyTorch's exporters, and ways to edit what they write."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from torch import nn

from kit import step, with_folder

EXPORTERS = ["dynamo", "traced"]


class Model(nn.Module):
    """Members by keyword, and a function of the model and its input. Its state is saved as a.pt."""

    def __init__(self, compute, **members):
        super().__init__()
        self.compute = compute
        for name, member in members.items():
            setattr(self, name, member)
        torch.save(self.state_dict(), "a.pt")

    def forward(self, x):
        return self.compute(self, x)


def trained(module):
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return module


def attention(bias=True):
    layers = {name: nn.Linear(8, 8, bias) for name in "qkv"}
    return Model(lambda m, x: (m.q(x) @ m.k(x).transpose(1, 2)).softmax(-1) @ m.v(x), **layers)


def two_layers():
    return Model(lambda m, x: m.fc2(m.fc1(x).tanh()), fc1=nn.Linear(6, 6), fc2=nn.Linear(6, 6))


def export(model, example, path, external=False):
    """By the exporter that `path` names, and otherwise by dynamo."""
    options = {"dynamo": False} if "traced" in path else {"external_data": external, "verbose": False}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), (example,), with_folder(path), opset_version=18, input_names=["x"], **options)
    proto = onnx.load(path, load_external_data=False)
    # Stack traces hold the maker's paths, and the other notes dropped here are only bulky.
    for holder in [proto.graph, *proto.graph.node]:
        kept = [entry for entry in holder.metadata_props if entry.key.endswith(("name_scopes", "class_hierarchy"))]
        del holder.metadata_props[:]
        holder.metadata_props.extend(kept)
    with_folder(path).write_bytes(proto.SerializeToString())


def export_both(model, example, prefix=""):
    paths = [f"{prefix}{exporter}.onnx" for exporter in EXPORTERS]
    for path in paths:
        export(model, example, path)
    return paths


def edited(path, new_path, *edits):
    proto = onnx.load(path)
    for edit in edits:
        edit(proto.graph)
    with_folder(new_path).write_bytes(proto.SerializeToString())
    return new_path


def faulty(path, name, example, *edits):
    """An edited copy that, by ONNX Runtime's word, computes something else."""
    new_path = edited(path, f"{name}-{path}", *edits)
    before, after = (onnxruntime.InferenceSession(it).run(None, {"x": example.numpy()})[0] for it in (path, new_path))
    assert not np.allclose(before, after, atol=1e-5), new_path
    return new_path


def same(path, source="a.pt", **expected):
    return step(f"compare {source} {path}", 0, "equivalent", **expected)


def other(path, source="a.pt", **expected):
    return step(f"compare {source} {path}", 1, "different", **expected)


def unplaced(path, **expected):
    return step(f"compare a.pt {path}", 2, "error", codes=["by-content"], **expected)


def nodes(graph, op):
    return [node for node in graph.node if node.op_type == op]


def with_attribute(op, index, name, value):
    def edit(graph):
        node = nodes(graph, op)[index]
        kept = [attribute for attribute in node.attribute if attribute.name != name]
        del node.attribute[:]
        node.attribute.extend([*kept, helper.make_attribute(name, value)])

    return edit


def with_weight(op, index, change, operand=1):
    """Changes the values of an initializer that a node reads."""

    def edit(graph):
        name = nodes(graph, op)[index].input[operand]
        tensor = next(tensor for tensor in graph.initializer if tensor.name == name)
        tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), name))

    return edit


def crossed(op):
    """The first two nodes of an operator read each other's weights."""

    def edit(graph):
        first, second = nodes(graph, op)[:2]
        first.input[1], second.input[1] = second.input[1], first.input[1]

    return edit


def without_hints(graph):
    """As exports were before nodes had scopes."""
    del graph.value_info[:]
    for number, node in enumerate(graph.node):
        node.name = f"{node.op_type}_{number}"
        del node.metadata_props[:]


def value(name, shape=(2,), dtype=onnx.TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def by_hand(steps, initializers=(), inputs=None, **options):
    """A model from `x` to `y`."""
    graph = helper.make_graph(steps, "main", inputs or [value("x")], [value("y")], initializers, **options)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
