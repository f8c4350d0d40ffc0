"""What callbacks start has the same order on all ranks, or is an error.

Rank 0 is *early*: it attaches its callbacks to pending futures, since rank 1 starts nothing until
then. Rank 1 is *late*: it waits for each future first, so that its callbacks run at once.
"""

import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import assert_equal, await_signal, eventually, on_ranks, signal
from torch import nn
from torch.distributed import DistBackendError
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode


class Sums:
    """Sums of one shape, which give a wrong result, and no error, if two change places."""

    def __init__(self, rank, group=None):
        self.rank, self.group, self.tensors = rank, group, {}
        if rank == 1:
            await_signal("rank 0 is done")

    def start(self, value, group=None):
        tensor = self.tensors[value] = torch.tensor([float(value)])
        return dist.all_reduce(tensor, group=group or self.group, async_op=True).get_future()

    def then(self, future, callback, how="then"):
        if self.rank == 1:
            future.wait()
        return getattr(future, how)(callback)

    def starter(self, value, group=None):
        return lambda _: self.start(value, group)

    def check(self, *values):
        signal("rank 0 is done")
        dist.barrier()
        assert {key: each.item() for key, each in self.tensors.items()} == {
            value: 2 * value for value in values
        }


@pytest.mark.parametrize("how", ["then", "add_done_callback"])
@on_ranks(2)
def test_a_callback_comes_before_the_next_call(rank, ranks, how):
    sums = Sums(rank)
    for value in (1, 100):
        sums.then(sums.start(value), sums.starter(10 * value), how)
    sums.check(1, 10, 100, 1000)


@on_ranks(2)
def test_callbacks_come_in_the_order_of_their_attachment(rank, ranks):
    sums = Sums(rank)
    first, second = sums.start(1), sums.start(2)
    sums.then(second, sums.starter(4))
    child = sums.then(first, sums.starter(8))
    sums.then(first, sums.starter(16))
    sums.start(32)
    sums.then(sums.then(child, sums.starter(64)), sums.starter(128))
    sums.then(first, lambda _: sums.start(256).then(sums.starter(512)))
    sums.start(1024)
    sums.check(*(1 << power for power in range(11)))


@on_ranks(2)
def test_sparse_sums_and_barriers_may_be_queued_or_in_callbacks(rank, ranks):
    sums = Sums(rank)
    sparse = [torch.tensor([0.0, value]).to_sparse() for value in (2, 4)]
    sums.then(sums.start(1), lambda _: (dist.all_reduce(sparse[0]), dist.barrier()))
    dist.all_reduce(sparse[1], async_op=True)
    barrier = dist.barrier(async_op=True)
    signal("rank 0 is done")
    barrier.wait()
    assert [each.to_dense()[1] for each in sparse] == [4, 8]


@on_ranks(2)
def test_a_failed_callback_or_a_refused_call_holds_up_nothing(rank, ranks):
    sums = Sums(rank)
    failed = sums.then(sums.start(1), lambda _: 1 / 0)
    with pytest.raises(DistBackendError, match="float32"):
        try:
            work = dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND, async_op=True)
            sums.start(2)
        finally:
            signal("rank 0 is done")
        work.wait()
    if rank == 1:
        sums.start(2)
    sums.check(1, 2)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        failed.wait()


@pytest.mark.parametrize("widths", [[64] * 5, [64, 48, 80, 56, 72]])
@on_ranks(2)
def test_power_sgd_with_several_buckets(rank, ranks, widths):
    torch.manual_seed(0)
    layers = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.01)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    torch.manual_seed(rank)
    for step in range(12):
        model.zero_grad()
        loss = model(torch.randn(8, widths[0])).square().mean()
        hold_back_rank_1(rank, layers, step)
        loss.backward()
        mine = torch.cat([each.grad.flatten() for each in model.parameters()])
        dist.all_gather(both := [torch.empty_like(mine) for _ in range(ranks)], mine)
        assert_equal(*both)
    assert len(state.p_memory_dict) > 2


def hold_back_rank_1(rank, layers, step):
    """Rank 1 begins its backward pass only when that of rank 0 has reached the first layer."""
    if rank == 1:
        await_signal(f"first layer {step}")
    else:
        layers[0].weight.register_hook(lambda _: signal(f"first layer {step}"))


