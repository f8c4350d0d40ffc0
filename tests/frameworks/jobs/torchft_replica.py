"""Usage: torchft_replica.py NUMBER LIGHTHOUSE FOLDER

A replica of one rank. It starts on a line of input, logs each committed step, and trains until
FOLDER has a file `stop`. Then it saves its weights.
"""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchft
from regression import loss_of, make_batch, make_model
from torchft.checkpointing.pg_transport import PGTransport

TIMEOUT = timedelta(seconds=30)


def train(group):
    number, lighthouse, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
    # The replicas differ, so they become equal only by recovering from one another.
    model = make_model(seed=number)
    adam = torch.optim.Adam(model.parameters(), lr=0.01)

    def load(state):
        model.load_state_dict(state["model"])
        adam.load_state_dict(state["adam"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "adam": adam.state_dict()},
        min_replica_size=1,
        timeout=TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=lighthouse,
        replica_id=f"replica-{number}",
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
    )
    optimizer = torchft.Optimizer(manager, adam)
    input()
    while True:
        optimizer.zero_grad()
        loss = loss_of(model, make_batch(manager.current_step(), number))
        loss.backward()
        # The replicas must agree on their last step.
        stop = torch.tensor([float((folder / "stop").exists())])
        # torchft's DistributedDataParallel would fail an assertion when a peer dies, on Gloo too.
        tensors = [stop, *(parameter.grad for parameter in model.parameters())]
        for work in [manager.allreduce(tensor) for tensor in tensors]:
            work.wait()
        committed = manager.batches_committed()
        optimizer.step()
        if manager.batches_committed() > committed:
            entry = {"replicas": manager.num_participants(), "loss": loss.item()}
            print(json.dumps(entry), flush=True)
            if stop.item():
                break
    torch.save(model.state_dict(), folder / f"weights-{number}")
    manager.shutdown()


if __name__ == "__main__":
    train(torchft.ProcessGroupGloo(TIMEOUT))
