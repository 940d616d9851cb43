from collections.abc import Callable, Sequence
from typing import Literal, Self, TypeAlias, final

from ._live import Description

__all__ = [
    "VERSION",
    "LiveModel",
    "Report",
    "Weight",
    "graph_names",
    "join",
    "main",
    "prefer_onnx_runtime",
    "prefer_python",
    "run",
    "weights_for",
]

VERSION: str

# dtype, shape, strides in elements, whether big-endian, address, size in bytes, and what keeps those bytes alive.
_InPlace: TypeAlias = tuple[str, Sequence[int], Sequence[int], bool, int, int, object]
# dtype, shape, and what gives the bytes of a box from its start and extent.
_Fetched: TypeAlias = tuple[str, Sequence[int], Callable[[list[int], list[int]], bytes]]
# Text says why a tensor cannot be read.
_Array: TypeAlias = _InPlace | _Fetched | str

@final
class Report:
    @property
    def verdict(self) -> Literal["identical", "equivalent", "close", "sound", "different", "broken", "error"]: ...
    @property
    def passed(self) -> bool: ...
    def render(self, form: str) -> str: ...

@final
class LiveModel:
    def __new__(cls, description: Description) -> Self: ...

@final
class Weight:
    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    def read(self) -> bytearray: ...

def main(words: Sequence[str]) -> int: ...
def run(words: Sequence[str | LiveModel]) -> Report: ...
def prefer_onnx_runtime(package: str) -> None: ...
def prefer_python(interpreter: str) -> None: ...
def weights_for(words: Sequence[str | LiveModel]) -> tuple[Report, list[Weight]]: ...
def graph_names(model: str) -> tuple[Report, list[str], list[str]]: ...
def join(loading: Report | None, steps: Sequence[Report], staged: str, destination: str) -> Report: ...
