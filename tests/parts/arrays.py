"""Models of some megabytes, which is what it takes for a tensor to be cut between parts."""

import json
import struct

import numpy as np

DTYPES = {"float32": "F32", "float16": "F16"}


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)


def lopsided():
    """Its embedding is nine tenths of it."""
    layers = {f"layers.{n}.weight": noise(256, 256, seed=n) for n in range(4)}
    return {"first.bias": noise(7), "embed_tokens.weight": noise(2300, 1000)} | layers


def save(path, tensors, **metadata):
    header, end = {"__metadata__": metadata}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *(it.tobytes() for it in tensors.values())]))
    return path
