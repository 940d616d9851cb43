"""ggml's block types, written by llama.cpp's own quantisers. LIBGGML must name its libggml-base.so."""

import os
import sys
from pathlib import Path

import gguf
import numpy as np
import torch

from kit import case, copy_of, differs, save_st, step

sys.path.append(str(Path(__file__).resolve().parents[2] / "tools"))
import ggml

LIBRARY = ggml.Ggml(Path(os.environ["LIBGGML"]))
FLAG = "--allow-quantized"
WEIGHTED = [kind for kind in ggml.TYPES if kind not in ggml.IGNORES_IMPORTANCE]
# NVFP4 relies on a scale for the whole tensor to bring weights to about this size.
SIZE = 0.5


def rows(count=3, width=256):
    return (torch.randn(count, width) * SIZE).bfloat16().float().numpy()


def heavy_tailed(count=3, width=256):
    return (torch.distributions.StudentT(3.0).sample((count, width)) * SIZE).bfloat16().float().numpy()


def packed(kind, values, importance=None):
    if kind in ggml.NEEDS_IMPORTANCE and importance is None:
        importance = np.ones(values.shape[-1], np.float32)
    return kind, LIBRARY.quantize(kind, values, importance)


def save_source(tensors, path="a.safetensors"):
    save_st({name: torch.from_numpy(values).bfloat16() for name, values in tensors.items()}, path)


def of_every_type(source, path, change=lambda kind, values: values):
    ggml.write_gguf(path, {kind: packed(kind, change(kind, source[kind].copy())) for kind in source})
    return f"compare a.safetensors {path} {FLAG}"


def all_differ(line, source, **entry):
    entries = {name: {"status": "different", "never_cause": "quantized", **entry} for name in source}
    return step(line, 1, "different", counts={"different": len(source)}, entries=entries)


@case
def decoding():
    """Every type decodes to the values that the gguf package gives, or that ggml gives where the package has none."""
    tensors, decoded = {}, {}
    for kind in ggml.TYPES:
        values = heavy_tailed(2)
        tensors[kind] = packed(kind, values)
        try:
            decoded[kind] = gguf.dequantize(tensors[kind][1], gguf.GGMLQuantizationType[kind])
        except NotImplementedError:
            decoded[kind] = LIBRARY.round_trip(kind, values)
    ggml.write_gguf("b.gguf", tensors)
    save_st({kind: torch.from_numpy(values) for kind, values in decoded.items()}, "a.safetensors")
    yield step("compare a.safetensors b.gguf", 0, "equivalent", counts={"equivalent": len(tensors)})
    yield step(f"compare b.gguf {copy_of('b.gguf')}", 0, "identical")


@case
def every_type():
    """Honest blocks pass, but only with the flag. One bad row or block does not, nor does a wrong scale."""
    source = {kind: rows() for kind in ggml.TYPES}
    save_source(source)
    honest = of_every_type(source, "honest.gguf")
    yield step(honest, 0, "close", counts={"close": len(source)}, says=["below a type's own noise"])
    for flags in ("", "--allow-cast"):
        entries = {kind: differs("quantized") for kind in source}
        yield step(f"compare a.safetensors honest.gguf {flags}", 1, "different", entries=entries, says=[FLAG])

    def wipe_row(kind, values):
        values[1] = 0
        return values

    def wipe_block(kind, values):
        values[2, : ggml.block_length(kind)] = 0
        return values

    def shuffle_block(kind, values):
        block = values[2, : ggml.block_length(kind)]
        block[:] = block[torch.randperm(len(block)).numpy()]
        return values

    yield all_differ(of_every_type(source, "row.gguf", wipe_row), source, cause="zeroed")
    yield all_differ(of_every_type(source, "block.gguf", wipe_block), source)
    yield all_differ(of_every_type(source, "shuffled.gguf", shuffle_block), source)
    yield all_differ(of_every_type(source, "doubled.gguf", lambda _, values: values * 2), source)
    yield all_differ(of_every_type(source, "reordered.gguf", lambda _, values: values[[0, 2, 1]]), source)


