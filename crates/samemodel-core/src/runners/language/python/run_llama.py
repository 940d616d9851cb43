"""Runs a GGUF model in llama.cpp's library, which alone gives every logit and the hidden states.

Its structures of parameters change between releases. So they are taken as it fills them in, and the few fields that
are set here are found by their default values.
"""

from __future__ import annotations

import ctypes as c
import re
import struct
from typing import Any

import wire

POINTER, INT = c.c_void_p, c.c_int32
CALLBACK = c.CFUNCTYPE(c.c_bool, POINTER, c.c_bool, POINTER)
F16, BF16 = 1, 30
CHUNK = 512
# n_ctx, n_batch and n_ubatch.
DEFAULT_SIZES = struct.pack("3I", 512, 2048, 512)
# No callback and no data for it, then the types of the cache's keys and values.
DEFAULT_CALLBACK = struct.pack("2P2i", 0, 0, F16, F16)


class Parameters(c.Structure):
    _fields_ = [("words", c.c_uint64 * 64)]


class Batch(c.Structure):
    _fields_ = [("count", INT)] + [(name, POINTER) for name in ("token", "embd", "pos", "n_seq", "seq", "wanted")]


class Model:
    def __init__(self, path: str, libraries: list[str], backends: list[str], threads: int) -> None:
        self.libraries = [c.CDLL(library) for library in libraries]
        self.path, self.threads = path, threads
        self.model: Any = None
        self.is_varied = False
        if not self.call("ggml_backend_dev_count", c.c_size_t):
            for folder in backends:
                self.call("ggml_backend_load_all_from_path", None, folder.encode())
        self.call("llama_backend_init", None)

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        function = next((getattr(it, name) for it in self.libraries if hasattr(it, name)), None)
        if function is None:
            raise wire.Refusal("no-engine", f"This llama.cpp lacks {name}. Install a current release.")
        function.restype = result
        value = function(*arguments)
        if result is POINTER and not value:
            raise SystemExit(f"{name} failed")
        return POINTER(value) if result is POINTER else value

    def facts(self) -> None:
        return None

    def loaded(self) -> Any:
        if self.model is None:
            parameters = self.call("llama_model_default_params", Parameters)
            # The first field lists the GPUs to use.
            self.no_devices = (POINTER * 1)()
            parameters.words[0] = c.addressof(self.no_devices)
            self.model = self.call("llama_model_load_from_file", POINTER, self.path.encode(), parameters)
        return self.model

    def vocabulary(self) -> tuple[Any, int]:
        vocabulary = self.call("llama_model_get_vocab", POINTER, self.loaded())
        return vocabulary, self.call("llama_vocab_n_tokens", INT, vocabulary)

    def stops(self) -> tuple[int, list[int]]:
        vocabulary, size = self.vocabulary()
        stops = [id for id in range(size) if self.call("llama_vocab_is_eog", c.c_bool, vocabulary, id)]
        return self.call("llama_vocab_eos", INT, vocabulary), stops

    def vary(self) -> None:
        """From now on, compute with other kernels and another type of cache."""
        self.is_varied = True

    def context(self, length: int, batch: int, callback: Any = None) -> Any:
        parameters = self.call("llama_context_default_params", Parameters)
        memory = memoryview(parameters).cast("B")
        at = bytes(memory).find(DEFAULT_CALLBACK)
        if not bytes(memory).startswith(DEFAULT_SIZES) or at % 8:
            message = "This llama.cpp's parameters are not laid out as in any known release."
            raise wire.Refusal("engine-limit", f"{message} Start llama-server, and give its address instead.")
        struct.pack_into("3I", memory, 0, max(length, 256), CHUNK, batch)
        cache = BF16 if self.is_varied else F16
        struct.pack_into("2P2i", memory, at, c.cast(callback, POINTER).value or 0, 0, cache, cache)
        context = self.call("llama_init_from_model", POINTER, self.loaded(), parameters)
        self.call("llama_set_n_threads", None, context, self.threads, self.threads)
        return context

    def decode(self, context: Any, ids: list[int], wanted: list[bool]) -> None:
        tokens, flags = (INT * len(ids))(*ids), (c.c_int8 * len(ids))(*wanted)
        batch = Batch(count=len(ids), token=c.addressof(tokens), wanted=c.addressof(flags))
        if status := self.call("llama_decode", INT, context, batch):
            raise SystemExit(f"llama_decode failed with {status}")

    def predict(self, ids: list[int], start: int, watched: int) -> None:
        width = self.call("llama_model_n_embd", INT, self.loaded())
        layers: dict[int, bytes] = {}

        def watch(tensor: int, is_asking: bool, _: int) -> bool:
            layer = re.fullmatch(rb"l_out-(\d+)", self.call("ggml_get_name", c.c_char_p, POINTER(tensor)))
            if layer and not is_asking:
                size = self.call("ggml_nbytes", c.c_size_t, POINTER(tensor))
                data = c.create_string_buffer(size)
                self.call("ggml_backend_tensor_get", None, POINTER(tensor), data, c.c_size_t(0), c.c_size_t(size))
                layers[int(layer[1])] = (layers.get(int(layer[1]), b"") + data.raw)[-watched * width * 4 :]
            return bool(layer) or not is_asking

        callback = CALLBACK(watch) if watched else None
        context, size = self.context(len(ids), 16 if self.is_varied else CHUNK, callback), self.vocabulary()[1]
        for first in range(0, len(ids), CHUNK):
            places = range(first, min(first + CHUNK, len(ids)))
            self.decode(context, ids[first : first + CHUNK], [place >= start for place in places])
            scored = [place - first for place in places if place >= start]
            for at in range(0, len(scored), wire.ROWS_IN_A_MESSAGE):
                rows = scored[at : at + wire.ROWS_IN_A_MESSAGE]
                data = (c.string_at(self.call("llama_get_logits_ith", POINTER, context, it), size * 4) for it in rows)
                wire.send("logits", "f32", [len(rows), size], b"".join(data))
        self.call("llama_free", None, context)
        for layer, state in sorted(layers.items()):
            wire.send(f"layer.{layer}", "f32", [len(state) // 4 // width, width], state[len(state) % (width * 4) :])

    def embed(self, rows: list[list[int]]) -> None:
        width, vectors = self.call("llama_model_n_embd_out", INT, self.loaded()), []
        for ids in rows:
            context = self.context(len(ids), CHUNK)
            self.call("llama_set_embeddings", None, context, True)
            self.decode(context, ids, [True] * len(ids))
            vectors.append(c.string_at(self.call("llama_get_embeddings_seq", POINTER, context, 0), width * 4))
            self.call("llama_free", None, context)
        wire.send("sentence_embedding", "f32", [len(rows), width], b"".join(vectors))


wire.serve(Model)
