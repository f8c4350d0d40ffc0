import contextlib
import os
import threading
import time
from datetime import timedelta
from signal import SIGCONT, SIGSTOP

import hccl
import pytest
import torch
import torch.distributed as dist
from ranks import await_signal, eventually, on_ranks, run_ranks, signal
from torch.distributed import DistBackendError

SHORT = timedelta(milliseconds=300)


def total(value, group=None):
    dist.all_reduce(tensor := torch.tensor(value), group=group)
    return tensor.item()


@on_ranks(4)
def test_subgroups(rank, ranks):
    pair, _ = dist.new_subgroups(2)
    assert total(rank, pair) == [1, 1, 5, 5][rank]
    odd = dist.new_group([1, 3])
    if rank % 2:
        dist.broadcast(tensor := torch.tensor(rank), src=3, group=odd)
        assert tensor == 3
        dist.destroy_process_group(odd)
    assert total(1, dist.new_group(backend="gloo")) == 4
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2))
    assert dist.get_backend(mesh.get_group(0)) == "hccl"
    assert total(rank, mesh.get_group(0)) == [2, 4, 2, 4][rank]
    part = dist.group.WORLD.split_group([0, 1, 3] if rank != 2 else [2], group_name="part")
    assert total(rank, part) == [4, 4, 2, 4][rank]


@pytest.mark.parametrize("name", ["HCCL", "cpu:hccl", "cpu:hccl,cuda:gloo", hccl.SECOND_NAME])
@on_ranks(2, backend=None)
def test_names(rank, ranks, store, name):
    dist.init_process_group(name, store=store, rank=rank, world_size=ranks)
    assert dist.group.WORLD._get_backend(torch.device("cpu")).name() == "hccl"
    assert total(1) == 2
    dist.barrier()


@on_ranks(3, backend=None)
def test_a_store_serves_again_even_after_a_failed_start(rank, ranks, store):
    if rank < 2:
        message = ["only 2 of 3 ranks made the group", "not every rank made"][rank]
        store.add("here", 1)
        eventually(lambda: store.add("here", 0) == 2)
        with pytest.raises(DistBackendError, match=message):
            hccl.ProcessGroupHCCL(store, rank, ranks, timedelta(seconds=1))
        store.add("failed", 1)
    eventually(lambda: store.add("failed", 0) == 2)
    for _ in range(3):
        time.sleep(0.1 * (rank == 0))
        backend = hccl.ProcessGroupHCCL(store, rank, ranks, timedelta(seconds=60))
        backend.allreduce([tensor := torch.ones(1)]).wait()
        assert tensor == 3
        backend.shutdown()


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("HCCL_TRANSPORT", "pigeon", "HCCL_TRANSPORT"), ("HCCL_MODE", " Host", "starts no engines")],
)
@on_ranks(2, backend=None)
def test_bad_settings(rank, ranks, store, variable, value, message):
    os.environ[variable] = value
    with pytest.raises(DistBackendError, match=message):
        dist.init_process_group("hccl", store=store, rank=rank, world_size=ranks)


@pytest.mark.parametrize(
    ("gloos", "nccls", "followed"),
    [("lo", "", "=lo"), ("lo,lo", "stale0", "=lo,lo"), ("stale0", "lo", None), ("x", "lo", None)],
)
@on_ranks(2, backend=None)
def test_tcp_on_the_interface_named_for_gloo(rank, ranks, store, gloos, nccls, followed):
    del os.environ["HCCL_SOCKET_IFNAME"]
    os.environ.update(GLOO_SOCKET_IFNAME=gloos, NCCL_SOCKET_IFNAME=nccls)
    os.environ.update(HCCL_TRANSPORT="tcp", HCCL_MODE="offload")
    torch.cuda.device_count = lambda: 0
    dist.init_process_group("hccl", store=store, rank=rank, world_size=ranks)
    assert total(1) == total(1, dist.new_group()) == 2
    assert os.environ.get("HCCL_SOCKET_IFNAME") == followed


@on_ranks(1, backend=None)
def test_an_error_names_gloos_variable_and_a_corrected_one_is_followed(rank, ranks, store):
    del os.environ["HCCL_SOCKET_IFNAME"]
    os.environ["GLOO_SOCKET_IFNAME"] = "stale0"
    with pytest.raises(DistBackendError, match='"stale0"; GLOO_SOCKET_IFNAME') as error:
        dist.init_process_group("hccl", store=store, rank=rank, world_size=ranks)
    assert "HCCL_" not in str(error.value)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("hccl", store=store, rank=rank, world_size=ranks)


@on_ranks(1, backend=None)
def test_each_group_has_a_random_token(rank, ranks, store):
    ids = []
    for _ in range(2):
        hccl.ProcessGroupHCCL(store, rank, ranks, timedelta(seconds=60)).shutdown()
        ids.append(store.get("hccl/v1/1/id"))
    # A port has 2 bytes, and a token 32.
    assert sum(a != b for a, b in zip(*ids, strict=True)) > 24


@on_ranks(2)
def test_a_mismatch_shows_both_calls(rank, ranks):
    with pytest.raises(DistBackendError, match="must make the same calls") as error:
        dist.all_reduce(torch.ones(100 + rank))
    assert "100 float32" in str(error.value) and "101 float32" in str(error.value)


def test_a_dead_peer_is_named_by_work_and_future():
    def body(rank, ranks):
        if rank == 2:
            await_signal("pending 0")
            await_signal("pending 1")
            os._exit(9)
        work = dist.all_reduce(torch.ones(4), async_op=True)
        signal(f"pending {rank}")
        for wait in [work.get_future().wait, work.wait, work.result, lambda: total(1)]:
            with pytest.raises(DistBackendError, match="rank 2"):
                wait()

    run_ranks(body, 3, exit_codes=[0, 0, 9])


