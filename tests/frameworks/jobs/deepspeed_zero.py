"""Trains with each stage of DeepSpeed's ZeRO, and again from its checkpoint half way."""

import sys

import deepspeed
import torch
from regression import BATCH, STEPS, loss_of, make_batch, make_model

folder, *backend = sys.argv[1:]
deepspeed.init_distributed(*backend)


def train(stage, first):
    config = {
        "train_micro_batch_size_per_gpu": BATCH,
        "gradient_clipping": 1.0,
        "zero_optimization": {
            "stage": stage,
            # The default buckets take gigabytes, and stage 3 would not shard such small tensors.
            "reduce_bucket_size": 1000,
            "allgather_bucket_size": 1000,
            "stage3_param_persistence_threshold": 0,
        },
    }
    model = make_model(seed=first)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if first:
        engine.load_checkpoint(f"{folder}/stage-{stage}")
    losses = []
    for step in range(first, STEPS):
        if step == STEPS // 2 and not first:
            engine.save_checkpoint(f"{folder}/stage-{stage}")
        loss = loss_of(engine, make_batch(step, engine.global_rank))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    engine.destroy()
    return losses


def train_each_stage(first):
    """Returns the losses in the order of their steps."""
    by_stage = [train(stage, first) for stage in (1, 2, 3)]
    return [loss for step in zip(*by_stage, strict=True) for loss in step]


result = {"whole": train_each_stage(0), "resumed": train_each_stage(STEPS // 2)}
