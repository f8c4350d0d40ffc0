import importlib.util
import os
import signal
import socket
from datetime import timedelta

import hccl
import pytest
import torch
import torch.distributed as dist
from ranks import CHECKOUT, PATIENCE, assert_equal, await_signal, eventually, on_ranks, run_ranks
from ranks import signal as announce
from torch.distributed.distributed_c10d import SHRINK_ABORT, shrink_group

KILLED = -signal.SIGKILL


def total(value, group=None):
    tensor = torch.tensor([value])
    dist.all_reduce(tensor, group=group)
    return tensor.item()


def lose(rank, victim, group=None, error=dist.DistBackendError):
    """The victim dies once all have got here, and the others run into that."""
    if rank == victim:
        for other in dist.get_process_group_ranks(group or dist.group.WORLD):
            if other != dist.get_rank():
                await_signal(f"{other} is ready to lose {victim}")
        os.kill(os.getpid(), signal.SIGKILL)
    announce(f"{dist.get_rank()} is ready to lose {victim}")
    with pytest.raises(error):
        total(1, group)


@on_ranks(2)
def test_counters(rank, ranks):
    before = hccl.counters()
    gathered = [torch.empty(50_000) for _ in range(ranks)]
    dist.all_gather(gathered, torch.ones(50_000))
    after = hccl.counters(dist.group.WORLD)
    assert after.operations == before.operations + 1
    assert after.bytes_sent - before.bytes_sent == 200_000
    assert after.bytes_received - before.bytes_received == 200_000
    assert after.retries == 0 < after.worst_latency_ns
    assert hccl.counters(peer=1 - rank) == after
    assert hccl.counters(peer=rank) == hccl.Counters(0, 0, 0, 0, 0)
    with pytest.raises(dist.DistBackendError, match="the peer is -1"):
        hccl.counters(peer=-1)
    assert hccl.failed_ranks() == []
    with pytest.raises(dist.DistBackendError, match="no rank of the group has failed"):
        hccl.drop_failed_ranks()


@on_ranks(3, exit_codes=[0, KILLED, 0])
def test_shrink_group_after_a_death(rank, ranks):
    lose(rank, 1)
    assert hccl.failed_ranks() == [1]
    shrink_group([1], shrink_flags=SHRINK_ABORT)
    assert (dist.get_rank(), dist.get_world_size()) == (rank // 2, 2)
    assert total(rank + 1) == 4


@on_ranks(2, backend=None, exit_codes=[0, KILLED])
def test_recovery_under_pytorchs_debugging_wrapper(rank, ranks, store):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    dist.init_process_group("hccl", store=store, rank=rank, world_size=ranks)
    assert hasattr(dist.group.WORLD._get_backend(torch.device("cpu")), "wrapped_pg")
    assert total(1) == 2
    assert hccl.counters().operations == 1 and hccl.failed_ranks() == []
    with pytest.raises(dist.DistBackendError, match="another backend"):
        hccl.failed_ranks(dist.new_group(backend="gloo"))
    # It is the wrapper's check, on Gloo, that runs into the death.
    lose(rank, 1, error=RuntimeError)
    eventually(lambda: hccl.failed_ranks() == [1])
    hccl.drop_failed_ranks()
    assert (dist.get_world_size(), total(5)) == (1, 5)


@on_ranks(3)
def test_shrink_group_of_a_healthy_group(rank, ranks):
    if rank == 0:
        await_signal("shrunk")
        return
    store = dist.distributed_c10d._get_default_store()
    shrink_group([0])
    assert total(rank) == 3
    store.set("shrunk", "")


@on_ranks(4, exit_codes=[KILLED, 0, KILLED, 0])
def test_dropping_twice(rank, ranks):
    for victim in (0, 2):
        lose(rank, victim)
        hccl.drop_failed_ranks()
    assert dist.get_process_group_ranks(dist.group.WORLD) == [0, 1]
    assert total(rank) == 4
    assert total(rank, dist.new_group([0, 1])) == 4


@pytest.mark.parametrize("victim", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_the_example_ends_as_if_undisturbed(victim):
    """Rank 0 takes the store with it."""
    spec = importlib.util.spec_from_file_location("example", CHECKOUT / "examples/train_elastic.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    steps = 12
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]

    def body(rank, ranks, _store):
        descriptor = listener.detach() if rank == 0 else None
        limit = timedelta(seconds=PATIENCE)
        store = dist.TCPStore(
            "127.0.0.1", port, ranks, rank == 0, limit, master_listen_fd=descriptor
        )
        dist.init_process_group("hccl", None, limit, ranks, rank, store)
        replica = example.survive(steps, steps // 2 if rank == victim else None)
        assert (replica.step, dist.get_world_size()) == (steps, 2)

        alone = example.Replica()
        for step in range(steps):
            inputs, targets = example.batch(step)
            alone.optimizer.zero_grad()
            (alone.model(inputs) - targets).square().mean().backward()
            alone.optimizer.step()
        torch.testing.assert_close(replica.model.state_dict(), alone.model.state_dict())
        weights = torch.nn.utils.parameters_to_vector(replica.model.parameters()).detach()
        copies = [torch.empty_like(weights) for _ in range(2)]
        dist.all_gather(copies, weights)
        assert_equal(*copies)
        assert total(1, dist.new_group()) == total(1, dist.new_group(backend="gloo")) == 2

    with listener:
        run_ranks(body, 3, backend=None, exit_codes=[KILLED * (r == victim) for r in range(3)])
