"""What a transformers or diffusers model holds besides its weights: its config, and the buffers built from that."""

from __future__ import annotations

import copy
import threading
from typing import TYPE_CHECKING, Any

from ._extras import is_instance
from ._state import state_dict, unsaved_of

if TYPE_CHECKING:
    import torch


def inside(model: Any) -> Any | None:
    """The model with a config that `model` is, or that it wraps for compiling or for data parallelism."""
    if is_instance(model, "torch._dynamo.eval_frame", "OptimizedModule"):
        return inside(model._orig_mod)
    if any(is_instance(model, "torch.nn.parallel", name) for name in ("DataParallel", "DistributedDataParallel")):
        return inside(model.module)
    return (
        model if _is_diffusers(model) or is_instance(model, "transformers.modeling_utils", "PreTrainedModel") else None
    )


def as_json(model: Any) -> tuple[str, str | None]:
    """The config, and the generation config of a model that can generate."""
    if _is_diffusers(model):
        return model.to_json_string(), None
    return model.config.to_json_string(), model.generation_config.to_json_string() if model.can_generate() else None


def rebuilt_buffers(model: Any) -> dict[str, tuple[torch.Tensor, torch.Tensor | None]]:
    """Each buffer that saving leaves out, with what the class builds for it. None where the class cannot be built."""
    buffers = dict(model.named_buffers())
    held = {name: it for name, it in unsaved_of(model, state_dict(model)).items() if name in buffers and not it.is_meta}
    held = {name: it for name, it in held.items() if not _follows_the_input(model, name)}
    if not held:
        return {}
    try:
        built = dict(_without_weights(model).named_buffers(remove_duplicate=False))
    except Exception:  # noqa: BLE001 (a class of the user's may want more arguments, or refuse in any way)
        return {name: (tensor, None) for name, tensor in held.items()}
    return {name: _comparable(tensor, built[name]) for name, tensor in held.items() if name in built}


def _is_diffusers(model: Any) -> bool:
    return is_instance(model, "diffusers.models.modeling_utils", "ModelMixin") and hasattr(model, "to_json_string")


def _follows_the_input(model: Any, name: str) -> bool:
    """Dynamic RoPE rewrites `inv_freq` as it runs, and restores it from `original_inv_freq`."""
    owner, _, leaf = name.rpartition(".")
    kind = str(getattr(model.get_submodule(owner), "rope_type", ""))
    return "original" not in leaf and ("dynamic" in kind or "longrope" in kind)


def _without_weights(model: Any) -> torch.nn.Module:
    """A new model from the same config, whose parameters take no memory."""
    import torch

    thread = threading.get_ident()

    def to_meta(_module: object, _name: str, parameter: Any) -> Any:
        if threading.get_ident() == thread and not parameter.is_meta:
            return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
        return None

    hook = torch.nn.modules.module.register_module_parameter_registration_hook(to_meta)
    with hook, torch.random.fork_rng(devices=[]), torch.device("cpu"):
        cls: Any = type(model)
        fresh: torch.nn.Module = (
            cls.from_config(model.config) if _is_diffusers(model) else cls(copy.deepcopy(model.config))
        )
    return fresh


def _comparable(held: torch.Tensor, built: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`module.to(dtype)` casts buffers too, and a table of positions grows with the longest input so far."""
    if held.dim() == built.dim():
        held = held[tuple(map(slice, built.shape))]
    return held, built.to(held.dtype)
