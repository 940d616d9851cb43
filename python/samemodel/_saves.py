"""What the callbacks for trainers share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from ._commands import compare
from ._extras import is_instance
from ._live import Model
from ._options import CompareOptions, Location

if TYPE_CHECKING:
    import torch


def require_whole(model: torch.nn.Module) -> None:
    """Refuse before the first step what could not be checked at the first save."""
    for name, parameter in model.named_parameters():
        is_flat = any(hasattr(parameter, mark) for mark in ("ds_id", "_fsdp_flattened"))
        if is_flat or is_instance(parameter, "torch.distributed.tensor", "DTensor"):
            advice = "Run `samemodel check` on its checkpoints instead."
            raise NotImplementedError(f"{name} is sharded, so no process can compare it with a checkpoint. {advice}")


def require_saved(model: Model, path: Location, **options: Unpack[CompareOptions]) -> None:
    if not (report := compare(model, path, **options)):
        raise RuntimeError(f"The checkpoint {path} does not hold the model that is being trained.\n\n{report}")
