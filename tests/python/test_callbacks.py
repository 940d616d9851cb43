"""The callbacks, in real trainers whose saves are sound or spoilt."""

import lightning
import peft
import pytest
import torch
import transformers as tf
from lightning.pytorch.callbacks import ModelCheckpoint

import samemodel.lightning
import samemodel.transformers


class Spoiling(tf.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        state = {name: value.half().float() for name, value in self.model.state_dict().items()}
        super()._save(output_dir, state if self.state.global_step == 2 else state_dict)


@pytest.mark.parametrize("has_adapter", [False, True])
@pytest.mark.parametrize("kind", [tf.Trainer, Spoiling])
def test_trainer(kind, has_adapter, tmp_path):
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    model = tf.GPT2LMHeadModel(tf.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    trainer = kind(
        peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True)) if has_adapter else model,
        tf.TrainingArguments(tmp_path, max_steps=3, save_steps=1, report_to="none", use_cpu=True),
        train_dataset=[{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(16, (8, 8))],
        callbacks=[samemodel.transformers.CheckSaves()],
    )
    if kind is Spoiling:
        with pytest.raises(RuntimeError, match=r"checkpoint-2 does not hold the model"):
            trainer.train()
    else:
        trainer.train()
    assert trainer.state.global_step == (2 if kind is Spoiling else 3)


class Module(lightning.LightningModule):
    def __init__(self, spoils):
        super().__init__()
        self.net, self.spoils = torch.nn.Linear(4, 4), spoils

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def on_save_checkpoint(self, checkpoint):
        if self.spoils and self.global_step == 2:
            del checkpoint["state_dict"]["net.bias"]


@pytest.mark.parametrize("spoils", [False, True])
def test_lightning(spoils, tmp_path):
    callbacks = [ModelCheckpoint(tmp_path, every_n_train_steps=1), samemodel.lightning.CheckSaves()]
    trainer = lightning.Trainer(max_steps=3, accelerator="cpu", logger=False, callbacks=callbacks)
    batches = torch.utils.data.DataLoader(torch.randn(8, 4), 2)
    if spoils:
        with pytest.raises(RuntimeError, match=r"(?s)step=2.ckpt does not hold the model.*net.bias"):
            trainer.fit(Module(spoils), batches)
    else:
        trainer.fit(Module(spoils), batches)
    assert trainer.global_step == (2 if spoils else 3)
