import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import assert_equal, await_signal, eventually, on_ranks, signal, values

SIZES = pytest.mark.parametrize("size", [0, 3, 1 << 20])


@SIZES
@on_ranks(2)
def test_tags_are_honoured(rank, ranks, size):
    tags = [0, 7, 7, 123456789]
    if rank == 0:
        for work in [dist.isend(values(i, size), 1, tag=tag) for i, tag in enumerate(tags)]:
            work.wait()
        return
    for i in (3, 1, 0, 2):
        dist.recv(tensor := torch.zeros(size), 0, tag=tags[i])
        assert_equal(tensor, values(i, size))


@SIZES
@on_ranks(3)
def test_receiving_from_any_rank(rank, ranks, size):
    if rank > 0:
        dist.send(values(rank, size), 0, tag=4)
        return
    sources = set()
    for _ in range(2):
        sources.add(source := dist.recv(tensor := torch.zeros(size), tag=4))
        assert_equal(tensor, values(source, size))
    assert sources == {1, 2}


@on_ranks(3)
def test_batches_give_a_handle_for_each_operation(rank, ranks):
    left, right = (rank - 1) % ranks, (rank + 1) % ranks
    received = [torch.zeros(500, 600).t(), torch.zeros(600, 500)]
    works = dist.batch_isend_irecv(
        [
            dist.P2POp(dist.irecv, received[0], left),
            dist.P2POp(dist.isend, values(rank, 600, 500), right),
            dist.P2POp(dist.isend, values(rank, 500, 600).t(), left, tag=1),
            dist.P2POp(dist.irecv, received[1], right, tag=1),
        ]
    )
    assert len(works) == 4
    eventually(lambda: all(work.is_completed() for work in works))
    assert_equal(received, [values(left, 600, 500), values(right, 500, 600).t()])


@on_ranks(2)
def test_a_pending_receive_holds_up_nothing(rank, ranks):
    late = torch.zeros(3)
    work = dist.irecv(late, 1, tag=1) if rank == 0 else None
    dist.all_reduce(tensor := torch.ones(1), async_op=True).wait()
    assert tensor == 2
    if rank == 1:
        await_signal("checked")
        dist.send(values(0, 3), 0, tag=1)
        return
    assert not work.is_completed()
    signal("checked")
    assert_equal(work.get_future().wait(), [values(0, 3)])


@on_ranks(2)
def test_the_time_of_a_message_runs_from_its_wait(rank, ranks):
    patient, impatient = timedelta(seconds=60), timedelta(milliseconds=200)
    dist.barrier()
    if rank == 1:
        await_signal("outlived")
        dist.recv(torch.ones(1 << 24), 0)
        dist.send(torch.ones(3), 0)
        await_signal("timed out")
        return
    works = [dist.irecv(tensor := torch.zeros(3), 1), dist.isend(torch.ones(1 << 24), 1)]
    dist.group.WORLD.set_timeout(impatient)
    time.sleep(1)
    dist.group.WORLD.set_timeout(patient)
    signal("outlived")
    for work in works:
        work.wait()
    assert tensor.sum() == 3

    # The second waits for the first, which nobody waits for.
    dist.group.WORLD.set_timeout(impatient)
    works = [dist.irecv(tensor, 1) for _ in range(2)]
    with pytest.raises(dist.DistBackendError, match="timeout"):
        works[1].wait()
    signal("timed out")
