"""Exporting to ONNX, with the proof built in."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Unpack

from . import _calls, _extras, _live, _loading, _native, _options, _outputs, _parity, _seeded
from ._calls import Call, Input
from ._commands import run
from ._live import Model
from ._options import CompareOptions, ExportOptions, Leniency, Location, Pairing, Renames, Running, flags, only
from ._report import Error, Report

if TYPE_CHECKING:
    import onnx_ir
    import torch

#: Protobuf's limit is 2 GiB, which leaves room for the graph.
SINGLE_FILE_BYTES = 2_000_000_000
#: The dynamo exporter writes opset 18, and can convert only some graphs to these.
TRACED_OPSETS = range(11, 18)


def export_onnx(
    module: torch.nn.Module,
    example: Input,
    path: Location,
    weights: Model | None = None,
    rename: Renames | None = None,
    opset: int | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_batch: bool = True,
    *,
    opset_version: int | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    dynamic_shapes: Mapping[str, Any] | Sequence[Any] | None = None,
    inputs: Iterable[Input] | None = None,
    **options: Unpack[ExportOptions],
) -> Report:
    """Export the module, and put the result at `path` only if it is proved to be the same model.

    `weights`, if given, is first loaded into the module by the pairing of `compare`, with `rename`, `rules`,
    `source_key` and `variant`. The graph is then checked, its weights are compared with the module's, and both run on
    `example`, on any further `inputs`, and on seeded ones at several batch sizes. `atol`, `rtol` and `engine` are those
    of `parity`. `ignore`, `allow_missing` and `allow_cast` hold for both comparisons of weights.

    `example` is a tensor, a tuple of arguments or a dict of keywords. `dynamic_axes` or `dynamic_shapes` goes to
    `torch.onnx.export` in place of the one dynamic axis that `dynamic_batch` declares. `opset_version` is another name
    for `opset`, which is 18 by default. Opsets 11 to 17, and `dynamic_axes`, use the TorchScript exporter.

    Raises `Error` if a step fails. Whatever was at `path` is then untouched. Raises `FileExistsError` if `path` holds
    anything that this function did not write.
    """
    flags("export_onnx", ExportOptions, options)
    _extras.require("export_onnx", "onnx", "torch", "onnx", "onnxscript")
    _calls.require_module(module)
    lenient = flags("export_onnx", Leniency, only(Leniency, options))
    pairing = flags("export_onnx", CompareOptions, {"rename": rename, **only(Pairing, options)})
    if pairing and weights is None:
        raise TypeError("rename, rules, source_key and variant say how to load `weights`, which is not given.")
    if opset is not None and opset_version is not None:
        raise TypeError("opset and opset_version are one setting. Give one of them.")
    if dynamic_axes is not None and dynamic_shapes is not None:
        raise TypeError("Give dynamic_axes or dynamic_shapes, not both.")
    opset = next(given for given in (opset, opset_version, 18) if given is not None)
    if not isinstance(opset, int) or isinstance(opset, bool):
        raise _options.wrong_type("opset", "a whole number", opset)
    destination, call = Path(_options.location("path", path)), Call.of(module, example)
    dynamic_batch = _options.switch("dynamic_batch", dynamic_batch) and dynamic_axes is None
    calls = {"example": call, **_seeded.cases(call, dynamic_batch=dynamic_batch)}
    if inputs is not None:
        calls |= {str(number): given for number, given in enumerate(_parity.calls_of(module, inputs))}
    _calls.require_values(module)
    _outputs.claim_for_onnx(destination, weights)

    with _outputs.staging(destination) as folder, ExitStack() as stack:
        loaded = None
        if weights is not None:
            loaded = _loading.load(module, weights, [*pairing, *lenient], options.get("variant"))
        # Only after loading, since `eval` may derive something from the weights, as when it merges an adapter.
        stack.enter_context(_calls.evaluating(module))
        [case] = _parity.run_cases(module, [call])
        # One tensor given twice would be traced as one input.
        call = call.map(lambda tensor: tensor.detach().clone())
        if is_any_batch := dynamic_shapes is None and dynamic_batch:
            call = _seeded.for_tracing(call)
            dynamic_shapes = _batch_axes(module, call)
        outputs = _parity.without_caches(case.outputs)
        input_names = list(_parity.renamed("input", case.inputs, input_names))
        output_names = list(_parity.renamed("output", outputs, output_names))
        if shared := [name for name in input_names if name in output_names]:
            raise ValueError(f"An input and an output cannot both be named {shared[0]!r}.")
        known = dict(zip([*case.inputs, *outputs], input_names + output_names, strict=True))
        settings: dict[str, Any] = {
            "input_names": list(map(str, input_names)),
            "output_names": list(map(str, output_names)),
            "opset_version": opset,
        }
        if dynamic_axes is not None:
            axes = _named_axes(dynamic_axes, input_names + output_names)
            calls |= _seeded.along(module, call, [axes.get(name, {}) for name in input_names])
            settings["dynamic_axes"] = axes
        elif opset in TRACED_OPSETS and (is_any_batch or dynamic_shapes is None):
            size, tensors = _seeded.batch_size(call) if is_any_batch else -1, call.tensors().values()
            batched = (name for name, it in zip(input_names, tensors, strict=True) if _seeded.is_batched(it, size))
            settings["dynamic_axes"] = {str(name): {0: "batch"} for name in batched}
        else:
            settings["dynamic_shapes"] = dynamic_shapes
        staged = Path(folder, destination.name)
        # The optimiser may fold a weight into something that cannot be traced back. Without it, none is.
        for optimize in True, False:
            limits = _write(module, call, staged, optimize=optimize, **settings)
            if is_any_batch:
                # The graph has only the branch that was traced, but takes a batch of any size.
                calls |= _seeded.batches(call, [limit + 1 for limit in limits if limit <= _seeded.LARGEST_LIMIT])
            steps = _check_weights(module, str(staged), lenient)
            if steps[-1].passed:
                running = flags("export_onnx", Running, only(Running, options))
                steps.append(_parity.against_module(module, str(staged), calls, running, known))
                break
        report = Report(_native.join(loaded, steps, str(staged), str(destination)))
        if not report or not all(step.passed for step in steps):
            raise Error(report, f"The export was not proved, so {destination} was not written.")
        _publish(staged, destination)
    return report


def _batch_axes(module: torch.nn.Module, call: Call) -> Any:
    import torch

    size, shapes = _seeded.batch_size(call), torch.export.ShapesCollection()
    for tensor in call.tensors().values():
        if _seeded.is_batched(tensor, size):
            shapes[tensor] = {0: "batch"}
    return shapes.dynamic_shapes(module, tuple(call.args.values()), call.kwargs)


def _named_axes(given: Mapping[str, Mapping[int, str] | Sequence[int]], names: list[str]) -> dict[str, dict[int, str]]:
    if not isinstance(given, Mapping):
        raise _options.wrong_type("dynamic_axes", "a dict of names and their axes", given)
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"dynamic_axes names {unknown[0]!r}, but the inputs and outputs are: {', '.join(names)}.")
    return {
        name: dict(axes) if isinstance(axes, Mapping) else {axis: f"{name}_{axis}" for axis in axes}
        for name, axes in given.items()
    }


def _by_dynamo(module: torch.nn.Module, call: Call, **settings: Any) -> tuple[onnx_ir.Model, list[int]]:
    import torch

    arguments = tuple(call.args.values())
    program = torch.onnx.export(module, arguments, kwargs=call.kwargs, dynamo=True, verbose=False, **settings)
    assert program is not None
    if (opset := program.model.opset_imports[""]) != settings["opset_version"]:
        raise ValueError(f"torch.onnx cannot export this module at opset {settings['opset_version']}. Use {opset}.")
    ranges = program.exported_program.range_constraints.values() if program.exported_program else ()
    return program.model, sorted(int(it.upper) for it in ranges if it.upper.is_Integer)


def _by_tracing(module: torch.nn.Module, call: Call, folder: str, *, optimize: bool, **settings: Any) -> onnx_ir.Model:
    import onnx_ir
    import torch

    # The tracer passes the tensors in order, and then the defaults of `forward`, made into tensors.
    def rebuild(_module: object, tensors: tuple[Any, ...], _kwargs: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
        traced = iter(tensors)
        rebuilt = call.map(lambda _: next(traced))
        return tuple(rebuilt.args.values()), rebuilt.kwargs

    path, tensors = Path(folder, "traced.onnx"), tuple(call.tensors().values())
    with module.register_forward_pre_hook(rebuild, prepend=True, with_kwargs=True), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(module, tensors, str(path), dynamo=False, do_constant_folding=optimize, **settings)
    return onnx_ir.external_data.load_to_model(onnx_ir.load(path))


def _write(module: torch.nn.Module, call: Call, staged: Path, **settings: Any) -> list[int]:
    """Returns the lengths above which the module's code takes another branch than the one that was traced."""
    import onnx_ir
    from onnx_ir.passes.common import NameFixPass

    def flatten(_module: object, _args: object, result: object) -> tuple[torch.Tensor, ...]:
        return tuple(_parity.without_caches(_calls.named_outputs(result)).values())

    # The exporter refuses output classes that it does not know, such as a transformers cache.
    with module.register_forward_hook(flatten), TemporaryDirectory(dir=staged.parent) as folder:
        if "dynamic_axes" in settings:
            model, limits = _by_tracing(module, call, folder, **settings), list[int]()
        else:
            model, limits = _by_dynamo(module, call, **settings)
    # The exporter gives an output its name even if a weight or an inner value, such as `embedding`, has it already.
    NameFixPass()(model)
    model.metadata_props.update([_outputs.MARK])
    # torch's own `save` moves the weights out from 1.5 GB on.
    size = sum(it.const_value.nbytes for it in model.graph.initializers.values() if it.const_value is not None)
    side_file = _outputs.side_file(staged)
    side_file.unlink(missing_ok=True)
    onnx_ir.save(model, staged, "protobuf", None if size < SINGLE_FILE_BYTES else side_file.name)
    return limits


def _check_weights(module: torch.nn.Module, staged: str, flags: Sequence[str]) -> list[_native.Report]:
    checked = run("check", [], staged)
    if not checked.passed or not module.state_dict():
        return [checked]
    source = _live.lend("module", module)
    return [checked, run("compare", flags, source, staged)]


def _publish(staged: Path, destination: Path) -> None:
    """The graph moves last. If it cannot, the old one gets its side file back."""
    new, place, old = map(_outputs.side_file, (staged, destination, _outputs.side_file(staged)))
    if not new.exists():
        staged.replace(destination)
        return
    _outputs.claim_side_file(destination)
    try:
        if place.is_file():
            place.replace(old)
        new.replace(place)
        staged.replace(destination)
    except BaseException:
        if staged.exists() and old.exists():
            old.replace(place)
        elif staged.exists() and not new.exists():
            place.unlink()
        raise
