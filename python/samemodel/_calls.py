"""Calling a module for its outputs, and naming the tensors that go in and come out."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _options
from ._extras import is_instance, is_module

if TYPE_CHECKING:
    import torch

Input: TypeAlias = "torch.Tensor | tuple[Any, ...] | Mapping[str, Any]"
Named: TypeAlias = "dict[str, torch.Tensor]"


class CacheName(str):
    """The name of a tensor in a transformers key and value cache, as ONNX exporters spell it."""


class Numbered(str):
    """A name that was made up from a position, which a graph may count from 1."""


@dataclasses.dataclass(frozen=True)
class Call:
    """One set of arguments, in the order of `forward`'s parameters."""

    args: dict[str, Any]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, module: torch.nn.Module, given: object) -> Call:
        args: tuple[Any, ...] = ()
        kwargs: dict[str, Any] = {}
        if isinstance(given, Mapping):
            kwargs = dict(given)
        elif isinstance(given, tuple):
            args = given
        elif _is_array(given):
            args = (given,)
        else:
            raise _options.wrong_type("An input", "a tensor, a tuple of arguments or a dict of keywords", given)
        names = _parameters(module, args, kwargs)
        positional = [names[at] if at < len(names) else Numbered(f"input_{at}") for at in range(len(args))]
        ordered = {name: kwargs[name] for name in names if name in kwargs} | kwargs
        call = cls(dict(zip(positional, args, strict=True)), ordered).map(lambda tensor: tensor)
        if not call.tensors():
            raise ValueError("An input holds no tensor.")
        return call

    def tensors(self) -> Named:
        return dict(_leaves(self.args | self.kwargs, ""))

    def map(self, change: Callable[[torch.Tensor], Any]) -> Call:
        return Call(_mapped(self.args, change), _mapped(self.kwargs, change))

    def outputs(self, module: torch.nn.Module) -> Named:
        """Inputs and outputs are copied, since a module may write to the one and use the other again."""
        copy = self.map(lambda tensor: tensor.detach().clone())
        outputs = named_outputs(module(*copy.args.values(), **copy.kwargs))
        # An output of a graph cannot have the name of an input.
        taken, copies = {*self.tensors(), *outputs}, {}
        for name, tensor in outputs.items():
            if name in self.tensors():
                while name in taken:
                    name += "_out"
                taken.add(name)
            copies[name] = tensor.detach().to("cpu", copy=True)
        return copies


def named_outputs(result: object) -> Named:
    """By their keys or fields, or else `output`, or `output_0`, `output_1` and so on."""
    if isinstance(result, list | tuple) and not hasattr(result, "_fields"):
        result = {Numbered(f"output_{at}"): member for at, member in enumerate(result)}
    elif _is_array(result):
        result = {"output": result}
    leaves = list(_leaves(result, ""))
    if not leaves:
        raise TypeError(f"The module must return tensors, or tuples or dicts of them, not {type(result).__name__}.")
    if len(dict(leaves)) < len(leaves):
        raise ValueError(f"Two of the module's outputs have one name: {', '.join(name for name, _ in leaves)}.")
    return dict(leaves)


def require_module(module: object) -> None:
    if not is_module(module):
        raise _options.wrong_type("module", "an nn.Module", module)


def require_values(module: torch.nn.Module) -> None:
    if absent := [name for name, it in (*module.named_parameters(), *module.named_buffers()) if it.is_meta]:
        raise ValueError(f"{absent[0]} is on the meta device and has no values. Load the module's weights first.")


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each submodule is in the mode that it had."""
    import torch

    require_values(module)
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        # Through `train`, which a module may override, and from the top down.
        for part, was_training in modes.items():
            if part.training != was_training:
                part.train(was_training)


def _parameters(module: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    """The names of `forward`'s parameters, once the arguments are known to fit them."""
    try:
        signature = inspect.signature(module.forward)
    except ValueError:  # TorchScript
        return []
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(f"An input does not fit {type(module).__name__}.forward: {error}.") from None
    return [name for name, it in signature.parameters.items() if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]


def _is_array(value: object) -> bool:
    return is_instance(value, "torch", "Tensor") or is_instance(value, "numpy", "ndarray")


def _leaves(value: Any, name: str, ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, torch.Tensor]]:
    members: Mapping[Any, Any] = {}
    if _is_array(value):
        yield name, value
    elif is_instance(value, "transformers.cache_utils", "Cache"):
        yield from _cached(value)
    elif isinstance(value, Mapping):
        members = value
    elif dataclasses.is_dataclass(value):
        members = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, list | tuple):
        members = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    elif id(value) not in ancestors:
        members = _attributes(value)
    for key, member in members.items():
        path = f"{name}.{key}" if name else key if isinstance(key, Numbered) else str(key)
        yield from _leaves(member, path, (*ancestors, id(value)))


def _attributes(value: object) -> dict[str, Any]:
    """Those of an object such as a distribution, whose tensors would otherwise go unchecked and unexported."""
    # Among torch's own classes are the symbolic numbers of a trace, which lead to all of its state.
    if callable(value) or isinstance(value, ModuleType) or type(value).__module__ == "torch":
        return {}
    state = object.__getstate__(value)
    parts = state if isinstance(state, tuple) else (state,)  # With slots, there are two dicts.
    return {key: member for part in parts if isinstance(part, dict) for key, member in part.items()}


def _cached(cache: Any) -> Iterator[tuple[str, torch.Tensor]]:
    parts = {"": cache}
    if hasattr(cache, "cross_attention_cache"):
        parts = {"decoder.": cache.self_attention_cache, "encoder.": cache.cross_attention_cache}
    for at, layers in enumerate(zip(*(getattr(part, "layers", ()) for part in parts.values()), strict=False)):
        for part, layer in zip(parts, layers, strict=True):
            for kind in "key", "value":
                if (tensor := getattr(layer, kind + "s", None)) is not None:
                    yield CacheName(f"present.{at}.{part}{kind}"), tensor


def _mapped(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    import torch

    if _is_array(value):
        tensor = torch.as_tensor(value)
        if tensor.is_meta:
            raise ValueError("An input is on the meta device and has no values.")
        return change(tensor)
    if isinstance(value, Mapping):
        return {key: _mapped(member, change) for key, member in value.items()}
    if isinstance(value, list | tuple):
        members = [_mapped(member, change) for member in value]
        return value._make(members) if hasattr(value, "_make") else type(value)(members)
    return value
