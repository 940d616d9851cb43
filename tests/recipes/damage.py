"""Damaged files and faulty weights, as `compare` and `check` report them."""

import json
import struct
import zipfile
from pathlib import Path

import torch

from kit import (
    PAIR,
    case,
    copy_of,
    prefixed,
    refused,
    rezip,
    save_deflated,
    save_pair,
    save_st,
    step,
    tensors,
    weights,
)


def write_safetensors(path, entries, data):
    """Write a header by hand. `entries` is a list of (name, dtype, shape, begin, end), so names may repeat."""
    fields = (
        f"{json.dumps(name)}:{json.dumps({'dtype': dtype, 'shape': shape, 'data_offsets': offsets})}"
        for name, dtype, shape, *offsets in entries
    )
    header = ("{" + ",".join(fields) + "}").encode()
    Path(path).write_bytes(struct.pack("<Q", len(header)) + header + data)


@case
def damaged_files():
    """Cut-off files and a lost storage are broken, and the message says where."""
    state = weights()
    save_pair(state, state)
    Path("cut.safetensors").write_bytes(Path("b.safetensors").read_bytes()[:-100])
    Path("cut.pt").write_bytes(Path("a.pt").read_bytes()[:-900])
    torch.save(state, "lost.pt")
    rezip("lost.pt", lambda name, data: None if name.endswith("/data/0") else data)
    yield step("compare a.pt cut.safetensors", 1, "broken", says=["cut.safetensors", "truncated"])
    yield step("compare cut.pt b.safetensors", 1, "broken", says=["cut.pt", "truncated"])
    yield step("compare lost.pt b.safetensors", 1, "broken", says=["embed.weight"])


@case
def not_a_model():
    """What a failed download leaves behind is named for what it is."""
    torch.save(weights(), "a.pt")
    Path("pointer.bin").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4096\n")
    Path("page.bin").write_text("<!DOCTYPE html>\n<html><body>Sign in</body></html>\n")
    Path("empty.bin").touch()
    yield step("compare a.pt pointer.bin", [1, 2], says=["LFS"])
    yield step("compare a.pt page.bin", [1, 2], says=["HTML"])
    yield step("compare a.pt empty.bin", [1, 2], says=["is empty"])


