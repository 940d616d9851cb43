"""Loading a file's weights into a module, by the pairing of `compare`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _live, _native
from ._commands import run
from ._live import Model
from ._report import Error, Report

if TYPE_CHECKING:
    import torch

_TORCH_NAMES = {"f8_e8m0": "float8_e8m0fnu", "bf16": "bfloat16", "bool": "bool"}
_KINDS = {"f": "float", "i": "int", "u": "uint", "c": "complex"}


def load(module: torch.nn.Module, weights: Model, flags: Sequence[str], variant: str | None) -> _native.Report:
    """Copy `weights` into the module, a tensor at a time, and return the proof that it now holds them.

    If a name or a shape does not fit, the module is left as it was.
    """
    import torch

    refusal = f"The weights do not fit {type(module).__name__}."
    # What was built in inference mode can only be written to in that mode.
    writing = torch.inference_mode(any(it.is_inference() for it in (*module.parameters(), *module.buffers())))
    source, target = _live.lend_pair(weights, module, variant)
    with writing, torch.no_grad():
        paired, found = _native.weights_for(["samemodel", "compare", *flags, "--", source.word, target.word])
        report = Report(paired)
        # `compare` takes the copy that is most like the other side, but a module yet to be loaded is like neither.
        if any(it.code == "weight-set" and it.severity != "note" for it in report.findings):
            raise Error(report, "There are several copies of the weights. Choose the one to load with source_key.")
        if not report:
            raise Error(report, refusal)
        assert target.state is not None
        if source.state is not None:
            _refuse_aliases(source.state.values, target.state.values)
        for weight in found:
            # A cache that the module computes for itself is compared, never replaced.
            tensor = None if weight.name in target.state.incidental else target.state.values.get(weight.name)
            if tensor is not None and tensor.numel() > 0:
                tensor.copy_(torch.frombuffer(weight.read(), dtype=_dtype(weight.dtype)).view(tensor.shape))
        # This copies nothing, but runs the code with which a module derives something from newly loaded weights.
        module.load_state_dict(module.state_dict())
    source, target = _live.lend_pair(weights, module, variant)
    proof = run("compare", flags, source.word, target.word)
    if not proof.passed:
        raise Error(Report(proof), refusal)
    return proof


def _refuse_aliases(weights: Mapping[Any, Any], own: Mapping[Any, Any], path: str = "") -> None:
    """Loading would overwrite a weight that is another tensor of the module, and the proof would not see it."""
    import torch

    holders = defaultdict(list)
    for name, tensor in own.items():
        if isinstance(tensor, torch.Tensor) and tensor.numel() > 0:
            holders[tensor.data_ptr()].append(name)
    for key, value in weights.items():
        name = f"{path}{key}"
        if isinstance(value, Mapping):
            _refuse_aliases(value, own, f"{name}.")
        elif isinstance(value, torch.Tensor):
            names = holders.get(value.data_ptr())
            if names and not any(f".{name}".endswith(f".{it}") for it in names):
                raise ValueError(f"The weight {name} is the module's own {names[0]}. Pass a clone of it.")


def _dtype(name: str) -> torch.dtype:
    """From the name that reports use, such as `f32`."""
    import torch

    dtype = getattr(torch, _TORCH_NAMES.get(name) or _KINDS.get(name[0], name[0]) + name[1:], None)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"PyTorch has no dtype for weights stored as {name}.")
    return dtype
