"""The values of a live model, and what its modules say of their names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ._extras import is_module

if TYPE_CHECKING:
    import torch


@dataclass
class State:
    label: str
    values: dict[Any, Any] = field(default_factory=dict)
    #: Dotted paths that are compared only if the other side has them too.
    incidental: set[str] = field(default_factory=set)
    #: Dotted paths that the export may lack.
    dispensable: set[str] = field(default_factory=set)
    #: Each module, with the prefix of its paths and its state dict.
    _modules: list[tuple[str, torch.nn.Module, dict[str, Any]]] = field(default_factory=list)

    @classmethod
    def of(cls, model: Any) -> State:
        """`model` is a module or a mapping."""
        state = cls(type(model).__name__)
        state.values = state._unfold(model if is_module(model) else dict(model), "", ())
        return state

    def allow_missing_frozen(self) -> None:
        if not self._modules:
            raise TypeError("allow_missing_frozen needs an nn.Module, since a state dict does not say what is frozen.")
        for prefix, module, values in self._modules:
            self.dispensable.update(prefix + name for name in _frozen(module, values))

    def _unfold(self, value: Any, prefix: str, ancestors: tuple[int, ...]) -> Any:
        """`value` with its modules as dicts. Any other container is left for pickling."""
        if is_module(value):
            # The parameters themselves, so that a tie shows even on a device that has no addresses.
            values = dict(value.state_dict(keep_vars=True))
            self._modules.append((prefix, value, values))
            caches = dict(_caches(value, values))
            self.incidental.update(prefix + name for name in caches)
            values.update(caches)
            return values
        if type(value) is dict and id(value) not in ancestors and len(ancestors) < 100:
            return {key: self._unfold(it, f"{prefix}{key}.", (*ancestors, id(value))) for key, it in value.items()}
        return value


def _caches(module: torch.nn.Module, state: Mapping[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    """The buffers that no state dict holds. An older checkpoint may still have them."""
    saved = {id(value) for value in state.values()}
    for name, buffer in module.named_buffers(remove_duplicate=False):
        if name not in state and id(buffer) not in saved:
            yield name, buffer


def _frozen(module: torch.nn.Module, state: Mapping[str, Any]) -> Iterator[str]:
    """The names in `state` that belong to a module with parameters, all of them frozen."""
    parts = module.named_modules(remove_duplicate=False)
    frozen = {name: part for name, part in parts if {it.requires_grad for it in part.parameters()} == {False}}
    # A wrapper's hook may rename what it saves, so a tensor is known by what it is as well as by its name.
    held = {id(it) for part in frozen.values() for it in (*part.parameters(), *part.buffers())}
    paths = {name for name, _ in (*module.named_parameters(remove_duplicate=False), *module.named_buffers())}
    for name, value in state.items():
        owners = ("", *(name[:at] for at, letter in enumerate(name) if letter == "."))
        is_frozen = any(owner in frozen for owner in owners) or (name not in paths and id(value) in held)
        if is_frozen and not getattr(value, "requires_grad", False):
            yield name
