"""ONNX exports against the checkpoints that they were made from."""

import shutil

import numpy as np
import torch
from onnx import helper, numpy_helper
from torch import nn
from transformers.pytorch_utils import Conv1D

from kit import EXTRA, IGNORED, MISSING, case, copy_of, differs, equivalent, nudged, prefixed, save_st, step, without
from onnx_kit import (
    Model,
    attention,
    crossed,
    edited,
    export,
    export_both,
    faulty,
    nodes,
    other,
    same,
    trained,
    two_layers,
    unplaced,
    with_attribute,
    with_weight,
    without_hints,
)


@case
def named_weights():
    """Weights saved under group prefixes, against both exporters; then one value changed."""
    layers = {"c1": nn.Conv1d(6, 8, 3), "c2": nn.Conv1d(8, 12, 3, dilation=2), "fc1": nn.Linear(12, 16)}
    model = Model(lambda m, x: m.fc2(m.fc1(m.c2(m.c1(x).relu()).mean(2)).relu()), **layers, fc2=nn.Linear(16, 4))
    save_st({("enc." if name[0] == "c" else "head.") + name: value for name, value in model.state_dict().items()})
    for path in export_both(model, torch.zeros(2, 6, 20)):
        yield same(path, "b.safetensors", counts={"compared": 8}, says=["parity"])
        yield step(f"check {path} --strict", 0, "sound")
    yield step("inspect traced.onnx", 0, "sound", says=[r"Inputs: x: f32 \[2, 6, 20\]"], prints=["fc1"])
    model.fc1.weight.data[3, 3] += 0.5
    export(model, torch.zeros(2, 6, 20), "bad.onnx")
    yield other("bad.onnx", "b.safetensors", entries={"head.fc1.weight": differs(first_index=[3, 3])})


@case
def unnamed_transposed_weights():
    """Anonymous MatMul weights are traced to their source; exchanged, rewired and untransposed ones are caught."""
    model, x = attention(), torch.randn(2, 5, 8)
    torch.save({"model": prefixed(model.state_dict(), "module."), "epoch": 3}, "nested.pt")
    for path in export_both(model, x):
        yield same(path, counts={"compared": 6, "missing": 0}, entries={"q.weight": equivalent("transpose")})
        yield same(path, "nested.pt", counts={"compared": 6})
        yield same("a.pt", path, counts={"compared": 6})
        bad = faulty(path, "untransposed", x, with_weight("MatMul", 0, np.transpose))
        yield other(bad, entries={"q.weight": differs("transposed")})
        yield other("a.pt", bad, codes=["transposed"])
        yield other(faulty(path, "rewired", x, crossed("MatMul")), codes=["swapped"])
        yield step(f"compare a.pt {bad} --ignore q.*", 0, "equivalent", entries={"q.weight": IGNORED})
    model.q.weight, model.k.weight = model.k.weight, model.q.weight
    for path in export_both(model, x, "swapped-"):
        yield other(path, entries={"q.weight": differs(), "k.weight": differs()})


@case
def without_scopes():
    """The bias beside a MatMul tells its weight."""
    model, x = attention(), torch.randn(2, 5, 8)
    export(model, x, "traced.onnx")
    yield same(edited("traced.onnx", "old.onnx", without_hints), never_says=["values alone"])
    yield other(faulty("old.onnx", "rewired", x, crossed("MatMul")), codes=["swapped"])


@case
def without_any_hint():
    """With neither scopes nor biases only values pair the weights, which leaves no verdict."""
    model, x = attention(bias=False), torch.randn(2, 5, 8)
    export(model, x, "plain-traced.onnx")
    yield unplaced(edited("plain-traced.onnx", "bare.onnx", without_hints))
    yield other(faulty("bare.onnx", "untransposed", x, with_weight("MatMul", 0, np.transpose)), codes=["transposed"])
    torch.save(prefixed(model.state_dict(), "encoder.attention."), "prefixed.pt")
    yield same("plain-traced.onnx", "prefixed.pt", never_says=["values alone"])


