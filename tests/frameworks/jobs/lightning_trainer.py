"""Trains and validates with Lightning's DDP, and again from its checkpoint half way."""

import os
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from regression import STEPS, loss_of, make_batch, make_model

folder, *backend = sys.argv[1:]


class Module(lightning.LightningModule):
    def __init__(self, seed):
        super().__init__()
        self.model = make_model(seed)
        self.losses = []

    def prepare_data(self):
        """Having this makes Lightning wait in a monitored barrier, on a Gloo group of its own."""

    def training_step(self, batch):
        return loss_of(self.model, batch)

    def validation_step(self, batch):
        self.log("loss", loss_of(self.model, batch), sync_dist=True)

    def on_validation_end(self):
        self.losses.append(self.trainer.callback_metrics["loss"].item())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


def train(seed, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=DDPStrategy(process_group_backend=backend[0]) if backend else "ddp",
        max_epochs=STEPS,
        callbacks=ModelCheckpoint(f"{folder}/run-{seed}", "{epoch}", save_top_k=-1),
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
    )
    module = Module(seed)
    batches = [make_batch(step, int(os.environ["RANK"])) for step in range(3)]
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    trainer.fit(module, loader, loader, ckpt_path=checkpoint)
    return module.losses


result = {"whole": train(0), "resumed": train(1, f"{folder}/run-0/epoch={STEPS // 2 - 1}.ckpt")}
