"""The libraries that are used when present."""

from __future__ import annotations

import importlib.util
import os
import sys
from typing import TYPE_CHECKING, Any, TypeGuard

from . import _native

if TYPE_CHECKING:
    import torch


def require(purpose: str, extra: str, *modules: str) -> None:
    """Raise ImportError, with the command that mends it, unless all of `modules` are installed."""
    if missing := [name for name in modules if not (sys.modules.get(name) or importlib.util.find_spec(name))]:
        advice = f"pip install 'samemodel[{extra}]'"
        raise ImportError(f"{purpose} needs {', '.join(missing)}. Install with: {advice}", name=missing[0])


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without an import: there can be no instance of a class whose module was never loaded."""
    kind: Any = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_module(value: object) -> TypeGuard[torch.nn.Module]:
    return is_instance(value, "torch.nn", "Module")


def offer_onnx_runtime() -> None:
    """Point `parity` at this interpreter and its onnxruntime, whose environment need not have been activated."""
    if sys.executable:
        _native.prefer_python(sys.executable)
    # Set here, under the GIL, so that the engine has no need to while other threads run.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if (spec := importlib.util.find_spec("onnxruntime")) and spec.submodule_search_locations:
        _native.prefer_onnx_runtime(next(iter(spec.submodule_search_locations)))
