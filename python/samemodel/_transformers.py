"""A transformers model as `save_pretrained` writes it, which may rename, split or transpose what is in memory."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from . import _configured, _native
from ._extras import is_instance
from ._state import State


def pretrained_in(model: Any) -> Any | None:
    model = _configured.inside(model)
    return model if is_instance(model, "transformers.modeling_utils", "PreTrainedModel") else None


def form_like(other: str | _native.LiveModel, variant: str | None, model: Any, live: State) -> State:
    """`live`, or the saved form of `model` if the names and shapes at `other` fit that better.

    Each form is the whole model, so a wrong choice can only fail.
    """
    unwrapped = State.of(model)
    if live.heeds_frozen:
        unwrapped.allow_missing_frozen()
    never_saved = set(model._keys_to_ignore_on_save or ())
    for state in unwrapped, live:
        state.incidental |= never_saved
    if (saved := _saved_form(model, unwrapped)) is None:
        return live
    listing = _native.run(["samemodel", "inspect", *([f"--variant={variant}"] if variant else []), "--", other])
    if variant and not listing.passed:
        listing = _native.run(["samemodel", "inspect", "--", other])
    report = json.loads(listing.render("json"))
    theirs = {it["name"]: tuple(it["shape"]) for it in report.get("contents", []) if "shape" in it}
    lead = _fit(saved.values, theirs) - _fit(unwrapped.values, theirs)
    # Where only square matrices were turned, the headers cannot tell.
    is_undecided = lead == 0 and saved.values.keys() == unwrapped.values.keys()
    is_safetensors = any(it["format"] == "safetensors" for it in report["inputs"])
    return saved if lead > 0 or (is_undecided and is_safetensors) else live


def as_written(model: Any) -> State:
    """The saved form, without the tied names that saving drops."""
    state = State.of(model)
    state.incidental.update(model._keys_to_ignore_on_save or ())
    for dropped, kept in getattr(model, "all_tied_weights_keys", {}).items():
        if dropped in state.values and state.values[dropped] is state.values.get(kept):
            del state.values[dropped]
    return _saved_form(model, state) or state


def _fit(ours: Mapping[str, Any], theirs: Mapping[str, tuple[int, ...]]) -> int:
    """Points for each name that both have: most if it is the same, fewer if a prefix differs."""

    def tails(name: str) -> list[str]:
        return [name[at + 1 :] for at, letter in enumerate(name) if letter == "."]

    endings = {tail: shape for name, shape in theirs.items() for tail in tails(name)} | dict(theirs)
    points = 0
    for name, value in ours.items():
        bare = name.partition(".")[2] if name.count(".") > 1 else name
        if (shape := endings.get(name, endings.get(bare))) is not None:
            points += 1 + (name in theirs) + (name in endings) + (shape == tuple(getattr(value, "shape", ())))
    return points


def _saved_form(model: Any, live: State) -> State | None:
    """None if saving changes nothing."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:  # Before version 5, models were saved as they are.
        return None
    import torch

    from ._views import Views

    tensors = {name: it for name, it in live.values.items() if torch.is_tensor(it) and name not in live.incidental}
    with torch.no_grad(), Views(tensors) as views:
        reverted = revert_weight_conversion(model, dict(tensors))
    if reverted.keys() == tensors.keys() and all(reverted[name] is tensor for name, tensor in tensors.items()):
        return None
    origins = {name: views.origins(tensor) for name, tensor in reverted.items()}
    # What the reversal was not given, or has lost, keeps its name, and so is still accounted for.
    used = frozenset().union(*origins.values())
    left = {name: value for name, value in live.values.items() if name not in used}
    dispensable = {name for name, made_from in origins.items() if made_from and made_from <= live.dispensable}
    incidental = live.incidental - reverted.keys()
    return State(
        live.label, left | reverted, incidental, dispensable | (live.dispensable & left.keys() - reverted.keys())
    )
