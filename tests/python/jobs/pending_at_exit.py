"""Ends rank 0 in each of several ways while work is pending, and prints what rank 1 then got.

After an error, rank 1 makes its calls only once rank 0 has gone, so an exit that waits never ends.
"""

import json
import multiprocessing
import os
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

SIZE = 1 << 22
# Longer than an exit waits for a receive.
LATENESS = 2.5


def submit():
    dist.irecv(torch.ones(1), 1)  # Its message never comes.
    dist.isend(torch.full((SIZE,), 7.0), 1)
    return dist.all_reduce(torch.ones(3), async_op=True)


def submit_with_callback():
    submit().get_future().then(lambda _: dist.all_reduce(torch.full((3,), 2.0)))
    dist.all_reduce(torch.full((3,), 3.0), async_op=True)


def returns():
    submit()
    for value in (2.0, 3.0):
        dist.all_reduce(torch.full((3,), value), async_op=True)


def exits_with_0():
    submit_with_callback()
    sys.exit(0)


def catches_an_exit():
    with suppress(SystemExit):
        sys.exit(3)
    submit_with_callback()


def raises():
    submit_with_callback()
    raise ValueError("this is meant to fail")


def exits_with_3():
    submit_with_callback()
    sys.exit(3)


def raises_system_exit():
    # Older Pythons cannot see this exit's status, and so would wait for a callback.
    submit_with_callback() if sys.version_info >= (3, 12) else returns()
    raise SystemExit(3)


WAYS = {
    "returns": returns,
    "exits_with_0": exits_with_0,
    "catches_an_exit": catches_an_exit,
    "has_callbacks": submit_with_callback,
    "forked_returns": submit_with_callback,
    "raises": raises,
    "exits_with_3": exits_with_3,
    "raises_system_exit": raises_system_exit,
    "forked_raises": raises,
}
folder = Path(sys.argv[1])


def join(name, rank):
    store = dist.FileStore(str(folder / f"{name}.store"))
    dist.init_process_group("hccl", None, timedelta(seconds=600), 2, rank, store)
    dist.barrier()


def rank_0(name):
    join(name, 0)
    WAYS[name]()


def rank_1(name):
    # Rank 0 may have failed before this rank is out of the barrier.
    try:
        join(name, 1)
        if "raises" in name or name == "exits_with_3":
            while not (folder / f"{name}.gone").exists():
                time.sleep(0.01)
        else:
            time.sleep(LATENESS)
        dist.recv(message := torch.zeros(SIZE), 0)
        sums = [torch.zeros(3) for _ in range(3)]
        for each in sums:
            dist.all_reduce(each)
        right = message.eq(7).all() and [each[0] for each in sums] == [1, 2, 3]
        outcome = "delivered" if right else "wrong"
    except dist.DistBackendError:
        outcome = "failed"
    (folder / f"{name}.outcome").write_text(outcome)


def report(firsts, seconds):
    outcomes = {}
    for name, first in firsts.items():
        if isinstance(first, int):
            code = os.waitstatus_to_exitcode(os.waitpid(first, 0)[1])
        else:
            code = first.join() or first.exitcode
        (folder / f"{name}.gone").touch()
        seconds[name].join()
        outcomes[name] = [code, (folder / f"{name}.outcome").read_text()]
    print(json.dumps(outcomes))


# These are forked to spare importing PyTorch, but end as any interpreter does.
firsts = {}
for name in WAYS:
    if not name.startswith("forked"):
        firsts[name] = os.fork()
        if firsts[name] == 0:
            rank_0(name)
            break
else:
    fork = multiprocessing.get_context("fork")
    seconds = {name: fork.Process(target=rank_1, args=(name,)) for name in WAYS}
    forked = {x: fork.Process(target=rank_0, args=(x,)) for x in WAYS if x not in firsts}
    for process in [*seconds.values(), *forked.values()]:
        process.start()
    report(firsts | forked, seconds)
