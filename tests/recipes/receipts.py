"""Receipts, fingerprints and `verify`. What needs a folder moved or a receipt edited is in tests/test_receipts.py."""

import hashlib
import shutil
from pathlib import Path

import gguf
import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from safetensors.torch import save_model
from torch import nn

import fingerprint
from kit import (
    PAIR,
    case,
    nudged,
    save_deflated,
    save_pair,
    save_shards,
    save_st,
    step,
    tensors,
    weights,
    without,
    write_json,
)


def receipt(line, *fingerprints, **expected):
    """A passing step that writes r.json, with these fingerprints for its models in order."""
    fields = {
        f"/predicate/models/{at}/fingerprint/{name}": value
        for at, hashes in enumerate(fingerprints)
        for name, value in ({"blake3": hashes} if isinstance(hashes, str) else hashes).items()
    }
    return step(f"{line} --receipt r.json", 0, writes={"r.json": fields | expected})


def holds(model="", **expected):
    return step(f"verify r.json {model}", 0, "sound", **expected)


def fails(model, *says):
    return step(f"verify r.json {model}", 1, "different", says=list(says))


@case
def lifecycle():
    """A receipt holds while the files do, and for the same weights in other files."""
    state = weights()
    save_pair(state, state)
    save_st(state | {"out.bias": nudged(state["out.bias"])}, "other.safetensors")
    save_st(without(state, "out.bias") | {"new": torch.ones(1)}, "renamed.safetensors")
    save_shards(state, "resharded", 2)
    np.savez("arrays.npz", **{name: value.numpy() for name, value in state.items()})
    expected = {
        "/_type": "https://in-toto.io/Statement/v1",
        "/subject/0/name": "b.safetensors",
        "/subject/0/digest/sha256": hashlib.sha256(Path("b.safetensors").read_bytes()).hexdigest(),
        "/predicate/models/0/files/0/sha256": hashlib.sha256(Path("a.pt").read_bytes()).hexdigest(),
        "/predicate/counts/identical": 11,
    }
    yield receipt(PAIR, *[fingerprint.of_tensors(state)] * 2, **expected)
    yield holds(prints=["still the model that passed"])
    for copy in ("resharded", "a.pt", "arrays.npz"):
        yield holds(f"{copy} --strict")
    yield fails("other.safetensors", r"changed: out\.bias\.")
    yield fails("renamed.safetensors", r"missing: out\.bias; extra: new")
    yield {"overwrite": "b.safetensors", "with": "other.safetensors"}
    yield fails("", r"b\.safetensors has changed")


@case
def not_passed():
    """A receipt of a check that failed, missed its gate or reached no verdict never verifies, and replaces a pass."""
    state = tensors()
    save_pair(state, state)
    save_st(tensors(), "other.safetensors")
    save_st({name: value.double() for name, value in state.items()}, "wide.safetensors")
    Path("cut.safetensors").write_bytes(Path("b.safetensors").read_bytes()[:-9])
    for line, exit, code in [
        ("compare a.pt other.safetensors", 1, "unrelated"),
        (f"{PAIR} --strict --ignore nothing", 1, "strict"),
        ("compare a.pt wide.safetensors --require identical", 1, "require"),
        ("check cut.safetensors", 1, "truncated"),
        ("compare a.pt absent.safetensors", 2, "not-found"),
    ]:
        yield receipt(PAIR)
        yield step(f"{line} --receipt r.json", exit, writes={"r.json": {"/predicate/passed": False}}, codes=[code])
        yield fails("", "did not pass")
        yield fails(line.split()[2 if line.startswith("compare") else 1], "did not pass")


@case
def never_over_a_model():
    """A receipt replaces nothing but a receipt, and takes no name that a loader seeks."""
    state = tensors()
    save_pair(state, state)
    write_json("notes.json", {"mine": True})
    for path, reason in {"b.safetensors": "is also an input", "notes.json": "is not a receipt"}.items():
        yield step(f"{PAIR} --receipt {path}", 2, "error", says=[reason], keeps=[path])
    for path in ("config.json", "model.safetensors", "absent/r.json"):
        yield step(f"{PAIR} --receipt {path}", 2, "error", says=["cannot be written"], never_creates=[path])
    yield step(PAIR, 0, "identical")
    codes = {"b.safetensors": "bad-receipt", "notes.json": "bad-receipt", ".": "usage", "absent.json": "not-found"}
    for path, code in codes.items():
        yield step(f"verify {path}", 2, "error", codes=[code])