@pytest.mark.parametrize("hook", [None, "allreduce_hook", "fp16_compress_hook"])
@on_ranks(2)
def test_the_backward_pass_does_not_wait_for_its_buckets(rank, ranks, hook):
    layers = nn.Sequential(*(nn.Linear(64, 64) for _ in range(5)))
    model = DistributedDataParallel(layers, bucket_cap_mb=0.01)
    if hook:
        model.register_comm_hook(None, getattr(default_hooks, hook))
    for step in range(3):
        loss = model(torch.randn(8, 64)).sum()
        hold_back_rank_1(rank, layers, step)
        loss.backward()
    assert len(model._get_ddp_logging_data()["rebuilt_bucket_sizes"].split()) > 2


@on_ranks(2)
def test_queued_calls_run_while_the_application_does_not_call(rank, ranks):
    sums = Sums(rank)
    for value in (1, 2, 4):
        sums.then(sums.start(value), lambda _: None)
    signal("rank 0 is done")
    eventually(lambda: sums.tensors[4] == 8)


@on_ranks(2)
def test_a_callback_holds_up_neither_other_groups_nor_messages(rank, ranks):
    other = dist.new_group()
    if rank == 0:
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: 5)
    dist.barrier(other)
    (dist.send if rank == 0 else dist.recv)(torch.ones(1), 1 - rank)
    if rank == 0:
        assert future.wait() == 5
    else:
        dist.all_reduce(torch.ones(1))


@on_ranks(2)
def test_callbacks_may_use_another_group(rank, ranks):
    other = dist.new_group()
    sums = Sums(rank)
    for value in (1, 8):
        sums.then(
            sums.start(value), lambda _, v=value: sums.start(2 * v, other).then(sums.starter(4 * v))
        )
    sums.check(1, 2, 4, 8, 16, 32)


@pytest.mark.parametrize("source", ["other group", "receive"])
@on_ranks(2)
def test_a_race_with_a_callback_that_cannot_be_ordered_is_an_error(rank, ranks, source):
    other = dist.new_group()
    sums = Sums(rank)
    if source == "other group":
        future = sums.start(1, other)
    else:
        future = (dist.isend if rank else dist.irecv)(torch.ones(1), 1 - rank).get_future()
    with pytest.raises(RuntimeError, match="callback started a collective on one rank"):
        started = sums.then(future, lambda _: sums.start(2).wait())
        following = sums.start(4)
        signal("rank 0 is done")
        following.wait()
    with pytest.raises(RuntimeError):
        started.wait()


@pytest.mark.parametrize("same_code", [False, True])
@on_ranks(2)
def test_unordered_callbacks_that_change_places_give_no_result(rank, ranks, same_code):
    def first(_):
        dist.all_reduce(torch.ones(1))

    def second(_):
        dist.all_reduce(torch.ones(1))

    futures = [torch.futures.Future() for _ in range(2)]
    sums = [futures[0].then(first), futures[1].then(first if same_code else second)]
    futures[rank].set_result(None)
    with pytest.raises(RuntimeError, match=r"different callbacks|aborted"):
        sums[rank].wait()


@on_ranks(2)
def test_unordered_callbacks_may_change_places_on_all_ranks(rank, ranks):
    signal("rank 0 is done")
    sums = Sums(rank)
    futures = [torch.futures.Future() for _ in range(2)]
    started = [each.then(sums.starter(value)) for value, each in enumerate(futures, 1)]
    for index in (1, 0):
        futures[index].set_result(None)
        started[index].wait().wait()
    sums.check(1, 2)


@on_ranks(2)
def test_unordered_callbacks_may_differ_or_pass_one_that_starts_nothing(rank, ranks):
    signal("rank 0 is done")
    sums = Sums(rank)
    source = torch.futures.Future()
    source.set_result(None)
    source.then(sums.starter(1) if rank == 0 else lambda _: sums.start(1)).wait().wait()
    if rank == 0:
        torch.futures.Future().then(print)
    source.then(lambda _: sums.then(sums.start(2), lambda _: sums.start(4).wait())).wait().wait()
    sums.check(1, 2, 4)


