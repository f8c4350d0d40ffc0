"""Trains in a loop with Accelerate, and again from its checkpoint half way."""

import sys

import torch
import torch.distributed as dist
from accelerate import Accelerator
from regression import STEPS, loss_of, make_batch, make_model

folder, *backend = sys.argv[1:]
if backend:
    dist.init_process_group(*backend)


def train(first):
    accelerator = Accelerator(cpu=True)
    model = make_model(seed=first)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01))
    if first:
        accelerator.load_state(f"{folder}/checkpoint")
    losses = []
    for step in range(first, STEPS):
        if step == STEPS // 2 and not first:
            accelerator.save_state(f"{folder}/checkpoint")
            accelerator.wait_for_everyone()
        loss = loss_of(model, make_batch(step, accelerator.process_index))
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        losses += accelerator.gather(loss.detach()).tolist()
    return losses


result = {"whole": train(0), "resumed": train(STEPS // 2)}
