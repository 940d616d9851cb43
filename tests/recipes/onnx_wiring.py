"""ONNX exports that store the right values, but may read them in the wrong place or way."""

import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import nn
from torch.nn.functional import linear

from kit import EXTRA, case, differs, equivalent, nudged, step, without
from onnx_kit import (
    Model,
    attention,
    crossed,
    edited,
    export,
    faulty,
    nodes,
    other,
    same,
    trained,
    two_layers,
    unplaced,
    value,
    with_weight,
    without_hints,
)


def exchanged(first, second):
    def edit(graph):
        for node in graph.node:
            node.input[:] = [{first: second, second: first}.get(name, name) for name in node.input]

    return edit


@case
def beside_another_bias():
    """A Gemm or Conv without a name is known by its bias."""
    x = torch.randn(1, 3, 3)
    layers = {"c1": nn.Conv1d(3, 3, 1), "c2": nn.Conv1d(3, 3, 1), "fc1": nn.Linear(3, 3), "fc2": nn.Linear(3, 3)}
    export(Model(lambda m, x: m.fc2(m.fc1(m.c2(m.c1(x)).mean(2))), **layers), x, "traced.onnx")
    yield step(f"compare a.pt {edited('traced.onnx', 'bare.onnx', without_hints)} --strict", 0, "identical")
    for op, layer in [("Gemm", "fc"), ("Conv", "c")]:
        yield other(faulty("bare.onnx", op.lower(), x, crossed(op)), says=[f"{layer}2.weight where {layer}1.weight"])


@case
def exchanged_inputs():
    """Each input of a normalisation has its role, and the report names the node that reads the wrong tensor."""
    layers = {"bn": trained(nn.BatchNorm1d(4)), "ln": trained(nn.LayerNorm(4))}
    x = torch.randn(3, 4)
    export(Model(lambda m, x: m.ln(m.bn(x)), **layers), x, "traced.onnx")
    yield step("compare a.pt traced.onnx --strict", 0, "identical")
    for name in ("bn.bias", "bn.running_var", "ln.bias"):
        module = name[:2]
        bad = faulty("traced.onnx", name, x, exchanged(f"{module}.weight", name))
        yield other(bad, says=[f"node /{module}/.* reads {name} where {module}.weight belongs"])
    yield other(edited(bad, "bare.onnx", without_hints), codes=["different"])


@case
def bypassed_layer():
    """A node on which no output depends reads nothing. One that only a subgraph depends on does."""
    x = torch.randn(3, 6)
    export(two_layers(), x, "traced.onnx")

    def skip_first(graph):
        graph.node[2].input[0] = "x"

    def end_early(graph):
        graph.output[0].name = graph.node[1].output[0]

    def end_in_branch(graph):
        copy = helper.make_node("Identity", [graph.output[0].name], ["z"])
        branch = helper.make_graph([copy], "branch", [], [value("z", (3, 6))])
        graph.input.append(value("flag", (), TensorProto.BOOL))
        graph.node.append(helper.make_node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch))
        graph.output[0].name = "y"

    yield other(faulty("traced.onnx", "skipped", x, skip_first), says=["fc1.weight.* no node"])
    yield other(faulty("traced.onnx", "early", x, end_early), says=["fc2.weight.* no node"])
    yield step(f"compare a.pt {edited('traced.onnx', 'branch.onnx', end_in_branch)} --strict", 0, "identical")


@case
def bare_parameters():
    """Dynamo says how F.linear reads a parameter. Tracing says neither that nor which it is, and gets no verdict."""
    weights = {name: nn.Parameter(torch.randn(4, 4)) for name in ("wq", "wk")}
    model, x = Model(lambda m, x: linear(linear(x, m.wq).tanh(), m.wk), **weights), torch.randn(2, 3, 4)
    for path in ("dynamo.onnx", "traced.onnx"):
        export(model, x, path)
    yield same("dynamo.onnx", never_says=["values alone"])
    yield unplaced("traced.onnx", says=["which way round wq"])
    bad = faulty("dynamo.onnx", "turned", x, with_weight("MatMul", 0, lambda it: it.T))
    yield other(bad, entries={"wq": differs("transposed")})


@case
def separate_projections():
    """MultiheadAttention with narrower keys and values reads its three weights in order."""
    layer = trained(nn.MultiheadAttention(4, 2, kdim=2, vdim=2))
    model, x = Model(lambda m, x: m.mha(x, x[..., :2], x[..., 2:])[0], mha=layer), torch.randn(3, 2, 4)
    export(model, x, "traced.onnx")
    yield same("traced.onnx", never_says=["values alone"])
    layer.k_proj_weight, layer.v_proj_weight = layer.v_proj_weight, layer.k_proj_weight
    export(model, x, "swapped-traced.onnx")
    yield other("swapped-traced.onnx", entries={"mha.k_proj_weight": differs()})