@pytest.mark.parametrize("whose", ["group", "changed", "operation"])
@on_ranks(2)
def test_timeouts(rank, ranks, whose):
    group = dist.new_group(timeout=timedelta(seconds=2) if whose == "group" else None)
    if rank == 1:
        await_signal("timed out")
        return
    options = dist.AllreduceOptions()
    if whose == "changed":
        group.set_timeout(SHORT)
    elif whose == "operation":
        options.timeout = SHORT
    work = group.allreduce([torch.ones(1)], options)
    with pytest.raises(DistBackendError, match="300 ms" if whose == "operation" else "rank 1"):
        work.get_future().wait()
    assert work.get_future_result().wait() == 1  # WorkResult.TIMEOUT
    signal("timed out")


@on_ranks(2)
def test_an_operation_may_outlast_the_timeout_of_its_group(rank, ranks):
    dist.barrier()
    dist.group.WORLD.set_timeout(SHORT)
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=60)
    time.sleep(rank)
    dist.group.WORLD.allreduce([tensor := torch.ones(1)], options).wait()
    assert tensor == 2


@on_ranks(2)
def test_a_wait_that_times_out_can_be_repeated(rank, ranks):
    if rank == 1:
        await_signal("timed out")
    work = dist.all_reduce(tensor := torch.ones(1), async_op=True)
    if rank == 0:
        with pytest.raises(DistBackendError, match="still pending"):
            work.wait(SHORT)
        signal("timed out")
    work.wait()
    assert tensor == 2


@on_ranks(2)
def test_a_stop_of_the_process_counts_toward_no_timeout(rank, ranks):
    timeout = timedelta(seconds=2)
    dist.all_gather_object(processes := [None] * ranks, os.getpid())
    if rank == 1:
        await_signal("submitted")
        os.kill(processes[0], SIGSTOP)
        time.sleep(timeout.total_seconds() + 0.2)
        os.kill(processes[0], SIGCONT)
        time.sleep(0.1)
        assert total(1) == 2
        return
    options = dist.AllreduceOptions()
    options.timeout = timeout
    work = dist.group.WORLD.allreduce([torch.tensor(1)], options)
    threading.Timer(0.05, signal, ["submitted"]).start()
    work.wait(timeout)


@on_ranks(3)
def test_a_monitored_barrier_names_the_absent_rank(rank, ranks):
    dist.group.WORLD.monitored_barrier(timedelta(seconds=60))
    if rank == 2:
        await_signal("failed")
        return
    message = ["Rank 2 failed to pass", "Rank 1 successfully reached"][rank]
    with pytest.raises(DistBackendError, match=message):
        dist.group.WORLD.monitored_barrier(timedelta(seconds=2))
    signal("failed")


@on_ranks(2)
def test_abort_ends_a_blocking_call(rank, ranks):
    if rank == 0:
        threading.Timer(0.2, dist.group.WORLD.abort).start()
    else:
        await_signal("aborted")
    with pytest.raises(DistBackendError, match=["group was aborted", "rank 0"][rank]):
        for _ in range(2):
            total(1)
    signal("aborted")


@on_ranks(2)
def test_abort_ends_pending_work(rank, ranks):
    work = dist.irecv(torch.ones(1), 1 - rank)
    signal(f"posted {rank}")
    await_signal(f"posted {1 - rank}")
    dist.distributed_c10d._abort_process_group()
    assert work.is_completed()
    with pytest.raises(DistBackendError, match="aborted"):
        work.wait()


@on_ranks(2)
def test_destroying_finishes_collectives_and_gives_up_receives(rank, ranks):
    receive = dist.irecv(torch.ones(1), 1) if rank == 0 else None
    if rank == 1:
        await_signal("destroying")
    dist.all_reduce(tensor := torch.ones(1 << 20), async_op=True)
    if rank == 0:
        signal("destroying")
    dist.destroy_process_group()
    assert tensor.unique().tolist() == [2]
    if receive is not None:
        with pytest.raises(DistBackendError):
            receive.wait()


@on_ranks(2)
def test_giving_up_a_receive_loses_no_send(rank, ranks):
    if rank == 1:
        await_signal("destroyed")
        dist.recv(tensor := torch.tensor(0), 0)
        assert tensor == 5
        return
    store = dist.distributed_c10d._get_default_store()
    future = dist.irecv(torch.ones(1), 1).get_future()
    dist.isend(torch.tensor(5), 1)
    dist.destroy_process_group()
    store.set("destroyed", "")
    with pytest.raises(DistBackendError, match="destroyed"):
        future.wait()


@on_ranks(2)
def test_groups_leave_nothing_behind(rank, ranks):
    def resources():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    dist.barrier(async_op=True).wait()
    descriptors, threads = resources()
    for _ in range(20):
        group = dist.new_group()
        dist.barrier(group, async_op=True).get_future().wait()
        dist.destroy_process_group(group)
    # The store's file may be open at either count, and each of three threads opens an eventfd when
    # it first sleeps. A leak would leave at least 20.
    eventually(lambda: resources()[0] <= descriptors + 4 and resources()[1] <= threads)


@on_ranks(2)
def test_a_forked_child_is_refused_and_does_no_harm(rank, ranks):
    work = dist.irecv(tensor := torch.zeros(1), 1 - rank)
    if (child := os.fork()) == 0:
        refused = 0
        for async_op in (False, True):
            with contextlib.suppress(BaseException):
                with pytest.raises(DistBackendError, match="forked"):
                    dist.all_reduce(torch.ones(1), async_op=async_op)
                refused += 1
        dist.destroy_process_group()
        os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    dist.send(torch.tensor([rank + 5.0]), 1 - rank)
    work.wait()
    assert tensor == 6 - rank
