import os
import threading
import weakref
from datetime import timedelta

import hccl
import pytest
import torch
import torch.distributed as dist
from ranks import assert_equal, await_signal, eventually, on_ranks, signal, values


@on_ranks(2)
def test_work_returns_at_once_and_completes_without_wait(rank, ranks):
    tensor = values(rank, 300, 200).t()
    expected = (values(0, 300, 200) + values(1, 300, 200)).t()
    if rank == 1:
        await_signal("returned")
    work = dist.all_reduce(tensor, async_op=True)
    if rank == 0:
        assert not work.is_completed() and not work.get_future().done()
        signal("returned")
    eventually(lambda: torch.equal(tensor, expected))
    eventually(work.is_completed)
    assert_equal(work.result(), [expected])
    assert_equal(work.get_future().wait(), [expected])


@pytest.mark.parametrize("how", ["blocking", "wait", "timed wait", "future"])
@on_ranks(2)
def test_waiting_releases_the_gil(rank, ranks, how):
    tensor = torch.ones(1)
    if rank == 0:
        threading.Timer(0.2, signal, ["another thread ran"]).start()
    else:
        await_signal("another thread ran")
    work = dist.all_reduce(tensor, async_op=how != "blocking")
    if how == "future":
        work.get_future().wait()
    elif work is not None:
        work.wait(*[timedelta(seconds=60)] * (how == "timed wait"))
    assert tensor == 2


@on_ranks(2)
def test_tensors_live_until_completion_and_no_longer(rank, ranks):
    given, out = values(rank, 1 << 18), torch.zeros(2, 1 << 18)
    alive = weakref.ref(given.untyped_storage())
    if rank == 1:
        await_signal("dropped")
    work = dist.all_gather_into_tensor(out.view(-1), given, async_op=True)
    del given
    if rank == 0:
        assert alive() is not None
        signal("dropped")
    work.wait()
    assert alive() is None
    assert_equal(out, torch.stack([values(r, 1 << 18) for r in range(ranks)]))

    alive = weakref.ref(out.untyped_storage())
    dist.all_reduce(out, async_op=True)
    del out, work
    eventually(lambda: alive() is None)


@on_ranks(3)
def test_many_pending_operations_mix_with_blocking_ones(rank, ranks):
    def make(i, r):
        return values(i + r, 40, 3).to_sparse(1) if i % 10 == 0 else values(i + r, 3, 40).t()

    tensors = [make(i, rank) for i in range(600)]
    works = [dist.all_reduce(t, async_op=i % 77 > 0) for i, t in enumerate(tensors)]
    # Each rank waits in its own way.
    for work in [works, works[::-1], []][rank]:
        assert work is None or work.wait()
    dist.barrier()
    for i, tensor in enumerate(tensors):
        assert_equal(tensor.to_dense(), sum(make(i, r).to_dense() for r in range(ranks)))


@on_ranks(2)
def test_a_callback_may_wait_for_a_collective_of_its_own(rank, ranks):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    if rank == 1:
        await_signal("chained")
    future = dist.all_reduce(torch.tensor(rank + 1.0), async_op=True).get_future().then(again)
    signal("chained")
    assert future.wait() == 6


@on_ranks(2)
def test_threads_use_groups_side_by_side(rank, ranks):
    groups = [dist.new_group() for _ in range(3)]
    tensors = [torch.ones(5) for _ in groups]

    def double(tensor, group):
        for i in range(20):
            work = dist.all_reduce(tensor, group=group, async_op=i % 2 == 0)
            assert work is None or work.wait()

    threads = [threading.Thread(target=double, args=x) for x in zip(tensors, groups, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_equal(torch.stack(tensors), torch.full((3, 5), 2.0**20))


@on_ranks(2)
def test_the_profiler_shows_operations(rank, ranks):
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(3, 4))
        dist.all_to_all_single(torch.ones(6), torch.ones(6), async_op=True).wait()
        (dist.send if rank == 0 else dist.recv)(torch.ones(2), 1 - rank)
    shown = [(e.name, e.input_shapes) for e in profile.events() if e.name.startswith("hccl:")]
    assert shown == [
        ("hccl:all_reduce", [[3, 4]]),
        ("hccl:all_to_all", [[6]]),
        ("hccl:send" if rank == 0 else "hccl:recv", [[2]]),
    ]


@on_ranks(2)
def test_tensors_in_library_memory(rank, ranks):
    def is_mapped(address):
        with open("/proc/self/maps") as maps:
            spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps]
        return any(begin <= address < end for begin, end in spans)

    tensor = hccl.empty(300, 1000, dtype=torch.bfloat16).copy_(values(rank, 300, 1000))
    assert tensor.data_ptr() % os.sysconf("SC_PAGESIZE") == 0
    dist.all_reduce(tensor)
    assert_equal(tensor.float(), values(0, 300, 1000) + values(1, 300, 1000))
    row, address = tensor[1], tensor.data_ptr()
    del tensor
    assert is_mapped(address)
    del row
    assert not is_mapped(address)

    assert hccl.empty((2, 0)).shape == (2, 0)
    assert hccl.empty(3).dtype == torch.get_default_dtype()
    with pytest.raises(RuntimeError, match="negative"):
        hccl.empty(-1)
    with pytest.raises(torch.OutOfMemoryError, match="hcclMemAlloc"):
        hccl.empty(1 << 60, dtype=torch.uint8)


@on_ranks(2)
def test_a_callback_may_wait_for_a_receive_that_it_starts(rank, ranks):
    tensor = torch.full((1,), float(rank))
    if rank == 0:

        def receive(_):
            arrival = dist.irecv(tensor, 1).get_future()
            signal("posted")
            arrival.wait()

        received = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(receive)
        signal("chained")
        received.wait()
    else:
        await_signal("chained")
        dist.all_reduce(torch.ones(1))
        await_signal("posted")
        dist.send(tensor, 0)
    assert tensor == 1


@on_ranks(2)
def test_tensors_that_share_memory_are_summed_once(rank, ranks):
    tensor = torch.ones(6)
    dist.group.WORLD.allreduce_coalesced([tensor, tensor, tensor[2:]]).wait()
    assert_equal(tensor, torch.full((6,), 2.0))


@on_ranks(1)
def test_a_forked_child_may_use_tensors_in_library_memory(rank, ranks):
    tensor = hccl.empty(1000).fill_(3)
    if (child := os.fork()) == 0:
        read = int(tensor[-1])
        tensor.fill_(4)
        del tensor
        os._exit(read + int(hccl.empty(5).fill_(2).sum()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 13
    assert_equal(tensor, torch.full((1000,), 3.0))
