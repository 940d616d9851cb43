"""Recording a live module's outputs, and comparing an ONNX model's with them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from . import _calls, _extras, _live, _native, _options, _outputs
from ._calls import Call, Input, Named
from ._commands import compare, run
from ._live import Model
from ._options import Location, ParityOptions
from ._report import Error, Report, concluded

if TYPE_CHECKING:
    import torch


class Case(NamedTuple):
    inputs: Named
    outputs: Named


def record(
    module: torch.nn.Module,
    inputs: Iterable[Input] | Input,
    path: Location,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Save the module's inputs and outputs, for `samemodel parity RECORDING model.onnx` on any machine.

    `inputs` is a list of cases, each a tensor, a tuple of arguments or a dict of keywords. The names must be the
    graph's, and are by default those that `export_onnx` gives. The file is safetensors, unless `path` ends in `.pt`,
    `.pth` or `.npz`. Raises `Error` if the module gives other outputs when it is run again, and `FileExistsError` if
    `path` holds anything but a recording.
    """
    _extras.require("record", "torch", "torch")
    destination = Path(_options.location("path", path))
    if destination.suffix not in (".pt", ".pth"):
        _extras.require("record", "torch", "numpy", *["safetensors"] * (destination.suffix != ".npz"))
    _outputs.claim_for_recording(destination)
    recording: Named = {}
    for number, case in enumerate(run_cases(module, calls_of(module, inputs))):
        outputs = case.outputs if len(output_names or ()) == len(case.outputs) else without_caches(case.outputs)
        named = Case(renamed("input", case.inputs, input_names), renamed("output", outputs, output_names))
        recording |= _entries(str(number), named)
    with _outputs.staging(destination) as folder:
        _save(recording, staged := Path(folder, destination.name))
        staged.replace(destination)


def parity(
    reference: Model,
    model: Location,
    inputs: Iterable[Input] | Input | Location | None = None,
    **options: Unpack[ParityOptions],
) -> Report:
    """Does the ONNX model compute the same outputs as the reference?

    For an `nn.Module`, `inputs` is a list of cases, each a tensor, a tuple of arguments or a dict of keywords. Tensors
    are matched to the graph's by name, and the rest in order. The reference may also be a recording, or another ONNX
    model with `inputs` as the path of a file or a dict of arrays. `options` are the flags of `samemodel parity`.

    Raises `Error` when there is no verdict, as for a module that gives other outputs when it is run again.
    """
    words, location = _options.flags("parity", ParityOptions, options), _options.location("model", model)
    if _extras.is_module(reference):
        if inputs is None:
            raise TypeError("parity needs inputs=[...] to run a module on.")
        calls = {str(number): call for number, call in enumerate(calls_of(reference, inputs))}
        return concluded(against_module(reference, location, calls, words))
    _extras.offer_onnx_runtime()
    source = _live.lend("reference", reference)
    if inputs is None:
        return concluded(run("parity", words, source, location))
    given = _live.lend("inputs", inputs)
    return concluded(run("parity", [*words, "--inputs", given], source, location))


def against_module(
    module: torch.nn.Module,
    model: str,
    calls: Mapping[str, Call],
    flags: Sequence[str],
    known: Mapping[str, str] | None = None,
) -> _native.Report:
    """`calls` are by the names of their cases. `known` gives the graph's names for the module's."""
    opened, input_names, output_names = _native.graph_names(model)
    if not opened.passed:
        return opened
    recording: Named = {}
    for name, case in zip(calls, run_cases(module, calls.values()), strict=True):
        # A decoder returns its cache by default, and most graphs are exported without it.
        wants_cache = len(output_names) > len(without_caches(case.outputs))
        outputs = _matched(case.outputs if wants_cache else without_caches(case.outputs), output_names, known)
        inputs = _matched(case.inputs, input_names, known)
        # An exporter drops an input that the graph does not use.
        recording |= _entries(name, Case({key: it for key, it in inputs.items() if key in input_names}, outputs))
    _extras.offer_onnx_runtime()
    source = _live.lend("reference", recording, label=type(module).__name__)
    return run("parity", flags, source, model)


def calls_of(module: torch.nn.Module, inputs: object) -> list[Call]:
    """A tensor, a tuple or a dict by itself is one case."""
    _calls.require_module(module)
    is_one = isinstance(inputs, tuple | Mapping | str) or hasattr(inputs, "shape")
    cases = list(inputs) if isinstance(inputs, Iterable) and not is_one else [inputs]
    if not cases:
        raise ValueError("inputs is empty. Give at least one case.")
    return [Call.of(module, case) for case in cases]


def run_cases(module: torch.nn.Module, calls: Iterable[Call]) -> list[Case]:
    cases = []
    with _calls.evaluating(module):
        for call in calls:
            outputs = call.outputs(module)
            first, second = ({str(name): it for name, it in one.items()} for one in (outputs, call.outputs(module)))
            if any(it.numel() for it in first.values()) and not (again := compare(first, second, require="identical")):
                reason = (
                    f"{type(module).__name__} differs from itself: two runs on one input, in eval mode, gave other "
                    "outputs. Remove what is random or keeps state, such as F.dropout without training=self.training."
                )
                raise Error(again, reason)
            cases.append(Case(call.tensors(), outputs))
    return cases


def without_caches(outputs: Named) -> Named:
    return {name: tensor for name, tensor in outputs.items() if not isinstance(name, _calls.CacheName)}


def renamed(kind: str, tensors: Named, names: Sequence[str] | None) -> Named:
    if names is None:
        return tensors
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise _options.wrong_type(f"{kind}_names", "a list of strings", names)
    if not len(tensors) == len(names) == len(set(names)):
        raise ValueError(f"{kind}_names must give one name of its own to each of: {', '.join(tensors)}.")
    return dict(zip(names, tensors.values(), strict=True))


def _matched(tensors: Named, names: Sequence[str], known: Mapping[str, str] | None) -> Named:
    """Under the graph's names: equal names first, and then in order. What is left over keeps its own."""
    if known and tensors.keys() <= known.keys():
        return {known[name]: tensor for name, tensor in tensors.items()}
    is_numbered = all(isinstance(name, _calls.Numbered) for name in tensors)
    if is_numbered and len(tensors) == len(names) and tensors.keys() != set(names):
        return dict(zip(names, tensors.values(), strict=True))
    free = (name for name in names if name not in tensors)
    return {name if name in names else next(free, name): tensor for name, tensor in tensors.items()}


def _entries(name: str, case: Case) -> Named:
    sides = {"input": case.inputs, "output": case.outputs}
    return {f"{name}.{side}.{key}": tensor for side, tensors in sides.items() for key, tensor in tensors.items()}


def _save(recording: Named, path: Path) -> None:
    import torch

    # Copies, since a view would bring its whole storage along, and safetensors refuses shared ones.
    tensors = {name: it.detach().cpu().clone(memory_format=torch.contiguous_format) for name, it in recording.items()}
    if path.suffix in (".pt", ".pth"):
        torch.save(tensors, path)
    elif path.suffix == ".npz":
        import numpy

        arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
        numpy.savez(path, **arrays)
    else:
        from safetensors.torch import save

        path.write_bytes(save(tensors))
