"""Models whose names and errors the tests choose."""

import json
import struct

MARKUP = '</script><img src=x onerror="document.title=1"><!--<script>&amp;'


def safetensors(tensors):
    """The bytes of a file of float32 vectors, from a table of name to values."""
    header, data = {}, bytearray()
    for name, values in tensors.items():
        start = len(data)
        data += struct.pack(f"<{len(values)}f", *values)
        header[name] = {"dtype": "F32", "shape": [len(values)], "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def layered(layers, kinds=("attn.weight", "mlp.weight")):
    names = ["embed.weight", *(f"h.{layer}.{kind}" for layer in range(layers) for kind in kinds)]
    return {name: [number, 1, 2, 3] for number, name in enumerate(names)}


def nudged(tensors, errors):
    """A copy in which the last value of each tensor named in `errors` is larger by that much."""
    return tensors | {name: [*tensors[name][:-1], tensors[name][-1] + error] for name, error in errors.items()}