@case
def changed_on_the_way():
    """A Cast that loses precision, and a bias that is added along the wrong axis."""
    x = torch.randn(2, 8, 8)
    export(attention(), x, "traced.onnx")

    def through(dtype):
        def edit(graph):
            node = nodes(graph, "MatMul")[0]
            weight, node.input[1] = node.input[1], "back"
            graph.node.insert(0, helper.make_node("Cast", ["there"], ["back"], to=TensorProto.FLOAT))
            graph.node.insert(0, helper.make_node("Cast", [weight], ["there"], to=dtype))

        return edit

    def like_a_half(graph):
        through(TensorProto.FLOAT16)(graph)
        graph.initializer.append(helper.make_tensor("val_9", TensorProto.FLOAT16, [], [0]))
        graph.node[0].CopyFrom(helper.make_node("CastLike", [graph.node[0].input[0], "val_9"], ["there"]))

    yield other(edited("traced.onnx", "like.onnx", like_a_half), says=["q.weight to f16"])
    yield same(edited("traced.onnx", "double.onnx", through(TensorProto.DOUBLE)))
    yield other(edited("traced.onnx", "half.onnx", through(TensorProto.FLOAT16)), says=["q.weight to f16"])
    yield step("compare a.pt half.onnx --allow-cast", 0, "close")
    whole = faulty("traced.onnx", "whole", x, through(TensorProto.INT32))
    yield step(f"compare a.pt {whole} --allow-cast", 1, "different", says=["q.weight to i32"])
    column = faulty("traced.onnx", "column", x, with_weight("Add", 0, lambda it: it[:, None], operand=0))
    yield other(column, says=["another axis"])


@case
def numbered_scalar():
    """A name that ends in a digit may be the author's."""
    model = Model(lambda m, x: m.fc(x) * m.scale1, fc=nn.Linear(3, 3), scale1=nn.Parameter(torch.tensor(3.0)))
    export(model, torch.randn(2, 3), "traced.onnx")
    torch.save(without(model.state_dict(), "scale1"), "less.pt")
    yield other("traced.onnx", "less.pt", entries={"scale1": EXTRA})


@case
def merged_output_projection():
    """The layers of a fresh TransformerEncoder are equal, and dynamo stores them once."""
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2)
    model, name = Model(lambda m, x: m.e(x), e=encoder), "e.layers.1.self_attn.out_proj.weight"
    export(model, torch.randn(2, 3, 4), "dynamo.onnx")
    torch.save(model.state_dict() | {name: nudged(model.state_dict()[name])}, "trained.pt")
    yield same("dynamo.onnx", entries={name: equivalent("tie")})
    yield other("dynamo.onnx", "trained.pt", entries={name: differs()})


@case
def initial_state():
    """The zeros with which an LSTMCell starts are the graph's own. Another state is not."""
    model, x = Model(lambda m, x: m.cell(x)[0], cell=nn.LSTMCell(3, 2)), torch.randn(4, 3)
    export(model, x, "traced.onnx")
    yield step("compare a.pt traced.onnx --strict", 0, "identical")
    state = torch.randn(4, 2)
    model.compute = lambda m, x: m.cell(x, (state, state))[0]
    export(model, x, "started-traced.onnx")
    yield other("started-traced.onnx", codes=["extra"])


@case
def fused_convolution():
    """ONNX Runtime fuses a folded convolution with its activation."""
    layers = nn.Sequential(nn.Conv2d(2, 2, 1), trained(nn.BatchNorm2d(2)), nn.ReLU())
    export(Model(lambda m, x: m.f(x), f=layers), torch.randn(1, 2, 3, 3), "traced.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "fused.onnx"
    onnxruntime.InferenceSession("traced.onnx", options)
    yield same("fused.onnx", entries={"f.0.weight": equivalent("fold")})
    yield other(edited("fused.onnx", "doubled.onnx", with_weight("FusedConv", 0, lambda it: it * 2)), codes=["scaled"])


@case
def halved_before_the_fold():
    """After .half(), the exporter folds rounded values in half precision."""
    layers = nn.Sequential(nn.Conv2d(4, 8, 1), trained(nn.BatchNorm2d(8)))
    export(Model(lambda m, x: m.f(x), f=layers).half(), torch.randn(1, 4, 2, 2).half(), "traced.onnx")
    yield other("traced.onnx", codes=["drift"])
    yield step("compare a.pt traced.onnx --allow-cast", 0, "close", says=["cast to f16 before"])
    bad = edited("traced.onnx", "scaled.onnx", with_weight("Conv", 0, lambda it: it * 1.02))
    yield step(f"compare a.pt {bad} --allow-cast", 1, "different", codes=["scaled"])
