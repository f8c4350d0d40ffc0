"""Ends two ranks' interpreters in each of several ways, and prints their exit codes.

The ranks are forked, to spare importing PyTorch each time, but end as any interpreter does.
"""

import atexit
import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time

import torch
import torch.distributed as dist


def idle(rank):
    dist.all_reduce(torch.ones(3), async_op=True).get_future().wait()


def destroyed(rank):
    idle(rank)
    dist.destroy_process_group()


def callbacks_running(rank):
    for _ in range(50):
        work = dist.all_reduce(torch.ones(1 << 16), async_op=True)
        work.get_future().then(lambda _: time.sleep(0.002))


def receive_pending(rank):
    dist.irecv(torch.ones(1), 1 - rank).get_future().add_done_callback(lambda _: None)
    dist.barrier()


def callback_waits_in_vain(rank):
    waiting = threading.Event()

    def wait(_):
        waiting.set()
        dist.irecv(torch.ones(1), 1 - rank, tag=1).get_future().wait()

    dist.irecv(torch.ones(1), 1 - rank).get_future().then(wait)
    dist.barrier()
    dist.send(torch.ones(1), 1 - rank)
    waiting.wait()


def used_in_exit_handler(rank):
    atexit.register(destroyed, rank)


def one_rank_fails(rank):
    if rank == 0:
        dist.irecv(torch.ones(1), 1)
        sys.exit(3)
    try:
        dist.barrier()
    except dist.DistBackendError:
        sys.exit(4)


def child_exits(rank):
    idle(rank)
    if (child := os.fork()) == 0:
        sys.exit(5)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
    idle(rank)


def returns_while_its_peer_works(rank):
    store = dist.FileStore(f"{folder}/multiprocessing")
    dist.init_process_group("hccl", store=store, rank=rank, world_size=2)
    dist.barrier()
    time.sleep(0.5 * rank)
    dist.broadcast(torch.ones(3), 0)


ways = [idle, destroyed, callbacks_running, receive_pending, used_in_exit_handler, one_rank_fails]
folder = tempfile.mkdtemp(dir=sys.argv[1])
started = {}
for way in [*ways, callback_waits_in_vain, child_exits]:
    for rank in range(2):
        if (child := os.fork()) == 0:
            store = dist.FileStore(f"{folder}/{way.__name__}")
            dist.init_process_group("hccl", store=store, rank=rank, world_size=2)
            way(rank)
            sys.exit()
        started.setdefault(way.__name__, []).append(child)
codes = {
    name: [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
    for name, children in started.items()
}
fork = multiprocessing.get_context("fork")
pair = [fork.Process(target=returns_while_its_peer_works, args=(rank,)) for rank in range(2)]
for process in pair:
    process.start()
for process in pair:
    process.join()
codes["multiprocessing"] = [process.exitcode for process in pair]
print(json.dumps(codes))
