"""Hugging Face's Trainer, stopped and saved at {stop} while its schedule runs to {total}.

    samemodel resume --steps 10 --stop-after 5 --assert global_step=10 -- \
        python hugging_face_trainer.py {out} --checkpoint {checkpoint} --stop {stop} --total {total}

Add `--ignore-data-skip` to the training command to see a run that starts its epoch again caught.
"""

import argparse
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed


class StopAndSave(TrainerCallback):  # type: ignore[misc]
    """Lowering `max_steps` instead would shorten the schedule too."""

    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= self.step:
            control.should_save = control.should_training_stop = True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out")
    parser.add_argument("--checkpoint")
    parser.add_argument("--stop", type=int, required=True)
    parser.add_argument("--total", type=int, required=True)
    parser.add_argument("--ignore-data-skip", action="store_true")
    arguments = parser.parse_args()

    set_seed(0)
    config = GPT2Config(vocab_size=64, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    Trainer(
        model=GPT2LMHeadModel(config),
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (32, 16))],
        callbacks=[StopAndSave(arguments.stop)],
        args=TrainingArguments(
            output_dir=arguments.out,
            max_steps=arguments.total,
            learning_rate=1e-2,
            per_device_train_batch_size=4,
            logging_steps=2,
            ignore_data_skip=arguments.ignore_data_skip,
            report_to="none",
            use_cpu=True,
        ),
    ).train(resume_from_checkpoint=arguments.checkpoint or None)


if __name__ == "__main__":
    main()