@case
def importance():
    """An uneven importance matrix makes blocks worse. Legacy types get that room only if the file says it had one."""
    values = heavy_tailed(8)
    weights = (torch.randn(256) * 3).exp().numpy()
    save_source(dict.fromkeys(WEIGHTED, values))
    tensors = {kind: packed(kind, values, weights) for kind in WEIGHTED}
    ggml.write_gguf("stated.gguf", tensors, is_weighted=True)
    ggml.write_gguf("unstated.gguf", tensors)
    yield step(f"compare a.safetensors stated.gguf {FLAG}", 0, "close")
    entries = {kind: {"status": "close"} for kind in ggml.K_TYPES + ggml.CODEBOOKS} | {"Q4_0": differs()}
    yield step(f"compare a.safetensors unstated.gguf {FLAG}", 1, "different", entries=entries)
    for _, stored in tensors.values():
        stored[5] = 0
    ggml.write_gguf("wiped.gguf", tensors, is_weighted=True)
    yield all_differ(f"compare a.safetensors wiped.gguf {FLAG}", WEIGHTED)


@case
def unusual_blocks():
    """Zeros, constants, one outlier and values too small for an f16 scale are no fault. A NaN is."""
    values = rows(6)
    values[0], values[1], values[2, 7], values[3], values[4] = 0, 0.375, 200, values[3] * 2**-24, abs(values[4]) + 4
    values = torch.from_numpy(values).bfloat16().float().numpy()
    source = {kind: values for kind in ggml.TYPES if kind not in ggml.CODEBOOKS}
    save_source(source)
    yield step(of_every_type(source, "b.gguf"), 0, "close")
    _, stored = packed("Q8_0", values)
    stored[5, :2] = np.float16("nan").reshape(1).view(np.uint8)
    ggml.write_gguf("nan.gguf", {"Q8_0": ("Q8_0", stored)})
    line = f"compare a.safetensors nan.gguf {FLAG} --allow-missing *"
    yield step(line, 1, "different", entries={"Q8_0": differs("non-finite")})


@case
def causes():
    """What went wrong is named through the noise, and a small change of the whole tensor shows in its mean."""
    source = {name: rows(16) for name in ("first", "second", "scaled", "noisy", "good")} | {"turned": rows(32, 32)}
    save_source(source)
    export = source | {
        "first": source["second"],
        "second": source["first"],
        "scaled": source["scaled"] * 1.03,
        "noisy": source["noisy"] + rows(16) * 0.1,
    }
    tensors = {name: packed("Q4_K", values) for name, values in export.items() if name != "turned"}
    ggml.write_gguf("b.gguf", tensors | {"turned": packed("Q8_0", source["turned"].T)})
    found = {"first": "swapped", "second": "swapped", "scaled": "scaled", "noisy": "drift", "turned": "transposed"}
    entries = {name: differs(cause) for name, cause in found.items()} | {"good": {"status": "close"}}
    error = LIBRARY.round_trip("Q4_K", source["good"]) - source["good"]
    decibels = 20 * np.log10(np.linalg.norm(source["good"]) / np.linalg.norm(error))
    prints = [rf"Q4_K +{decibels:.1f} dB +good"]
    yield step(f"compare a.safetensors b.gguf {FLAG}", 1, "different", entries=entries, prints=prints)


@case
def casts_beside():
    """The flag covers the F16 tensors of a quantised file, and no cast in a file without quantised ones."""
    source = {"matrix": torch.randn(4, 32), "half": torch.randn(4, 32)}
    save_st(source, "a.safetensors")
    half = {"half": ("F16", source["half"].half().numpy())}
    ggml.write_gguf("mixed.gguf", half | {"matrix": packed("Q8_0", source["matrix"].half().float().numpy())})
    ggml.write_gguf("halves.gguf", half | {"matrix": ("F16", source["matrix"].half().numpy())})
    yield step(f"compare a.safetensors mixed.gguf {FLAG}", 0, "close", counts={"close": 2})
    yield step(f"compare a.safetensors halves.gguf {FLAG}", 1, "different", entries={"half": differs("rounded")})
