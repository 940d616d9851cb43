"""A worker's end of the exchange that worker.rs describes."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

# Libraries print, from C too. Only these messages may reach the real standard output.
OUT = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)

ROWS_IN_A_MESSAGE = 32


class Raw(NamedTuple):
    dtype: str
    shape: list[int]
    data: bytearray


class Refusal(Exception):
    """A failure with a known cause: the code of its finding, and a message."""


def say(**fields: Any) -> None:
    OUT.write(json.dumps(fields).encode() + b"\n")
    OUT.flush()


def send(name: str, dtype: str, shape: list[int], data: bytes) -> None:
    say(tensor={"name": name, "dtype": dtype, "shape": shape})
    OUT.write(data)
    OUT.flush()


def serve(opener: Callable[..., Any]) -> None:
    """The call `open` makes a model, and any other is one of its methods."""
    models: dict[int, Any] = {}
    tensors: dict[str, Raw] = {}
    for line in iter(sys.stdin.buffer.readline, b""):
        message = json.loads(line)
        if head := message.get("tensor"):
            tensors[head["name"]] = Raw(head["dtype"], head["shape"], bytearray(message["bytes"]))
            sys.stdin.buffer.readinto(tensors[head["name"]].data)  # type: ignore[union-attr]
            continue
        model, call, arguments = message["model"], message["call"], message["arguments"]
        try:
            if call == "open":
                models[model] = opener(**arguments)
                say(answer=models[model].facts())
            else:
                say(answer=getattr(models[model], call)(*[tensors] * bool(tensors), **arguments))
        except Refusal as refusal:
            say(refusal=refusal.args)
        tensors = {}
