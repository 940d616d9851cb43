"""Proves that a converted ML model is still the same model, or says what changed.

    report = samemodel.compare(model, "release/")
    samemodel.export_onnx(model, example, "model.onnx")

PyTorch and NumPy are imported only by the calls that need them.
"""

from . import _native
from ._commands import assert_same, check, compare, convert, inspect, merge, pr, reload, resume, verify
from ._export import export_onnx
from ._parity import parity, record
from ._report import Counts, Entry, Error, Finding, Report, Scope

__version__ = _native.VERSION
__all__ = [
    "Counts",
    "Entry",
    "Error",
    "Finding",
    "Report",
    "Scope",
    "assert_same",
    "check",
    "compare",
    "convert",
    "export_onnx",
    "inspect",
    "merge",
    "parity",
    "pr",
    "record",
    "reload",
    "resume",
    "verify",
]
