"""What newer versions of PyTorch ask of a backend. Gloo runs the tests of what it has too."""

import json
import os
from datetime import timedelta

import hccl
import pytest
import torch
import torch.distributed as dist
from ranks import (
    assert_equal,
    await_signal,
    eventually,
    on_ranks,
    python,
    run_ranks,
    signal,
)
from torch._C import _distributed_c10d as native
from torch.distributed import distributed_c10d as c10d


def needs(owner, name):
    return pytest.mark.skipif(not hasattr(owner, name), reason=f"this PyTorch has no {name}")


def cpu_backend():
    return dist.group.WORLD._get_backend(torch.device("cpu"))


def reconfigure(store, uuid, me, members, kind=list):
    store.set(f"{uuid}/{me}", c10d._get_reconfigure_handle())
    handles = kind(store.get(f"{uuid}/{each}").decode() for each in members)
    c10d._reconfigure(uuid, handles).wait()


def members_of_world(me):
    gathered = torch.empty(dist.get_world_size(), dtype=torch.int64)
    dist.all_gather(list(gathered.split(1)), torch.tensor([me]))
    return gathered.tolist()


@needs(c10d, "_reconfigure")
@pytest.mark.parametrize("name", ["gloo", "hccl", "replaced"])
@on_ranks(3, backend=None)
def test_reconfigure_changes_the_members_and_their_order(rank, ranks, store, name):
    if name == "replaced":
        os.environ["HCCL_REPLACE"] = "gloo"
    asked = "hccl" if name == "hccl" else "gloo"
    dist.init_process_group(
        asked, store=store, rank=rank, world_size=ranks, enable_reconfigure=True
    )
    assert c10d._supports_reconfigure()
    with pytest.raises(RuntimeError, match="initialized"):
        dist.all_reduce(torch.ones(1))
    for uuid, members in enumerate([[0, 1, 2], [2, 0], [1, 2, 0]]):
        if rank in members:
            reconfigure(store, uuid, rank, members)
            assert (dist.get_rank(), dist.get_world_size()) == (members.index(rank), len(members))
            assert members_of_world(rank) == members
    reconfigure(store, 9, rank, range(ranks), kind=set)
    assert sorted(members_of_world(rank)) == [0, 1, 2]
    if name != "gloo":
        assert hccl.counters().operations == 1
        own = c10d._get_reconfigure_handle()
        for uuid, handles, reason in [
            (9, [own], "already used"),
            (10, [own, own], "unique"),
            (10, [], "at least one"),
            (10, [own, "gloo:1"], "not a handle"),
            (10, ["hccl:other"], "not among"),
        ]:
            with pytest.raises(dist.DistBackendError, match=reason):
                c10d._reconfigure(uuid, handles)
        dist.barrier()


@needs(c10d, "_reconfigure")
@on_ranks(3, backend=None, exit_codes=[0, 7, 0])
def test_reconfigure_goes_on_after_a_death(rank, ranks, store):
    dist.init_process_group(
        "hccl", store=store, rank=rank, world_size=ranks, enable_reconfigure=True
    )
    reconfigure(store, 1, rank, range(ranks))
    if rank == 1:
        store.wait(["ready/0", "ready/2"])
        os._exit(7)
    store.set(f"ready/{rank}", "")
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        dist.barrier()
    reconfigure(store, 2, rank, [0, 2])
    assert members_of_world(rank) == [0, 2]


@needs(c10d, "_new_window")
@pytest.mark.parametrize("is_async", [False, True])
@on_ranks(3)
def test_a_signal_follows_the_puts_before_it(rank, ranks, is_async):
    assert c10d._supports_window()
    right, left = (rank + 1) % ranks, (rank - 1) % ranks
    memory = torch.zeros(300_000)
    window, other = c10d._new_window(memory), c10d._new_window()
    other.tensor_register(torch.zeros(1))
    other.signal(right, False)  # It must not count as the first window's.
    works = [
        window.put(torch.full((299_999,), -1.0), right, 1, is_async),
        window.put(torch.full((2, 100), float(rank)).t(), right, 5, is_async),
        window.signal(right, is_async),
        *(window.wait_signal(left, is_async) for _ in range(3)),  # Each put signals too.
    ]
    for work in works:
        work.wait()
    expected = torch.full_like(memory, -1.0)
    expected[0], expected[5:205] = 0, left
    assert_equal(memory, expected)
    assert window.map_remote_tensor(rank).data_ptr() == memory.data_ptr()
    for call, reason in [
        (lambda: window.put(torch.ones(2), right, 299_999, is_async), "window"),
        (lambda: window.put(torch.ones(2), right, -1, is_async), "outside the window"),
        (lambda: window.put(torch.ones(2).int(), right, 0, is_async), "window's type"),
        (lambda: window.signal(ranks, is_async), "the peer is 3"),
        (lambda: window.map_remote_tensor(right), "cannot be mapped"),
    ]:
        with pytest.raises(dist.DistBackendError, match=reason):
            call()
    window.tensor_deregister()
    other.tensor_deregister()
    with pytest.raises(dist.DistBackendError, match="no tensor"):
        window.signal(right, False)


