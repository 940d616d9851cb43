"""Lending modules and dicts to the engine, which reads them as it would read their `torch.save` file."""

from __future__ import annotations

import io
import pickle
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from . import _arrays, _configured, _native, _options, _transformers
from ._extras import is_module
from ._options import Location
from ._state import State, state_dict

if TYPE_CHECKING:
    import torch

Model: TypeAlias = "Location | torch.nn.Module | Mapping[Any, Any]"
Word: TypeAlias = str | _native.LiveModel


class Side(NamedTuple):
    word: Word
    #: What it stands for, if that is live.
    state: State | None


class Description(NamedTuple):
    """The engine's `live::Description`."""

    label: str
    pickle: bytes
    arrays: list[_native._Array]
    incidental: set[str]
    dispensable: set[str]
    config: tuple[str, str | None] | None
    rebuilt: list[tuple[str, _native._Array, _native._Array | None]]


def lend(role: str, model: object, *, label: str = "") -> Word:
    """What stands for `model` in a command line."""
    form = _state_or_location(role, model)
    if label and isinstance(form, State):
        form.label = label
    return _side(form).word


def lend_pair(source: Model, export: Model, variant: str | None, *, allow_missing_frozen: bool = False) -> list[Side]:
    """Both sides of a comparison. A transformers model takes the one of its two forms that the other side has."""
    forms = [_state_or_location("source", source), _state_or_location("export", export)]
    if allow_missing_frozen:
        if isinstance(forms[0], str):
            raise TypeError("allow_missing_frozen needs a live source, since a file does not say what was frozen.")
        forms[0].allow_missing_frozen()
    for model, form, opposite in (source, *forms), (export, *forms[::-1]):
        if isinstance(form, State) and (configured := _configured.inside(model)) is not None:
            form.config = _configured.as_json(configured)
            if isinstance(opposite, str):
                form.rebuilt = _configured.rebuilt_buffers(configured)
    pretrained = [_transformers.pretrained_in(model) for model in (source, export)]
    for ours, theirs in (0, 1), (1, 0):
        live = forms[ours]
        if isinstance(live, State) and pretrained[ours] is not None and pretrained[theirs] is None:
            other = _side(forms[theirs])
            alike = _transformers.form_like(other.word, variant, pretrained[ours], live)
            sides = {theirs: other, ours: _side(replace(alike, config=live.config, rebuilt=live.rebuilt))}
            return [sides[0], sides[1]]
    return [_side(form) for form in forms]


def forms_of(model: Model) -> Iterator[Model | State]:
    """`model`, and then what `save_pretrained` would write of it."""
    yield model
    if (pretrained := _transformers.pretrained_in(model)) is not None:
        yield _transformers.as_written(pretrained)


def _state_or_location(role: str, model: object) -> State | str:
    if isinstance(model, State):
        return model
    if is_module(model) or isinstance(model, Mapping):
        return State.of(model)
    try:
        return _options.location(role, model)
    except TypeError:
        raise _options.wrong_type(role, "a path, an address, an nn.Module or a dict of arrays", model) from None


def _side(form: State | str) -> Side:
    if isinstance(form, str):
        return Side(form, None)
    pickler = _Pickler(stream := io.BytesIO())
    try:
        pickler.dump(form.values)
    except (pickle.PicklingError, AttributeError, TypeError, RecursionError) as error:
        raise TypeError(f"The {form.label} holds a value that torch.save could not save either: {error}") from error
    rebuilt = [
        (name, _array(held), None if built is None else _array(built)) for name, (held, built) in form.rebuilt.items()
    ]
    description = Description(
        form.label, stream.getvalue(), pickler.arrays, form.incidental, form.dispensable, form.config, rebuilt
    )
    return Side(_native.LiveModel(description), form)


def _array(tensor: torch.Tensor) -> _native._Array:
    described = _arrays.describe(tensor)
    assert described is not None
    return described[1]


class _Pickler(pickle.Pickler):
    """Writes a number for each array, and a state dict for each module. Nothing ever unpickles the result."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, protocol=4)
        self.arrays: list[_native._Array] = []
        # The value is held, since its key may be an address or an id that another could then be given.
        self.seen: dict[Hashable, tuple[int, object]] = {}

    def persistent_id(self, value: object) -> int | None:
        if type(value) is str or (described := _arrays.describe(value)) is None:
            return None
        key, array = described
        if key not in self.seen:
            self.seen[key] = len(self.arrays), value
            self.arrays.append(array)
        return self.seen[key][0]

    def reducer_override(self, value: Any) -> Any:
        if is_module(value):
            return OrderedDict, (), None, None, iter(state_dict(value).items())
        if isinstance(value, defaultdict | MappingProxyType):  # Pickle refuses a proxy, and a factory that is a lambda.
            return OrderedDict, (), None, None, iter(value.items())
        return NotImplemented