@case
def cut_anywhere():
    """Each container, cut in its header, in its middle and by its last byte. Two copies of it are still broken."""
    state = tensors()
    save_pair(state, state)
    torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False)
    for whole in map(Path, ("a.pt", "legacy.pt", "b.safetensors")):
        data = whole.read_bytes()
        for place, length in {"head": 40, "middle": len(data) // 2, "end": len(data) - 1}.items():
            cut = f"{place}-{whole}"
            Path(cut).write_bytes(data[:length])
            yield step(f"compare {cut} {cut}", 1, "broken", says=[cut])
            yield step(f"check {cut}", 1, "broken", says=[cut])


@case
def short_storage():
    """A record holds fewer bytes than its tensor needs, stored or deflated. The next record's are not read instead."""
    state = tensors()
    save_st(state)
    for file, compression in {"stored.pt": zipfile.ZIP_STORED, "deflated.pt": zipfile.ZIP_DEFLATED}.items():
        torch.save(state, file)
        rezip(file, lambda name, data: data[:-4] if name.endswith("/data/1") else data, compression)
        yield step(f"compare {file} b.safetensors", 1, "broken", says=["fc2.weight"])
        yield step(f"check {file}", 1, "broken", says=["fc2.weight"])


@case
def inconsistent_safetensors():
    """Headers that contradict the data, or give one name twice."""
    files = {
        "twice": ([("w", "F32", [2], 0, 8), ("w", "F32", [2], 0, 8)], 8),
        "overlap": ([("v", "F32", [2], 0, 8), ("w", "F32", [2], 4, 12)], 12),
        "hole": ([("v", "F32", [1], 0, 4), ("w", "F32", [1], 8, 12)], 12),
        "trailing": ([("w", "F32", [2], 0, 8)], 12),
        "shape": ([("w", "F32", [3], 0, 8)], 8),
        "backwards": ([("w", "F32", [2], 8, 0)], 8),
    }
    write_safetensors("unpadded.safetensors", [("w", "F32", [2], 0, 8)], bytes(range(8)))
    yield step("check unpadded.safetensors", 0, "sound")
    for name, (entries, length) in files.items():
        file = f"{name}.safetensors"
        write_safetensors(file, entries, bytes(range(length)))
        yield step(f"check {file}", 1, "broken", says=[file])
        yield step(f"compare {file} {file}", 1, "broken", says=[file])


@case
def unknown_dtype():
    """A dtype from a later safetensors gives no verdict."""
    write_safetensors("a.safetensors", [("v", "F32", [1], 0, 4), ("w", "F7_E3M3", [8], 4, 11)], bytes(11))
    yield refused(f"compare a.safetensors {copy_of('a.safetensors')}", "F7_E3M3")


@case
def other_archives():
    """A zip or a text that is no model is refused by name."""
    with zipfile.ZipFile("photos.pt", "w") as archive:
        archive.writestr(zipfile.ZipInfo("photos/list.txt"), "none")
    Path("notes.safetensors").write_text("Download the weights from the project's page.\n")
    for file in ("photos.pt", "notes.safetensors"):
        for command in (f"compare {file}", "check", "inspect"):
            yield refused(f"{command} {file}", file)


@case
def broken_comes_first():
    """A damaged side outranks a difference."""
    state = tensors()
    save_pair(state, state | tensors("fc1.weight"))
    rezip("a.pt", lambda name, data: None if name.endswith("/data/2") else data)
    yield step(PAIR, 1, "broken", says=["fc3.weight"])


@case
def bit_rot():
    """One byte changed after saving: torch.load accepts it, the zip checksum does not."""
    state = weights()
    torch.save(state, "a.pt")
    data = bytearray(Path("a.pt").read_bytes())
    data[data.index(state["out.weight"].numpy().tobytes()) + 9] ^= 4
    Path("a.pt").write_bytes(data)
    yield step("check a.pt", 1, "broken", says=["out.weight", "checksum|CRC"])


@case
def checksums():
    """Checksums that were switched off are no fault. A failed one is named beside a tensor that differs."""
    state = tensors()
    save_pair(state, state)
    save_deflated(state, "deflated.pt")
    torch.serialization.set_crc32_options(False)
    torch.save(state, "off.pt")
    torch.serialization.set_crc32_options(True)
    data = bytearray(Path("a.pt").read_bytes())
    data[data.index(state["fc2.weight"].numpy().tobytes())] ^= 1
    Path("rotten.pt").write_bytes(data)
    for file in ("a.pt", "deflated.pt", "off.pt"):
        yield step(f"check {file}", 0, "sound")
    yield step("compare rotten.pt b.safetensors", 1, ["broken", "different"], says=["checksum|CRC"])


@case
def weights_without_values():
    """Meta tensors, ZeRO-3 placeholders and NaN weights; an empty buffer or a -inf mask is fine."""
    state = weights()
    torch.save(state | {"out.weight": torch.empty(6, 8, device="meta")}, "meta.pt")
    save_st(state | {"out.weight": torch.empty(0), "embed.weight": torch.empty(0)}, "zero3.safetensors")
    save_st(state | {"out.weight": torch.full((6, 8), float("nan"))}, "nan.safetensors")
    save_st(state | {"placeholder": torch.empty(0), "attn.mask": torch.tensor([0, float("-inf")])}, "fine.safetensors")
    for name in ("meta.pt", "zero3.safetensors", "nan.safetensors"):
        yield step(f"check {name}", 1, "broken", says=["out.weight"])
    yield step("check fine.safetensors", 0, "sound")


@case
def meta_tensors_never_pass():
    """Two tensors without values are not known to be equal."""
    torch.save(tensors() | {"out.weight": torch.empty(3, 4, device="meta")}, "a.pt")
    yield refused(f"compare a.pt {copy_of('a.pt')}", "out.weight")


@case
def one_nan_in_each_dtype():
    """A single NaN is found in every float type, in the last element."""
    for name in ("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2fnuz"):
        values = torch.randn(9, 15)
        values[-1, -1] = torch.nan
        save_st({"fc.weight": values.to(getattr(torch, name))}, f"{name}.safetensors")
        yield step(f"check {name}.safetensors", 1, "broken", says=["fc.weight", "NaN"])


@case
def warnings_of_check():
    """All-zero matrices and wrapper prefixes are warnings, infinity is an error, a zero bias or NaN loss nothing."""
    state = tensors()
    suspects = {
        ("fc2.weight", "zeros"): state | {"fc2.weight": torch.zeros(16, 16)},
        ("_orig_mod", "wrapper"): prefixed(state, "_orig_mod."),
    }
    for n, ((culprit, code), suspect) in enumerate(suspects.items()):
        save_st(suspect, f"{n}.safetensors")
        yield step(f"check {n}.safetensors", 0, "sound", says=[culprit])
        yield step(f"check {n}.safetensors --strict", 1, "sound", passed=False, codes=["strict", code])
    save_st(state | {"fc1.weight": state["fc1.weight"].index_fill(0, torch.tensor(1), torch.inf)}, "inf.safetensors")
    yield step("check inf.safetensors", 1, "broken", says=["fc1.weight: holds infinity"])
    torch.save({"model": state | {"fc1.bias": torch.zeros(3)}, "best_loss": float("nan")}, "ordinary.pt")
    yield step("check ordinary.pt --strict", 0, "sound")
