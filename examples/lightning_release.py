"""A Lightning checkpoint against a release of several files that leaves out a frozen vision encoder.

Needs: pip install 'samemodel[torch]' lightning
"""

import tempfile
from pathlib import Path

import lightning
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samemodel


class Policy(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.vision = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten()).requires_grad_(False)
        self.projector = nn.Linear(144, 32)
        self.decoder = nn.Sequential(nn.GELU(), nn.Linear(32, 7))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, actions = batch
        return nn.functional.mse_loss(self.decoder(self.projector(self.vision(images))), actions)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(parameter for parameter in self.parameters() if parameter.requires_grad)


with tempfile.TemporaryDirectory() as folder:
    checkpoint, release = Path(folder, "last.ckpt"), Path(folder, "release")
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True)
    data = TensorDataset(torch.randn(16, 3, 8, 8), torch.randn(16, 7))
    trainer.fit(trained := Policy(), DataLoader(data, batch_size=4))
    trainer.save_checkpoint(checkpoint)
    release.mkdir()
    for part in "projector", "decoder":
        save_file(trained.get_submodule(part).state_dict(prefix=f"{part}."), release / f"{part}.safetensors")

    # A file does not say what was frozen, so a pattern does. The module knows.
    samemodel.assert_same(checkpoint, release, allow_missing="vision.*")
    model = Policy.load_from_checkpoint(checkpoint)
    print(samemodel.assert_same(model, release, allow_missing_frozen=True))

    print("\nHad the projector been left out too:\n")
    (release / "projector.safetensors").unlink()
    print(report := samemodel.compare(model, release, allow_missing_frozen=True))
    assert report.counts.missing == 2
