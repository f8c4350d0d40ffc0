"""Ctrl-C in a call that waits for a rank that never comes."""

import os
import signal as signals
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import assert_equal, await_signal, eventually, on_ranks, signal
from torch.nn.parallel import DistributedDataParallel


def press_ctrl_c_once_blocked(then=lambda: None):
    """The main thread is taken to be blocked once it stays at one instruction for a while."""

    def place():
        frame = sys._current_frames()[threading.main_thread().ident]
        return frame.f_code, frame.f_lasti

    def stays():
        before = place()
        time.sleep(0.3)
        return place() == before

    def press():
        eventually(stays)
        os.kill(os.getpid(), signals.SIGINT)
        then()

    threading.Thread(target=press, daemon=True).start()


CALLS = {
    "blocking": lambda _: dist.all_reduce(torch.ones(4)),
    "work": lambda _: dist.all_reduce(torch.ones(4), async_op=True).wait(),
    "future": lambda _: dist.all_reduce(torch.ones(4), async_op=True).get_future().wait(),
    "receive": lambda _: dist.recv(torch.ones(4), 1),
    "backward": lambda loss: loss.backward(),
    "start-up": lambda _: dist.new_group(),
}


@pytest.mark.parametrize("call", CALLS)
@on_ranks(2)
def test_ctrl_c_interrupts_a_waiting_call(rank, ranks, call):
    other = dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if rank == 0:
        # As a notebook does before each cell.
        signals.signal(signals.SIGINT, signals.default_int_handler)
        press_ctrl_c_once_blocked()
        with pytest.raises(KeyboardInterrupt):
            CALLS[call](loss)
        signal("interrupted")
    await_signal("interrupted")
    dist.barrier(other)


@on_ranks(2)
def test_a_programs_own_handler_lets_the_call_finish(rank, ranks):
    handled = []
    tensor = torch.ones(4)
    if rank == 0:
        signals.signal(signals.SIGINT, lambda *_: handled.append(True))
        press_ctrl_c_once_blocked(then=lambda: (time.sleep(1.2), signal("pressed")))
    else:
        await_signal("pressed")
    dist.all_reduce(tensor)
    assert_equal(tensor, torch.full((4,), 2.0))
    assert len(handled) == (rank == 0)


@on_ranks(2)
def test_calls_after_a_ctrl_c_that_was_caught_are_left_alone(rank, ranks):
    if rank == 0:
        signals.signal(signals.SIGINT, signals.default_int_handler)
        press_ctrl_c_once_blocked(then=lambda: (time.sleep(1.2), signal("pressed")))
        future = dist.barrier(async_op=True).get_future()
        with pytest.raises(KeyboardInterrupt):
            time.sleep(60)
        time.sleep(1)
        future.wait()
    else:
        await_signal("pressed")
        dist.barrier()
    dist.barrier()
