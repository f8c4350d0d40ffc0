"""Generates with tensor parallelism, saves the sharded model, and goes on from that checkpoint."""

import os
import sys

import llama
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

folder, *backend = sys.argv[1:]
if backend:
    dist.init_process_group(*backend)


def load(path):
    parallel = DistributedConfig(tp_size=int(os.environ["WORLD_SIZE"]))
    return AutoModelForCausalLM.from_pretrained(path, distributed_config=parallel)


def generate(model, prompt):
    return model.generate(torch.tensor([prompt]), max_length=20, do_sample=False)[0].tolist()


unsharded = llama.make_model(0)
unsharded.config.save_pretrained(own := f"{folder}/rank-{os.environ['RANK']}")
torch.save(unsharded.state_dict(), f"{own}/pytorch_model.bin")
model = load(own)
tokens = generate(model, [1, 2, 3, 4])
assert tokens == generate(unsharded, [1, 2, 3, 4])
model.save_pretrained(f"{folder}/checkpoint")
dist.barrier()
resumed = generate(load(f"{folder}/checkpoint"), tokens[:12])
result = {"whole": tokens[4:], "resumed": resumed[12:]}
