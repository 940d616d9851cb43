"""Small files built to exhaust a reader. Each is refused at once, with no crash and no pass."""

import collections
import io
import pickle
import struct
import zipfile
from pathlib import Path

import numpy as np
import torch

from kit import (
    case,
    copy_of,
    refused,
    rezip,
    save_deflated,
    step,
    tensors,
)

STORAGE = object()


def refused_by_all(*files):
    for file in files:
        yield refused(f"compare {file} {copy_of(file)}", file)
        yield refused(f"check {file}", file)


def with_junk(path, opcodes):
    """A sound checkpoint, with one more item whose value the opcodes build."""

    def add_item(name, data):
        key = pickle.BINUNICODE + struct.pack("<I", 4) + b"junk"
        return data[:-1] + key + opcodes + pickle.SETITEM + pickle.STOP if name.endswith("data.pkl") else data

    torch.save(tensors(), path)
    rezip(path, add_item, zipfile.ZIP_DEFLATED)
    return path


def with_view(path, size, stride, offset=0, count=4):
    """A checkpoint with one view, true or not, of a storage that holds four f32 and claims `count`."""

    class View:
        def __reduce__(self):
            return torch._utils._rebuild_tensor_v2, (STORAGE, offset, size, stride, False, collections.OrderedDict())

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            return ("storage", torch.FloatStorage, "0", "cpu", count) if value is STORAGE else None

    forged = io.BytesIO()
    Pickler(forged, 2).dump({"w": View()})
    torch.save({"w": torch.randn(4)}, path)
    rezip(path, lambda name, data: forged.getvalue() if name.endswith("data.pkl") else data)
    return path


@case
def forgeries_are_readable():
    """Given honest values, the forgers of this area write sound files, so the other cases fail for their own reason."""
    for file in (with_junk("junk.pt", pickle.EMPTY_LIST), with_view("view.pt", (2, 2), (1, 2))):
        torch.load(file)
        yield step(f"compare {file} {copy_of(file)}", 0, "identical")


@case
def deep_nesting():
    """Lists and tuples half a million deep, which overflow the stack of a recursive reader or destructor."""
    depth = 500_000
    lists = with_junk("lists.pt", pickle.EMPTY_LIST * depth + pickle.APPEND * (depth - 1))
    tuples = with_junk("tuples.pt", pickle.NONE + pickle.TUPLE1 * depth)
    yield from refused_by_all(lists, tuples)
    yield refused("inspect lists.pt", codes=["limit"])


@case
def shared_references():
    """Sixty lists, each holding the one before it twice, describe 2^60 tensors."""
    value = torch.randn(2)
    for _ in range(60):
        value = [value, value]
    torch.save({"w": value}, "a.pt")
    yield from refused_by_all("a.pt")


@case
def shared_key():
    """One long key, used at each of several levels of shared dicts, describes gigabytes of names."""
    value, keys = torch.randn(2), ("a" * 50_000, "b" * 50_000)
    for _ in range(16):
        value = dict.fromkeys(keys, value)
    save_deflated(value, "a.pt")
    yield from refused_by_all("a.pt")


@case
def zero_strides():
    """One element expanded to a petabyte."""
    torch.save({"w": torch.ones(1).expand(2**24, 2**24)}, "a.pt")
    yield from refused_by_all("a.pt")


@case
def impossible_views():
    """Views that leave their storage, or whose sizes overflow."""
    yield from refused_by_all(
        with_view("past-the-end.pt", (4,), (1,), offset=1),
        with_view("negative-offset.pt", (2,), (1,), offset=-1),
        with_view("negative-stride.pt", (2,), (-1,)),
        with_view("negative-size.pt", (-1,), (1,)),
        with_view("size-wraps.pt", (2**32, 2**32), (0, 0)),
        with_view("stride-wraps.pt", (5,), (2**62,)),
        with_view("ranks-differ.pt", (2, 2), (1,)),
        with_view("huge-storage.pt", (2**40,), (1,), count=2**40),
    )


@case
def huge_counts():
    """Lengths that ask for exabytes, in a pickle, a legacy storage, a safetensors header and an .npy."""
    huge = struct.pack("<Q", 2**62)
    torch.save({"w": torch.ones(1)}, "legacy.pt", _use_new_zipfile_serialization=False)
    legacy = Path("legacy.pt").read_bytes()
    Path("legacy.pt").write_bytes(legacy[:-12] + huge + legacy[-4:])
    Path("header.safetensors").write_bytes(huge + b'{"w":{}}')
    with Path("shape.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2**31, 2**31)})
    yield from refused_by_all(
        with_junk("bytes.pt", pickle.BINBYTES8 + huge),
        with_junk("text.pt", pickle.BINUNICODE8 + huge),
        with_junk("integer.pt", pickle.LONG4 + struct.pack("<i", 2**31 - 1)),
        "legacy.pt",
        "header.safetensors",
        "shape.npy",
    )


@case
def senseless_pickles():
    """Opcodes that take from an empty stack, ask for what was never stored, or do not exist."""
    yield from refused_by_all(
        with_junk("underflow.pt", pickle.POP * 9),
        with_junk("no-mark.pt", pickle.TUPLE),
        with_junk("no-memo.pt", pickle.LONG_BINGET + b"\xff" * 4),
        with_junk("no-opcode.pt", b"\xff"),
    )


@case
def deep_json():
    """A safetensors header and an index of nothing but opening brackets."""
    header = b'{"w":' + b"[" * 20_000
    Path("a.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    Path("model.safetensors.index.json").write_bytes(b'{"weight_map":{},"metadata":' + b"[" * 20_000)
    yield from refused_by_all("a.safetensors", "model.safetensors.index.json")


@case
def deflate_bomb():
    """A pickle that inflates to fifty million opcodes, and a record that claims to inflate to a terabyte."""
    with_junk("opcodes.pt", (pickle.NONE + pickle.POP) * 25_000_000 + pickle.NONE)
    with_view("honest.pt", (2**38,), (1,), count=2**38)
    with zipfile.ZipFile("honest.pt") as honest, zipfile.ZipFile("record.pt", "w") as lying:
        for name in honest.namelist():
            lying.writestr(zipfile.ZipInfo(name), honest.read(name), zipfile.ZIP_DEFLATED)
        lying.getinfo("honest/data/0").file_size = 2**40
    Path("honest.pt").unlink()
    yield refused("compare opcodes.pt opcodes.pt", "opcodes.pt")
    yield from refused_by_all("record.pt")
