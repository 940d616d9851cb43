"""Lightning, stopped and saved at {stop} while its schedule runs to {total}.

    samemodel resume --steps 8 --stop-after 4 -- \
        python pytorch_lightning_trainer.py {out} --checkpoint {checkpoint} --stop {stop} --total {total}

That is `different`: Lightning saves no random state, so dropout takes another course after the break. With
`--save-rng` it passes. Every stop is at the end of an epoch, since Lightning starts an ordinary loader afresh.
"""

import argparse
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, total: int) -> None:
        super().__init__()
        self.total = total
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        # Not `trainer.estimated_stepping_batches`, which follows `max_steps`.
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=self.total)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class RandomState(lightning.Callback):
    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"torch": torch.get_rng_state()}

    def load_state_dict(self, state_dict: dict[str, torch.Tensor]) -> None:
        torch.set_rng_state(state_dict["torch"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--checkpoint")
    parser.add_argument("--stop", type=int, required=True)
    parser.add_argument("--total", type=int, required=True)
    parser.add_argument("--save-rng", action="store_true")
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    inputs = torch.randn(32, 8)
    loader = DataLoader(TensorDataset(inputs, inputs[:, :3].argmax(1)), batch_size=8, generator=torch.Generator())
    # Saved after `fit` instead, a checkpoint makes the next run cut its first epoch short.
    save = ModelCheckpoint(arguments.out, "last", every_n_train_steps=arguments.stop)
    callbacks: list[lightning.Callback] = [save, RandomState()] if arguments.save_rng else [save]
    trainer = lightning.Trainer(max_steps=arguments.stop, callbacks=callbacks, accelerator="cpu", logger=False)
    trainer.fit(Classifier(arguments.total), loader, ckpt_path=arguments.checkpoint or None)


if __name__ == "__main__":
    main()