@case
def layouts():
    """Dtypes, strides, compression and odd shapes give the fingerprint of the plain row-major values."""
    state = {name: torch.randn(3, 5).mul(4).to(dtype) for dtype, name in fingerprint.DTYPES.items()}
    state |= {"turned": torch.randn(2, 3, 4).permute(2, 0, 1), "stepped": torch.randn(9)[1::3], "é": torch.tensor(-0.0)}
    state |= {"Z": torch.zeros(0, 3), "repeated": torch.randn(2, 1).expand(2, 3)}
    save_pair(state, state)
    yield receipt(PAIR, *[fingerprint.of_tensors(state)] * 2)
    save_st(state | {"é": torch.tensor(0.0)}, "zero.safetensors")
    save_st(state | {"f32": state["f32"].reshape(5, 3)}, "shape.safetensors")
    save_st(state | {"i32": state["i32"].view(torch.float32)}, "dtype.safetensors")
    yield from (fails("zero.safetensors", "é"), fails("shape.safetensors", "f32"), fails("dtype.safetensors", "i32"))

    large = {"w": (torch.arange(1500 * 1601) % 251).float().reshape(1500, 1601).T}
    save_deflated(large, "large.pt")
    yield receipt("check large.pt", fingerprint.of_tensors(large))
    dense = {"w": torch.eye(4)}
    torch.save({"w": dense["w"].to_sparse()}, "sparse.pt")
    yield receipt("check sparse.pt", fingerprint.of_tensors(dense))
    pairs = torch.tensor([[0x21, 0xF3]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_st({"w": pairs}, "f4.safetensors")
    codes = {"w": torch.tensor([[1, 2, 3, 15]], dtype=torch.uint8)}
    yield receipt("check f4.safetensors", fingerprint.of_tensors(codes, "f4_e2m1"))
    for name in ("one.npy", "two.npy"):
        np.save(name, np.asfortranarray(state["f32"].numpy().astype(">f4")))
    yield receipt("check one.npy", fingerprint.of_tensors({"": state["f32"]}))
    yield holds("two.npy")


@case
def nested():
    """The part that was checked is what counts; a checkpoint compared whole counts with its plain values."""
    state, values = tensors(), {"step": 7, "lr": 0.1, "name": "run", "done": False, "best": None}
    torch.save({"model": state, **values}, "a.pt")
    torch.save({"model": state, **values, "step": 8}, "later.pt")
    torch.save({"model": state, "decoder": tensors("other.weight")}, "more.pt")
    save_st(state)
    flat = fingerprint.of_tensors(state)
    yield receipt(PAIR, flat, flat, **{"/predicate/models/0/key": "model"})
    yield holds("a.pt", says=["under `model`"])
    yield fails("more.pt", r"other\.weight")
    yield receipt("compare b.safetensors a.pt", flat, flat)
    yield holds("b.safetensors")
    whole = fingerprint.of_tensors({f"model.{name}": value for name, value in state.items()})
    yield receipt("check a.pt", {"blake3": whole, "values": fingerprint.of_values(values)})
    yield holds("a.pt")
    yield fails("later.pt", "values beside the tensors")


@case
def ties():
    """A tie counts under both names, whether it is stored, declared or left to the config."""
    model = nn.ModuleDict({"embed_tokens": nn.Embedding(5, 3), "lm_head": nn.Linear(3, 5, bias=False)})
    model.lm_head.weight = model.embed_tokens.weight
    state = model.state_dict()
    torch.save(state, "a.pt")
    save_model(model, "b.safetensors")
    save_st(without(state, "lm_head.weight"), "lost.safetensors")
    yield receipt(PAIR, *[fingerprint.of_tensors(state)] * 2)
    yield holds("a.pt")
    yield fails("lost.safetensors", r"missing: lm_head\.weight")

    untied = state | {"lm_head.weight": nudged(state["lm_head.weight"])}
    for folder, held in [("both", state), ("one", without(state, "lm_head.weight")), ("untied", untied)]:
        save_st(held, f"{folder}/model.safetensors")
        write_json(f"{folder}/config.json", {"tie_word_embeddings": True})
    for checked, copy in [("both", "one"), ("one", "both")]:
        yield receipt(f"check {checked}")
        yield holds(copy)
        yield fails("untied", r"lm_head\.weight")


@case
def unread():
    """A tensor that was ignored and cannot be read leaves the files to verify, but no fingerprint."""
    state = tensors()
    torch.save(state | {"meta": torch.empty(2, device="meta")}, "a.pt")
    save_st(state)
    yield receipt("compare b.safetensors a.pt --ignore meta", **{"/predicate/models/1/fingerprint": None})
    yield holds()
    yield step("verify r.json b.safetensors", 2, "error", says=["no fingerprint"])
    yield receipt(f"{PAIR} --ignore meta")
    yield step("verify r.json a.pt", 2, "error", says=["meta cannot be read"])


@case
def rules_in_force():
    """The options and the rules themselves are recorded."""
    state = tensors("old.weight skipped")
    save_pair(state, {"new.weight": state["old.weight"]})
    write_json("names.json", {"old.weight": "new.weight"})
    rules = 'version = 1\n\n[[rule]]\nsource = "old.weight"\nexport = "new.weight"\n'
    options = {"rules": rules, "ignore": ["skipped"], "atol": 0.5, "strict": True, "require": "equivalent"}
    line = f"{PAIR} --rules names.json --ignore skipped --atol 0.5 --strict --require equivalent"
    yield receipt(line, **{f"/predicate/options/{name}": value for name, value in options.items()})
    yield holds()


def small_graph(weight, alpha):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["product"]),
        helper.make_node("Constant", [], ["one"], value=numpy_helper.from_array(np.ones(1, np.float32))),
        helper.make_node("Add", ["product", "one"], ["sum"]),
        helper.make_node("LeakyRelu", ["sum"], ["y"], alpha=alpha),
    ]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 4]) for name in "xy")
    graph = helper.make_graph(nodes, "small", [x], [y], [numpy_helper.from_array(weight.numpy(), "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


@case
def graphs():
    """An ONNX model is its weights and its graph, wherever the weights are stored."""
    weight = torch.randn(4, 4)
    onnx.save(small_graph(weight, 0.1), "inline.onnx")
    onnx.save(small_graph(weight, 0.2), "steeper.onnx")
    for name, held in [("outside", weight), ("other", nudged(weight))]:
        external = {"save_as_external_data": True, "location": f"{name}.data", "size_threshold": 0}
        onnx.save(small_graph(held, 0.1), f"{name}.onnx", **external)
    expected = {
        "blake3": fingerprint.of_tensors({"w": weight, "one": torch.ones(1)}),
        "graph": fingerprint.of_graph(small_graph(weight, 0.1)),
    }
    line = "parity inline.onnx outside.onnx --engine embedded"
    yield receipt(line, expected, expected, **{"/subject/0/name": "outside.data"})
    yield from (holds(), holds("inline.onnx"), fails("steeper.onnx", "graph"), fails("other.onnx", "changed: w"))
    yield {"overwrite": "outside.data", "with": "other.data"}
    yield fails("", r"outside\.data has changed")


@case
def quantised_blocks():
    """A GGUF model is its decoded values and its keys, however it is split."""
    kind = gguf.GGMLQuantizationType.Q8_0
    packed = {name: gguf.quantize(value.numpy(), kind) for name, value in tensors("a b", (2, 32)).items()}
    for name, base, most in [("one", 1.5, 0), ("split", 1.5, 1), ("other", 2.5, 0)]:
        writer = gguf.GGUFWriter(f"{name}.gguf", "tiny", split_max_tensors=most)
        writer.add_float32("tiny.base", base)
        writer.add_array("tiny.words", ["x", "y"])
        for tensor, blocks in packed.items():
            writer.add_tensor(tensor, blocks, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    decoded = {name: torch.tensor(gguf.dequantize(blocks, kind)) for name, blocks in packed.items()}
    keys = {"general.architecture": "tiny", "tiny.base": 1.5, "tiny.words": ["x", "y"]}
    expected = {"blake3": fingerprint.of_tensors(decoded), "metadata": fingerprint.of_metadata(keys)}
    yield receipt("check one.gguf", expected)
    yield from (holds("split-00001-of-00002.gguf"), fails("other.gguf", "GGUF settings"))


@case
def all_files():
    """A receipt inside a folder is not one of the files that --all-files compares."""
    save_st(tensors(), "a/model.safetensors")
    write_json("a/trainer_state.json", {"global_step": 3})
    for folder in ("b", "later"):
        shutil.copytree("a", folder)
    write_json("later/trainer_state.json", {"global_step": 4})
    yield from [step("compare a b --all-files --receipt b/r.json", 0, "identical")] * 2
    for copy in ("", "a", "b"):
        yield step(f"verify b/r.json {copy} --strict", 0, "sound")
    yield step("verify b/r.json later", 1, "different", codes=["values"])