@case
def changed_gemm():
    """Every weight is stored unchanged, but a Gemm transposes it otherwise, scales it or reads another."""
    x = torch.randn(3, 6)
    for path in export_both(two_layers(), x):
        yield step(f"compare a.pt {path}", 0, "identical")
        flipped = faulty(path, "flipped", x, with_attribute("Gemm", 0, "transB", 0))
        yield other(flipped, entries={"fc1.weight": differs("transposed")}, says=["transB"])
        yield other(edited(flipped, f"bare-{flipped}", without_hints), codes=["transposed"])
        yield step(f"compare a.pt {flipped} --rename fc1.weight=fc1.weight", 0, "identical")
        yield other(faulty(path, "alpha", x, with_attribute("Gemm", 1, "alpha", 2.0)), says=["alpha = 2"])
        yield other(faulty(path, "beta", x, with_attribute("Gemm", 1, "beta", 0.0)), entries={"fc2.bias": differs()})
        yield other(faulty(path, "rewired", x, crossed("Gemm")), codes=["different"])
        turned = edited(flipped, f"turned-{path}", with_weight("Gemm", 0, np.transpose))
        yield same(turned, entries={"fc1.weight": equivalent("transpose")})


@case
def inputs_first():
    """GPT-2's Conv1D and a bare matrix are stored inputs first, also where they are square."""
    block = nn.Sequential(trained(Conv1D(12, 6)), trained(Conv1D(6, 12)), trained(Conv1D(6, 6)))
    model, x = Model(lambda m, x: m.block(x) @ m.w, block=block, w=nn.Parameter(torch.randn(6, 6))), torch.randn(3, 6)
    for path in export_both(model, x):
        yield step(f"compare a.pt {path}", 0, "identical")
        yield other(faulty(path, "flipped", x, with_attribute("Gemm", 2, "transB", 1)), codes=["transposed"])


@case
def folded_batch_norm():
    """Conv and BatchNorm folded into one; folded with stale statistics, or not at all, it is another model."""
    layers = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), trained(nn.BatchNorm2d(4, eps=1e-3)), nn.ReLU())
    model, x = Model(lambda m, x: m.f(x), f=layers), torch.randn(2, 3, 6, 6)
    for path in export_both(model, x):
        yield same(path, says=["epsilon 1e-3"], entries={"f.0.weight": equivalent("fold")}, counts={"compared": 2})
        yield same("a.pt", path, counts={"compared": 5})
        bad = faulty(path, "nudged", x, with_weight("Conv", 0, lambda w: w * np.float32(1.0001)))
        yield other(bad, codes=["drift"])
        yield other("a.pt", bad, entries={"f.0.weight": differs() | {"never_cause": "swapped"}})
        yield other(faulty(path, "shifted", x, with_weight("Conv", 0, lambda b: b + 1, operand=2)), codes=["different"])
    layers[1].reset_running_stats()
    for path in export_both(model, x, "stale-"):
        yield other(path, says=["every usual epsilon"])
    del layers[1]
    for path in export_both(model, x, "lost-"):
        yield other(path, entries={"f.1.running_var": MISSING})


@case
def other_folds():
    """Several BatchNorms, fresh or without parameters, after other layers, and two that changed places."""
    layers = nn.Sequential(
        *(nn.Conv1d(4, 4, 1), trained(nn.BatchNorm1d(4)), nn.Conv1d(4, 4, 1), trained(nn.BatchNorm1d(4))),
        *(nn.Conv1d(4, 4, 1, bias=False), nn.BatchNorm1d(4), nn.Conv1d(4, 4, 1, bias=False), nn.BatchNorm1d(4)),
        *(nn.ConvTranspose1d(4, 3, 2), trained(nn.BatchNorm1d(3, affine=False)), nn.Flatten()),
        *(nn.Linear(9, 5), trained(nn.BatchNorm1d(5))),
    )
    model, x = Model(lambda m, x: m.f(x), f=layers), torch.randn(2, 4, 2)
    for path in export_both(model, x):
        yield same(path)
        # Dynamo keeps a folded weight's name.
        yield (unplaced if "traced" in path else same)(edited(path, f"bare-{path}", without_hints))
    layers[1], layers[3] = layers[3], layers[1]
    for path in export_both(model, x, "swapped-"):
        yield other(path, codes=["different"])