@needs(native.Backend, "register_abort_hook")
@pytest.mark.parametrize("calls", [True, False])
@on_ranks(2, exit_codes=[0, 7])
def test_abort_hooks_run_once_when_a_peer_dies(rank, ranks, calls):
    if rank == 1:
        await_signal("hooked")
        os._exit(7)
    ran = []
    cpu_backend().register_abort_hook(101, lambda: ran.append("kept"))
    cpu_backend().register_abort_hook(102, lambda: ran.append("removed"))
    cpu_backend().unregister_abort_hook(102)
    with pytest.raises(dist.DistBackendError, match="root"):
        cpu_backend().broadcast(torch.ones(1), 5)
    assert not ran
    signal("hooked")
    if not calls:
        eventually(lambda: ran)
    for _ in range(2):
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            dist.barrier()
        assert ran == ["kept"]


@needs(native.Backend, "register_abort_hook")
@on_ranks(2, exit_codes=[0, 7])
def test_an_abort_hook_may_abort_the_group(rank, ranks):
    if rank == 1:
        await_signal("waiting")
        os._exit(7)
    ran = []
    cpu_backend().register_abort_hook(1, lambda: ran.append(cpu_backend().abort()))
    works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
    signal("waiting")
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        works[0].wait()
    assert len(ran) == 1


@needs(native.Backend, "register_abort_hook")
def test_an_exit_waits_for_an_abort_hook_that_is_running():
    program = """
import threading, time, torch, torch.distributed as dist, datetime, hccl
store, began = dist.HashStore(), threading.Event()
made = []
peer = threading.Thread(target=lambda: made.append(hccl.ProcessGroupHCCL(store, 1, 2)))
peer.start()
backend = hccl.ProcessGroupHCCL(store, 0, 2)
peer.join()
backend.register_abort_hook(1, lambda: (began.set(), time.sleep(1), print("ended")))
made[0].abort()
began.wait()
"""
    assert python("-c", program).stdout == "ended\n"


@needs(native.Backend, "_start_time_estimate")
@on_ranks(2)
def test_time_estimates_run_nothing_and_grow_with_the_size(rank, ranks):
    def estimate(*calls):
        with c10d._time_estimator(device=torch.device("cpu")) as estimator:
            for call in calls:
                call()
        return estimator.estimated_time

    if rank == 0:  # No peer takes part.
        small, large = torch.ones(256), torch.ones(2, 1 << 20).t()
        sum_small = estimate(lambda: dist.all_reduce(small))
        sum_large = estimate(lambda: dist.all_reduce(large, async_op=True).wait())
        assert 0 < 50 * sum_small < sum_large < 1e6
        both = estimate(lambda: dist.all_reduce(small), lambda: dist.all_reduce(large))
        assert both == pytest.approx(sum_small + sum_large)
        flat = torch.ones(1 << 20)
        assert estimate(lambda: dist.all_to_all_single(torch.empty(1 << 20), flat)) > 10 * sum_small
        assert estimate(lambda: dist.send(flat, 1)) > 10 * sum_small
        assert bool((small == 1).all() and (large == 1).all())
    assert members_of_world(rank) == [0, 1]
    assert hccl.counters().operations == 1


@needs(c10d, "_maybe_attach_flight_recorder")
@pytest.mark.parametrize("name", ["gloo", "hccl"])
def test_the_flight_recorder_tells_finished_calls_from_pending_ones(name):
    def entries():
        dump = json.loads(native._dump_fr_trace_json(backend=name))
        return [(e["profiling_name"], e["collective_seq_id"], e["state"]) for e in dump["entries"]]

    def body(rank, ranks):
        tensor = torch.ones(4)
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0, async_op=True).wait()
        done = [(f"{name}:all_reduce", 1, "completed"), (f"{name}:broadcast", 2, "completed")]
        eventually(lambda: entries() == done)
        if rank == 1:
            await_signal("seen")
        work = dist.all_reduce(tensor, async_op=True)
        if rank == 0:
            assert entries() == [*done, (f"{name}:all_reduce", 3, "scheduled")]
            signal("seen")
        eventually(lambda: entries()[2][2] == "completed")
        work.wait()

    run_ranks(body, 2, backend=name)


@pytest.mark.parametrize("name", ["gloo", "hccl"])
def test_sequence_numbers_count_collectives_from_1(name):
    def body(rank, ranks):
        for number in (1, 2, 3):
            work = dist.all_reduce(torch.ones(1), async_op=True)
            work.wait()
            assert dist.group.WORLD._get_sequence_number_for_group() == number

    run_ranks(body, 2, backend=name)


@needs(dist.Backend, "_ensure_backend_registered")
def test_the_backend_is_found_by_its_name_without_autoloading():
    program = """
import sys, torch, torch.distributed as dist
assert "hccl" not in sys.modules
dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(torch.ones(1))
"""
    python("-c", program, TORCH_DEVICE_BACKEND_AUTOLOAD="0")


@pytest.mark.parametrize("is_async", [False, True])
@on_ranks(2)
def test_a_timeout_names_the_call_once_and_the_groups_timeout(rank, ranks, is_async):
    dist.barrier()
    if rank == 1:
        return await_signal("failed")
    dist.group.WORLD.set_timeout(timedelta(seconds=0.5))
    with pytest.raises(dist.DistBackendError) as caught:
        work = dist.all_reduce(torch.ones(4), async_op=is_async)
        work.wait()
    signal("failed")
    message = str(caught.value).splitlines()[0]
    assert message.lower().count("allreduce") == 1
    assert "the process group's timeout" in message
    assert "HCCL_TIMEOUT" not in message and "hcclStream" not in message
