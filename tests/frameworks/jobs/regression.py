"""A model and data for the jobs that need no particular ones."""

import torch
from torch import nn

STEPS = 6
BATCH = 4


def make_model(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 65), nn.Tanh(), nn.Linear(65, 1))


def make_batch(step, rank):
    generator = torch.Generator().manual_seed(100 * step + rank)
    inputs = torch.randn(BATCH, 16, generator=generator)
    return inputs, inputs.sum(1, keepdim=True)


def loss_of(model, batch):
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets)