@case
def batch_norm_of_another_name():
    """In a pre-activation block, conv1 is folded with bn2."""
    layers = {f"bn{n}": trained(nn.BatchNorm1d(4)) for n in (1, 2)} | {f"conv{n}": nn.Conv1d(4, 4, 1) for n in (1, 2)}
    model = Model(lambda m, x: m.conv2(m.bn2(m.conv1(m.bn1(x).relu())).relu()), **layers)
    yield from map(same, export_both(model, torch.randn(2, 4, 3)))


@case
def merged_and_dropped():
    """Equal tensors are stored once. A layer that is lost or added fails, although it equals another."""
    layers = {"fc": nn.Linear(6, 6), "ln1": nn.LayerNorm(6), "ln2": nn.LayerNorm(6)}
    nn.init.zeros_(layers["fc"].bias)
    model, x = Model(lambda m, x: m.ln2(m.fc(m.ln1(x))), **layers), torch.randn(2, 3, 6)
    state = model.state_dict()
    torch.save(state | {"ln2.weight": nudged(state["ln2.weight"])}, "trained.pt")
    torch.save(state | {"fc.bias": nudged(state["fc.bias"])}, "biased.pt")
    torch.save(state | {"fc2.weight": state["fc.weight"].clone(), "ln3.weight": torch.ones(6)}, "more.pt")
    for path in export_both(model, x):
        yield same(path, entries={"ln2.weight": equivalent("tie")})
        yield same("a.pt", path)
        yield same(edited(path, f"bare-{path}", without_hints))
        yield other(path, "trained.pt", entries={"ln2.weight": differs()})
        yield other(path, "biased.pt", codes=["zeroed"])
        yield other(path, "more.pt", entries={"fc2.weight": MISSING, "ln3.weight": MISSING})
        yield other(f"bare-{path}", "more.pt", entries={"fc2.weight": MISSING, "ln3.weight": MISSING})


@case
def tied_head():
    """A tied head, whether or not the checkpoint holds both names."""
    embed, head = nn.Embedding(20, 8), nn.Linear(8, 20, bias=False)
    head.weight = embed.weight
    model, x = Model(lambda m, x: m.lm_head(m.embed(x)), embed=embed, lm_head=head), torch.tensor([[1, 2, 3]])
    save_st(without(model.state_dict(), "lm_head.weight"))
    torch.save(model.state_dict() | {"lm_head.weight": torch.randn(20, 8)}, "untied.pt")
    for path in export_both(model, x):
        yield same(path)
        yield same(path, "b.safetensors")
        yield other(path, "untied.pt", codes=["unrelated"])
    yield other(
        faulty("traced.onnx", "head", x, with_weight("MatMul", 0, np.negative)), "b.safetensors", codes=["scaled"]
    )


@case
def cut_position_embeddings():
    """Constant folding keeps only the positions of the example, which is right only if the length is fixed."""
    model = Model(lambda m, x: m.fc(x + m.pos(torch.arange(5))), pos=nn.Embedding(16, 6), fc=nn.Linear(6, 2))
    torch.save(model.state_dict() | {"pos.weight": nudged(model.pos.weight)}, "changed.pt")

    def free_length(graph):
        graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"

    for path in export_both(model, torch.randn(2, 5, 6)):
        yield same(path, entries={"pos.weight": equivalent("split")}, says=["only 0..5 of the 16"])
        yield other(path, "changed.pt", entries={"pos.weight": differs()})
        yield other(edited(path, f"free-{path}", free_length), codes=["cropped"], says=["position embeddings"])
        yield step(f"compare a.pt free-{path} --ignore pos.weight", 0, "equivalent")


