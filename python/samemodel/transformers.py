"""A callback for Hugging Face's Trainer."""

from pathlib import Path
from typing import Any, Unpack

from transformers import TrainerCallback

from ._extras import is_instance
from ._options import CompareOptions
from ._saves import require_saved, require_whole


class CheckSaves(TrainerCallback):  # type: ignore[misc]
    """Compares each saved checkpoint with the live model, and stops the run with RuntimeError if they differ.

    `options` are those of `samemodel.compare`.
    """

    def __init__(self, **options: Unpack[CompareOptions]) -> None:
        self.options = options

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **kwargs: Any) -> None:
        require_whole(model)

    def on_save(self, args: Any, state: Any, control: Any, *, model: Any, **kwargs: Any) -> None:
        if not args.should_save:
            return
        if is_instance(model, "peft", "PeftModel"):
            from peft import get_peft_model_state_dict

            model = get_peft_model_state_dict(model)
        require_saved(model, Path(args.output_dir, f"checkpoint-{state.global_step}"), **self.options)