@pytest.mark.parametrize("tag", [0, 1])
@on_ranks(2)
def test_a_send_that_would_overtake_that_of_a_callback_is_an_error(rank, ranks, tag):
    sums = Sums(rank)
    future = sums.start(1)
    if rank == 0:
        future = future.then(lambda _: dist.send(torch.tensor(5), 1, tag=tag))
        dist.isend(torch.tensor(6), 1)
        signal("rank 0 is done")
    if tag == 1 and rank == 1:
        for its_tag, expected in [(1, 5), (0, 6)]:
            dist.recv(tensor := torch.tensor(0), 0, tag=its_tag)
            assert tensor == expected
    elif tag == 0:
        with pytest.raises(RuntimeError, match=["change places", "rank 0"][rank]):
            future.wait()
            dist.barrier()


@pytest.mark.parametrize("which", ["earlier", "later", "receive"])
@on_ranks(2)
def test_a_callback_may_wait_for_a_future_that_it_had_already(rank, ranks, which):
    if rank == 1:
        await_signal("attached")
        dist.all_reduce(torch.ones(1))
        await_signal("waiting")
        (
            dist.send(torch.tensor([2.0]), 0)
            if which == "receive"
            else dist.all_reduce(torch.ones(1))
        )
        return

    def second():
        tensor = torch.ones(1)
        work = (
            dist.irecv(tensor, 1) if which == "receive" else dist.all_reduce(tensor, async_op=True)
        )
        return work.get_future()

    def wait(_):
        signal("waiting")
        return awaited.wait()[0]

    first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    awaited = second() if which != "later" else None
    result = first.then(wait)
    awaited = awaited or second()
    signal("attached")
    assert result.wait() == 2


@on_ranks(2)
def test_the_callback_of_a_receive_may_wait_for_another(rank, ranks):
    if rank == 1:
        for tag, name in enumerate(["attached", "waiting"]):
            await_signal(name)
            dist.send(torch.tensor(tag + 5), 0, tag=tag)
        return
    first, second = (dist.irecv(torch.tensor(0), 1, tag=tag).get_future() for tag in range(2))
    result = first.then(lambda _: (signal("waiting"), second.wait()[0]))
    signal("attached")
    assert result.wait()[1] == 6


@on_ranks(2)
def test_a_callback_that_never_returns_fails_the_calls_behind_it(rank, ranks):
    if rank == 1:
        await_signal("attached")
        dist.all_reduce(torch.ones(1))
        await_signal("failed")
        return
    release = threading.Event()
    first = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    first.then(lambda _: release.wait())
    queued = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    signal("attached")
    first.wait()
    dist.group.WORLD.set_timeout(timedelta(milliseconds=100))
    for wait in (dist.barrier, queued.wait):
        with pytest.raises(DistBackendError, match="callback has not returned"):
            wait()
    release.set()
    signal("failed")


@on_ranks(2)
def test_abort_ends_queued_calls(rank, ranks):
    if rank == 1:
        await_signal("aborted")
        return
    store = dist.distributed_c10d._get_default_store()
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(lambda _: None)
    work = dist.all_reduce(torch.ones(1), async_op=True)
    dist.distributed_c10d._abort_process_group()
    store.set("aborted", "")
    with pytest.raises(DistBackendError, match="aborted"):
        work.wait()


@on_ranks(2)
def test_futures_keep_no_tensor_and_others_are_unchanged(rank, ranks):
    tensor = torch.ones(3)
    alive = weakref.ref(tensor.untyped_storage())
    dist.all_reduce(tensor, async_op=True).get_future().then(lambda done: done.value()).wait()
    del tensor
    eventually(lambda: alive() is None)

    future, seen = torch.futures.Future(), []
    future.add_done_callback(seen.append)
    child = future.then(lambda done: (done.wait() + 1, threading.get_ident()))
    future.set_result(1)
    assert seen == [future] and child.value() == (2, threading.get_ident())
    with pytest.raises(TypeError):
        future.then(None)


@on_ranks(2)
def test_dispatch_modes_see_nothing_of_callbacks(rank, ranks):
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    sums = Sums(rank)
    future = sums.start(1)
    with Recorder():
        child = sums.then(future, lambda _: 5)
        signal("rank 0 is done")
        assert child.wait() == 5
    assert not seen
