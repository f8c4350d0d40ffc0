"""Trains with Transformers' Trainer, and again from its checkpoint half way."""

import sys

import llama
import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

STEPS = 6

folder, *backend = sys.argv[1:]
if backend:
    dist.init_process_group(*backend)
texts = torch.randint(llama.VOCABULARY, (64, 8), generator=torch.Generator().manual_seed(0))
data = [{"input_ids": text, "labels": text} for text in texts]


def train(seed, checkpoint=None):
    arguments = TrainingArguments(
        f"{folder}/run-{seed}",
        use_cpu=True,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        logging_steps=1,
        save_steps=STEPS // 2,
        report_to="none",
    )
    trainer = Trainer(llama.make_model(seed), arguments, train_dataset=data, eval_dataset=data)
    trainer.train(resume_from_checkpoint=checkpoint)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [*losses, trainer.evaluate()["eval_loss"]]


whole = train(0)
# Trainer restores the log of the steps before its checkpoint too.
resumed = train(1, f"{folder}/run-0/checkpoint-{STEPS // 2}")[STEPS // 2 :]
result = {"whole": whole, "resumed": resumed}
