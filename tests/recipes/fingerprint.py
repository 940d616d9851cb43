"""The fingerprint of docs/receipts.md, written from that page: the source of the values that the cases expect."""

import struct

import torch
from blake3 import blake3
from onnx import AttributeProto, helper, numpy_helper

DTYPES = {
    torch.bool: "bool",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "f8_e4m3fn",
    torch.float8_e5m2: "f8_e5m2",
    torch.complex64: "c64",
}


def number(value):
    return struct.pack("<q", value)


def text(value):
    data = value.encode() if isinstance(value, str) else value
    return number(len(data)) + data


def listed(items):
    items = list(items)
    return number(len(items)) + b"".join(items)


def tensor(value, dtype=None):
    elements = value.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if value.numel() else b""
    return text(dtype or DTYPES[value.dtype]) + listed(map(number, value.shape)) + blake3(elements).digest()


def plain(value):
    match value:
        case None:
            return text("none")
        case bool():
            return text("bool") + number(value)
        case int():
            return text("int") + text(str(value))
        case float():
            return text("float") + struct.pack("<d", value)
        case list():
            return text("list") + listed(map(plain, value))
    return text(type(value).__name__) + text(value)


def of_names(title, named, encode):
    entries = (text(name) + encode(named[name]) for name in sorted(named, key=str.encode))
    return blake3(text(f"samemodel {title} v1") + listed(entries)).hexdigest()


def of_tensors(state, dtype=None):
    return of_names("fingerprint", state, lambda value: tensor(value, dtype))


def of_values(values):
    return of_names("values", values, plain)


def of_metadata(keys):
    return of_names("metadata", keys, plain)


def of_graph(model):
    """For a model without subgraphs or functions."""

    def array(proto):
        return torch.tensor(numpy_helper.to_array(proto))

    def declaration(value):
        dtype = torch.tensor(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type).type(0)).dtype
        sizes = (dim.dim_value if dim.HasField("dim_value") else -1 for dim in value.type.tensor_type.shape.dim)
        return text(value.name) + text(DTYPES[dtype]) + listed(map(number, sizes))

    def attribute(it):
        kind = AttributeProto.AttributeType.Name(it.type).lower()
        content = {
            "int": lambda: number(it.i),
            "ints": lambda: listed(map(number, it.ints)),
            "float": lambda: struct.pack("<f4x", it.f),
            "string": lambda: text(it.s),
            "tensor": lambda: tensor(array(it.t)),
        }
        return text(it.name) + text(kind) + content[kind]()

    def node(it):
        wiring = listed(map(text, it.input)) + listed(map(text, it.output))
        attributes = sorted(it.attribute, key=lambda it: it.name)
        return text(it.domain) + text(it.op_type) + wiring + listed(map(attribute, attributes))

    graph, opsets = model.graph, sorted((it.domain, it.version) for it in model.opset_import)
    parts = [
        (text(domain) + number(version) for domain, version in opsets),
        map(declaration, graph.input),
        map(declaration, graph.output),
        map(text, sorted(it.name for it in graph.initializer)),
        map(node, graph.node),
        [],
    ]
    return blake3(text("samemodel graph v1") + b"".join(map(listed, parts))).hexdigest()
