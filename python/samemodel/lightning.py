"""A callback for Lightning."""

from typing import Any, Unpack

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import AsyncCheckpointIO

from ._options import CompareOptions, Location
from ._saves import require_saved, require_whole


class CheckSaves(Callback):
    """Compares each saved checkpoint with the live model, and stops the run with RuntimeError if they differ.

    `options` are those of `samemodel.compare`.
    """

    def __init__(self, **options: Unpack[CompareOptions]) -> None:
        self.options = CompareOptions(export_key="state_dict") | options

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require_whole(pl_module)
        if isinstance(trainer.strategy.checkpoint_io, AsyncCheckpointIO):
            raise NotImplementedError("With AsyncCheckpointIO, the model changes before its checkpoint is written.")

        # Lightning has no hook that runs after a save.
        def save_and_check(filepath: Location, *arguments: Any, **keywords: Any) -> None:
            type(trainer).save_checkpoint(trainer, str(filepath), *arguments, **keywords)
            if trainer.is_global_zero:
                require_saved(pl_module, filepath, **self.options)

        vars(trainer)["save_checkpoint"] = save_and_check

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        vars(trainer).pop("save_checkpoint", None)