@case
def repeated_class_token():
    """With a fixed batch size, constant folding stores a class token once for each example."""
    token = nn.Parameter(torch.randn(1, 1, 4))
    model = Model(lambda m, x: m.fc(torch.cat([m.token.expand(3, -1, -1), x], 1)), token=token, fc=nn.Linear(4, 2))
    x = torch.randn(3, 2, 4)
    export(model, x, "dynamo.onnx")
    yield same("dynamo.onnx", entries={"token": equivalent("concat")})
    yield other(
        faulty(
            "dynamo.onnx", "last", x, with_weight("Concat", 0, lambda it: it * np.float32([[[1]], [[1]], [[2]]]), 0)
        ),
        entries={"token": differs()},
    )


@case
def graph_constants():
    """Masks, frequencies and index tables are the graph's own. A learned tensor is extra, however it is stored."""

    def compute(m, x):
        mask = torch.full((6, 6), -torch.inf).triu(1)
        frequencies = 1 / 100 ** (torch.arange(6) / 6)
        return (m.fc(x) * frequencies + mask).softmax(-1)[:, torch.tensor([2, 0, 1])] * 0.3 * m.gain

    model, x = Model(compute, fc=nn.Linear(6, 6), gain=nn.Parameter(torch.tensor(2.5))), torch.randn(6, 6)
    torch.save(without(model.state_dict(), "gain"), "no-gain.pt")
    torch.save(without(model.state_dict(), "fc.bias"), "no-bias.pt")

    def as_constant(values):
        def edit(graph):
            graph.node.insert(0, helper.make_node("Constant", [], ["c_1"], value=numpy_helper.from_array(values)))
            graph.initializer.remove(next(tensor for tensor in graph.initializer if tensor.name == "fc.bias"))
            nodes(graph, "Gemm")[0].input[2] = "c_1"

        return edit

    for path in export_both(model, x):
        yield step(f"compare a.pt {path} --strict", 0, "identical", counts={"compared": 3})
        yield step(f"check {path} --strict", 0, "sound")
        yield other(path, "no-gain.pt", entries={"gain": EXTRA})
        yield same(edited(path, f"moved-{path}", as_constant(model.fc.bias.detach().numpy())))
        yield other(f"moved-{path}", "no-bias.pt", entries={"c_1": EXTRA})
        ones = faulty(path, "ones", x, as_constant(np.float32([1, 0, 1, 1, 0, 0])))
        yield other(ones, "no-bias.pt", entries={"c_1": EXTRA})


@case
def reshaped_and_split():
    """GroupNorm and PReLU gain axes, and cross-attention cuts its packed weight in three."""
    layers = {"norm": trained(nn.GroupNorm(8, 8)), "act": trained(nn.PReLU(8))}
    layers["cross"] = nn.MultiheadAttention(8, 2, batch_first=True)
    nn.init.normal_(layers["cross"].in_proj_bias)
    model = Model(lambda m, x: m.act(m.norm(m.cross(x, x + 1, x * 2)[0])), **layers)
    x = torch.randn(2, 8, 8)
    yield from map(same, export_both(model, x))
    yield same("a.pt", "traced.onnx")
    yield other(faulty("traced.onnx", "rewired", x, crossed("MatMul")), says=["cross.in_proj_weight"])


