"""Asks llama.cpp's own library what it makes of a GGUF file. LIBLLAMA names libllama.so.

It runs in a process of its own, since llama.cpp aborts on some files.
"""

import ctypes as c
import json
import os
import struct
import subprocess
import sys

POINTER, INT = c.c_void_p, c.c_int32
F32, F16 = 0, 1


class Parameters(c.Structure):
    _fields_ = [("words", c.c_uint64 * 64)]


class Batch(c.Structure):
    _fields_ = [("count", INT)] + [(name, POINTER) for name in ("token", "embd", "pos", "n_seq", "seq", "wanted")]


def run(path, ids, texts=(), embeddings=False):
    """The outputs for `ids` and the tokens of `texts`, or else llama.cpp's complaint."""
    request = json.dumps([str(path), ids, texts, embeddings])
    done = subprocess.run([sys.executable, "-S", __file__, request], capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return json.loads(done.stdout)
    lines = done.stderr.splitlines() or [f"exit {done.returncode}"]
    return next((line for line in lines if "error" in line.lower() or "ASSERT" in line), lines[-1])


def main(path, ids, texts, embeddings):
    library = c.CDLL(os.environ["LIBLLAMA"])

    def call(name, result, *arguments):
        function = getattr(library, f"llama_{name}")
        function.restype = result
        value = function(*arguments)
        if result is POINTER and not value:
            sys.exit(f"error in llama_{name}")
        return POINTER(value) if result is POINTER else value

    call("backend_init", None)
    model = call("model_load_from_file", POINTER, path.encode(), call("model_default_params", Parameters))
    vocabulary, buffer = call("model_get_vocab", POINTER, model), (INT * 1024)()
    encoded = (text.encode() for text in texts)
    tokens = [buffer[: call("tokenize", INT, vocabulary, it, len(it), buffer, 1024, True, True)] for it in encoded]

    # The fields move between releases, so they are found by their defaults. Flash attention, the last of the three
    # that are -1 before the rope settings, would round to f16, and so would the usual cache.
    parameters = call("context_default_params", Parameters)
    memory = memoryview(parameters).cast("B")
    struct.pack_into("3I", memory, 0, 256, 256, 256)
    struct.pack_into("4i", memory, bytes(memory).index(struct.pack("4i", -1, -1, -1, -1)), -1, 0, -1, 0)
    struct.pack_into("2P2i", memory, bytes(memory).index(struct.pack("2P2i", 0, 0, F16, F16)), 0, 0, F32, F32)
    context = call("init_from_model", POINTER, model, parameters)
    call("set_n_threads", None, context, 1, 1)
    call("set_embeddings", None, context, embeddings)
    given, wanted = (INT * len(ids))(*ids), (c.c_int8 * len(ids))(*[1] * len(ids))
    batch = Batch(count=len(ids), token=c.addressof(given), wanted=c.addressof(wanted))
    for stage in ["encode"] * call("model_has_encoder", c.c_bool, model) + ["decode"]:
        if call(stage, INT, context, batch):
            sys.exit(f"error in llama_{stage}")
    width = call("model_n_embd_out", INT, model) if embeddings else call("vocab_n_tokens", INT, vocabulary)
    row = "get_embeddings_ith" if embeddings else "get_logits_ith"
    outputs = [call(row, c.POINTER(c.c_float), context, at)[:width] for at in range(len(ids))]
    json.dump({"tokens": tokens, "outputs": outputs}, sys.stdout)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
