"""What torchcomms's own integration tests leave out, or run only on backends that they name."""

import json
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import PATIENCE, assert_equal, eventually, on_ranks, run_ranks, values

torchcomms = pytest.importorskip("torchcomms", reason="torchcomms is not installed")
SUM = torchcomms.ReduceOp.SUM


@pytest.fixture(scope="module", autouse=True)
def _adapter():
    """Compiling must not count against a test's deadline."""
    import hccl.torchcomms  # noqa: F401


def connect(rank, ranks, store, **options):
    os.environ.update(TORCHCOMM_RANK=str(rank), TORCHCOMM_SIZE=str(ranks))
    options = {"store": store, "timeout": timedelta(seconds=PATIENCE), **options}
    return torchcomms.new_comm("open_hccl", torch.device("cpu"), "test", **options)


@on_ranks(2, backend=None)
def test_a_collective_returns_early_and_completes_unwaited(rank, ranks, store):
    comm = connect(rank, ranks, store)
    tensor = values(rank, 5)
    if rank == 1:
        store.wait(["returned"])
    work = comm.all_reduce(tensor, torchcomms.ReduceOp.PREMUL_SUM(3.0), async_op=True)
    if rank == 0:
        assert not work.is_completed()
        store.set("returned", "")
    eventually(work.is_completed)
    assert_equal(tensor, 3 * (values(0, 5) + values(1, 5)))
    comm.finalize()


@on_ranks(3, backend=None)
def test_a_split_takes_the_order_of_its_list(rank, ranks, store):
    comm = connect(rank, ranks, store)
    child = comm.split([2, 0] if rank != 1 else [], "child")
    if rank == 1:
        assert child is None
    else:
        outputs = [torch.empty(3), torch.empty(1)]
        child.all_gather_v(outputs, values(rank, rank + 1), async_op=False)
        assert_equal(outputs, [values(2, 3), values(0, 1)])
        child.finalize()
    comm.finalize()


@on_ranks(2, backend=None)
def test_tags_pass_through_c10d(rank, ranks, store):
    dist.config.use_torchcomms = True
    dist.init_process_group("cpu:open_hccl", store=store, rank=rank, world_size=ranks)
    assert dist.group.WORLD._get_backend(torch.device("cpu")).get_comm().get_size() == 2
    if rank == 0:
        for work in [dist.isend(values(tag, 4), 1, tag=tag) for tag in (1, 2)]:
            work.wait()
    else:
        for tag in (2, 1):
            dist.recv(tensor := torch.empty(4), 0, tag=tag)
            assert_equal(tensor, values(tag, 4))


@on_ranks(1, backend=None)
def test_mistakes_are_named(rank, ranks, store):
    comm = connect(rank, ranks, store)
    for members, cause in [([0, 0], "twice"), ([0, 1], "from 0 to 0")]:
        with pytest.raises(RuntimeError, match=cause):
            comm.split(members, "child")
    with pytest.raises(RuntimeError, match="only CPU tensors"):
        comm.all_reduce(torch.empty(1, device="meta"), SUM, async_op=False)
    with pytest.raises(RuntimeError, match="needs a store"):
        connect(rank, ranks, None, enable_reconfigure=True)
    comm.finalize()
    with pytest.raises(RuntimeError, match="finalized"):
        comm.barrier(async_op=False)


def test_survivors_reconfigure_after_a_death():
    def body(rank, ranks, store):
        options = {"enable_reconfigure": True, "abort_process_on_timeout_or_error": False}
        comm = connect(rank, ranks, store, **options)
        store.set(f"handle {rank}", comm.get_init_handle())
        handles = [store.get(f"handle {each}").decode() for each in range(ranks)]
        comm.reconfigure(1, handles).wait()
        if rank == 0:
            store.wait(["connected 1", "connected 2"])
            os._exit(9)
        store.set(f"connected {rank}", "")
        with pytest.raises(RuntimeError, match="rank 0"):
            comm.all_reduce(values(rank, 4), SUM, async_op=True).wait()
        assert comm.is_aborted()
        comm.reconfigure(2, set(handles[1:])).wait()
        comm.all_reduce(tensor := values(rank, 4), SUM, async_op=False)
        assert_equal(tensor, values(1, 4) + values(2, 4))
        comm.finalize()

    run_ranks(body, 3, backend=None, exit_codes=[9, 0, 0])


@on_ranks(2, backend=None, exit_codes=[-signal.SIGABRT, 9])
def test_a_failed_asynchronous_collective_ends_the_process(rank, ranks, store):
    comm = connect(rank, ranks, store)
    if rank == 1:
        store.wait(["started"])
        os._exit(9)
    work = comm.all_reduce(values(rank, 4), SUM, async_op=True)
    store.set("started", "")
    work.wait()


def test_the_headers_are_found_where_pip_built_them(monkeypatch, tmp_path):
    from hccl.torchcomms import _find_source

    checkout, site = tmp_path / "a checkout", tmp_path / "site"
    (checkout / "comms" / "torchcomms").mkdir(parents=True)
    (checkout / "comms" / "torchcomms" / "TorchCommBackend.hpp").touch()
    (record := site / "torchcomms-0.3.0.dist-info").mkdir(parents=True)
    (record / "direct_url.json").write_text(json.dumps({"url": checkout.as_uri()}))
    monkeypatch.syspath_prepend(site)
    monkeypatch.delenv("TORCHCOMMS_SOURCE_DIR", raising=False)
    assert _find_source(site / "torchcomms") == checkout
    monkeypatch.setenv("TORCHCOMMS_SOURCE_DIR", str(site))
    with pytest.raises(ImportError, match="Set TORCHCOMMS_SOURCE_DIR"):
        _find_source(site / "torchcomms")