@case
def recurrent_layers():
    """LSTM and GRU weights are proved through their repacking; gates left in PyTorch's order are caught."""
    layers = {"lstm": nn.LSTM(3, 2, 2, bidirectional=True), "gru": nn.GRU(4, 3)}
    model, x = Model(lambda m, x: m.gru(m.lstm(x)[0])[0], **layers), torch.randn(4, 1, 3)
    for path in export_both(model, x):
        yield same(path, counts={"compared": 9}, entries={"gru.weight_hh_l0": equivalent("permute")})
        yield same("a.pt", path, counts={"compared": 20})
        yield same(edited(path, f"bare-{path}", without_hints))
        yield other(
            faulty(path, "gates", x, with_weight("GRU", 0, lambda w: w[:, [3, 4, 5, 0, 1, 2, 6, 7, 8]])),
            codes=["reordered"],
        )
        bad = faulty(path, "reset", x, with_attribute("GRU", 0, "linear_before_reset", 0))
        yield other(bad, says=["linear_before_reset"])


@case
def half_precision():
    """A cast needs --allow-cast, after a transposition or a fold too."""
    layers = {"conv": nn.Conv1d(4, 4, 1), "bn": trained(nn.BatchNorm1d(4)), "fc": nn.Linear(3, 3)}
    model = Model(lambda m, x: m.fc(m.bn(m.conv(x))), **layers)
    export(model, torch.randn(2, 4, 3), "traced.onnx")

    def halve(graph):
        for tensor in graph.initializer:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))

    edited("traced.onnx", "half.onnx", halve)
    yield other("half.onnx", counts={"different": 4})
    yield step("compare a.pt half.onnx --allow-cast", 0, "close", counts={"compared": 4})


@case
def two_graphs():
    """ONNX against ONNX: the same graph, an edited one, and one from another exporter."""
    model, x = attention(), torch.randn(2, 5, 8)
    export_both(model, x)
    shutil.copy("dynamo.onnx", "renamed.onnx")
    yield step("compare traced.onnx renamed.onnx", 2, "error", says=["no output of one name", "--weights-only"])
    yield step("compare traced.onnx renamed.onnx --weights-only", 0, "equivalent", says=["graphs differ"])

    def name_output(graph):
        graph.node[-1].output[0] = graph.output[0].name = "y"

    for path in ("dynamo.onnx", "traced.onnx"):
        edited(path, path, name_output)
    yield step(f"compare traced.onnx {copy_of('traced.onnx')} --strict", 0, "identical", says=["same nodes"])
    for line in ("traced.onnx dynamo.onnx", "dynamo.onnx traced.onnx"):
        yield step(f"compare {line} --strict", 0, "close", says=["graphs differ", "were run"], counts={"compared": 6})
    axis = faulty("traced.onnx", "axis", x, with_attribute("Softmax", 0, "axis", 1))
    yield other(axis, "traced.onnx", says=["axis of node /Softmax"])
    yield step(f"compare traced.onnx {axis} --weights-only", 0, "equivalent", says=["graphs differ"])
    for code, bad in {
        "swapped": faulty("traced.onnx", "rewired", x, crossed("MatMul")),
        "transposed": faulty("traced.onnx", "untransposed", x, with_weight("MatMul", 0, np.transpose)),
    }.items():
        yield other(bad, "traced.onnx", codes=[code])
        yield other(bad, "dynamo.onnx", codes=[code])

    def open_batch(graph):
        graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"

    yield same(edited("traced.onnx", "dynamic.onnx", open_batch), "traced.onnx", says=["batch"])


@case
def changed_constant():
    """Between two graphs that are connected alike, the graph's own constants count too."""
    model, x = two_layers(), torch.randn(3, 6)
    for factor in (2, 3):
        model.compute = lambda m, x, factor=factor: m.fc2(m.fc1(x) * factor)
        export(model, x, f"traced-{factor}.onnx")
    yield other("traced-3.onnx", "traced-2.onnx", counts={"different": 1})


@case
def unused_weight():
    """A layer that was cut out of the graph leaves its weights behind."""
    x = torch.randn(3, 6)
    export(two_layers(), x, "traced.onnx")

    def bypass(graph):
        first, activation = graph.node[:2]
        activation.input[0] = first.input[0]
        graph.node.remove(first)

    yield other(faulty("traced.onnx", "cut", x, bypass), says=["no node .* reads"])
