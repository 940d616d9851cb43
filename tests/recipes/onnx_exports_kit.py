"""Exports as today's exporters and optimisers write them, and ONNX Runtime's word on what they compute."""

import copy

import numpy as np
import onnx
import onnxruntime
import onnxslim
import torch
import transformers as tf
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel
from torch import nn

from kit import PASSES, step

LEVEL = onnxruntime.GraphOptimizationLevel
SMALL = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
IDS = torch.tensor([[3, 9, 1, 14, 7, 2], [5, 0, 11, 4, 8, 15]])
MASK = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]])
TEXT = {"input_ids": IDS, "attention_mask": MASK}


def shaken(model, spread=0.4):
    """No two parameters alike, and none at its starting value."""
    for parameter in model.parameters():
        parameter.data += spread * torch.randn_like(parameter)
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_()
            module.running_var.uniform_(0.5, 2)
    return model.eval()


def first(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def export(model, inputs, path, dynamo=True, output="y", **options):
    """torch.onnx.export at its defaults, as one file, less the stack traces, which hold local paths."""
    if dynamo:
        torch.onnx.export(
            model.eval(),
            (),
            path,
            kwargs=inputs,
            input_names=list(inputs),
            output_names=[output],
            external_data=False,
            verbose=False,
            **options,
        )
    else:
        torch.onnx.export(
            model.eval(),
            tuple(inputs.values()),
            path,
            dynamo=False,
            input_names=list(inputs),
            output_names=[output],
            **options,
        )
    proto = onnx.load(path)
    for node in proto.graph.node:
        kept = [entry for entry in node.metadata_props if entry.key.endswith(("name_scopes", "class_hierarchy"))]
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
        node.doc_string = ""
    del proto.graph.metadata_props[:]
    onnx.save(proto, path)


def export_named(model, inputs, path, output="last_hidden_state"):
    """A transformers model with one output and free batch and length, as optimum exports it."""
    model, forward = copy.deepcopy(model), type(model).forward
    names = list(inputs)
    model.forward = lambda *values: forward(model, **dict(zip(names, values, strict=True)))[0]
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in names if name != "pixel_values"}
    export(model, inputs, path, dynamo=False, output=output, opset_version=18, dynamic_axes=axes)


def run(path, inputs):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = LEVEL.ORT_DISABLE_ALL, 3
    session = onnxruntime.InferenceSession(path, options)
    half = {entry.name for entry in session.get_inputs() if entry.type == "tensor(float16)"}
    feed = {name: (value.half() if name in half else value).numpy() for name, value in inputs.items()}
    return session.run(None, feed)[0].astype(np.float32)


def gap(model, path, inputs):
    """What ONNX Runtime itself says, so that no expectation rests on a guess."""
    with torch.no_grad():
        expected = run(model, inputs) if isinstance(model, str) else first(model(**inputs)).numpy()
    return np.abs(run(path, inputs) - expected).max()


def assert_agrees(model, path, inputs):
    assert (found := gap(model, path, inputs)) < 5e-5, (path, found)


def assert_differs(model, path, inputs):
    assert (found := gap(model, path, inputs)) > 1e-3, (path, found)


def twin(model, *names):
    """A copy with one value of one parameter changed, or with two parameters exchanged."""
    with torch.no_grad():
        state = {name: value.clone() for name, value in model.state_dict().items()}
        if len(names) == 2:
            state[names[0]], state[names[1]] = state[names[1]], state[names[0]]
        else:
            state[names[0]].view(-1)[-1] += 0.7
        model = copy.deepcopy(model)
        model.load_state_dict(state)
    return model


def against_sources(model, inputs, paths, *faults):
    """Each graph is the model of a.pt, and of none of the checkpoints that have one fault."""
    torch.save(model.state_dict(), "a.pt")
    for path in paths:
        assert_agrees(model, path, inputs)
        yield step(f"compare a.pt {path}", 0, PASSES, counts={"missing": 0, "extra": 0})
    for n, fault in enumerate(faults):
        names = fault.split()
        source, faulty = f"{'exchanged' if len(names) == 2 else 'changed'}-{n}.pt", twin(model, *names)
        torch.save(faulty.state_dict(), source)
        for path in paths:
            assert_differs(faulty, path, inputs)
            # A finding may give the module's other parameter, where the exporter folded two into one.
            modules = "|".join(name.rpartition(".")[0].partition(".parametrizations")[0] or name for name in names)
            yield step(f"compare {source} {path}", 1, "different", says=[modules])


def default_export(model, inputs, *faults):
    export(model, inputs, "model.onnx")
    yield from against_sources(model, inputs, ["model.onnx"], *faults)


def slim(path, new_path):
    onnx.save(onnxslim.slim(onnx.load(path)), new_path)


def optimise(path, new_path, level=LEVEL.ORT_ENABLE_BASIC):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, new_path
    onnxruntime.InferenceSession(path, options)


def halve(path, new_path, keep_io_types):
    model = OnnxModel(convert_float_to_float16(onnx.load(path), keep_io_types=keep_io_types))
    model.topological_sort()
    onnx.save(model.model, new_path)


def anonymise(path):
    """Number every node, value and weight, as converters and obfuscators do."""
    proto = onnx.load(path)
    graph = proto.graph
    names = {value.name: value.name for value in (*graph.input, *graph.output)} | {"": ""}

    def number(name):
        return names.setdefault(name, f"v{len(names)}")

    for n, node in enumerate(graph.node):
        node.name = f"n{n}"
        node.input[:], node.output[:] = [number(name) for name in node.input], [number(name) for name in node.output]
        del node.metadata_props[:]
    for tensor in graph.initializer:
        tensor.name = number(tensor.name)
        del tensor.metadata_props[:]
    del graph.value_info[:], graph.metadata_props[:]
    onnx.save(proto, path)


def bert(kind=tf.BertModel, more=None, **settings):
    config = tf.BertConfig(**{**SMALL, "vocab_size": 16, "max_position_embeddings": 8, **settings})
    config._attn_implementation = "eager"
    return shaken(kind(config, **(more or {})))


def rebuilt(model, **settings):
    """The same weights in a transformers model with other settings."""
    config = copy.deepcopy(model.config)
    config.update(settings)
    new = type(model)(config).eval()
    assert not new.load_state_dict(model.state_dict(), strict=False).unexpected_keys
    return new


class Stack(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.blocks = nn.Sequential(*blocks)

    def forward(self, x):
        return self.blocks(x)
