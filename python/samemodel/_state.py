"""The values of a live model, and what its modules say of their names."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from . import _arrays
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
    #: Whether `allow_missing_frozen` has been applied.
    heeds_frozen: bool = False
    config: tuple[str, str | None] | None = None
    #: Each buffer that no file holds, as it is and as the config builds it.
    rebuilt: dict[str, tuple[torch.Tensor, torch.Tensor | None]] = field(default_factory=dict)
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
        self.heeds_frozen = True
        for prefix, module, values in self._modules:
            # Every trainable weight is owed, also one that the module's own `state_dict` filters out.
            self.incidental -= {prefix + name for name, it in module.named_parameters() if it.requires_grad}
            self.dispensable.update(prefix + name for name in _frozen(module, values))

    def _unfold(self, value: Any, prefix: str, ancestors: tuple[int, ...]) -> Any:
        """`value` with its modules as dicts. Any other container is left for pickling."""
        if is_module(value):
            values = state_dict(value)
            self._modules.append((prefix, value, values))
            unsaved = unsaved_of(value, values)
            self.incidental.update(prefix + name for name in unsaved)
            values.update(unsaved)
            return values
        if type(value) is dict and id(value) not in ancestors and len(ancestors) < 100:
            return {key: self._unfold(it, f"{prefix}{key}.", (*ancestors, id(value))) for key, it in value.items()}
        return value


def state_dict(module: torch.nn.Module) -> dict[str, Any]:
    """With the parameters themselves, so that a tie shows even on a device that has no addresses."""
    try:
        return dict(module.state_dict(keep_vars=True))
    except TypeError:  # An override need not take that keyword.
        return dict(module.state_dict())


def unsaved_of(module: torch.nn.Module, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The buffers and parameters that the state dict holds under no name. Another checkpoint may still have them."""

    def view(value: object) -> Hashable:
        return described[0] if (described := _arrays.describe(value)) else id(value)

    tensors = (*module.named_buffers(remove_duplicate=False), *module.named_parameters(remove_duplicate=False))
    absent = {name: tensor for name, tensor in tensors if name not in state}
    saved = set(map(view, state.values())) if absent else set()
    return {name: tensor for name, tensor in absent.items() if view(tensor) not in saved}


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
