"""Models too large to commit, written without PyTorch. Both formats get the same pseudo-random bytes."""

import json
import math
import random
import struct
import zipfile

NOISE = random.Random(0).randbytes(1 << 20).translate(bytes(byte & 0x3F for byte in range(256)))


def chunks(name, shape):
    """Finite f32 values that depend on the name."""
    start, left = 4 * random.Random(name).randrange(1 << 17), 4 * math.prod(shape)
    while left:
        chunk = NOISE[start : start + left]
        yield chunk
        start, left = 4, left - len(chunk)


def layers(count, width):
    """Shapes by name, two for each layer. Their order in a .bin differs from the sorted one of safetensors."""
    kinds = {"weight": (width, width), "bias": (width,)}
    return {f"layers.{index}.{kind}": shape for index in range(count) for kind, shape in kinds.items()}


def write_safetensors(path, shapes):
    header, end = {}, 0
    for name, shape in sorted(shapes.items()):
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in header:
            file.writelines(chunks(name, shapes[name]))
    return path


def write_bin(path, shapes, column_major=False, compression=zipfile.ZIP_STORED):
    """With `column_major`, the same bytes stand for other values: only their layout is of interest."""

    def text(value):
        return b"X" + struct.pack("<I", len(value)) + value.encode()

    def number(value):
        return b"J" + struct.pack("<i", value)

    def numbers(values):
        return b"(" + b"".join(map(number, values)) + b"t"

    pickle = [b"\x80\x02}("]
    for key, (name, shape) in enumerate(shapes.items()):
        strides = [math.prod(shape[:axis] if column_major else shape[axis + 1 :]) for axis in range(len(shape))]
        storage = text("storage") + b"ctorch\nFloatStorage\n" + text(str(key)) + text("cpu") + number(math.prod(shape))
        pickle += [text(name), b"ctorch._utils\n_rebuild_tensor_v2\n((", storage, b"tQ", number(0)]
        pickle += [numbers(shape), numbers(strides), b"\x89ccollections\nOrderedDict\n)RtR"]
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        archive.writestr("model/data.pkl", b"".join(pickle) + b"u.")
        for key, (name, shape) in enumerate(shapes.items()):
            with archive.open(f"model/data/{key}", "w") as record:
                record.writelines(chunks(name, shape))
        archive.writestr("model/version", "3\n")
    return path
