"""CUDA tensors. Ranks share GPUs where there are too few.

Without a GPU these skip, unless HCCL_TEST_CUDA_MOCK is the path of the mock of libcuda.so.1 and
PyTorch has no CUDA. Those that can then run on mock_runtime.cc.
"""

import functools
import inspect
import os
import threading
from datetime import timedelta
from signal import SIGABRT

import hccl
import mock_runtime
import pytest
import torch
import torch.distributed as dist
from ranks import (
    CHECKOUT,
    PATIENCE,
    assert_equal,
    await_signal,
    eventually,
    python,
    run_ranks,
    signal,
    torchrun,
    values,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# Counting does not start CUDA, which forked ranks could then not use.
GPUS = torch.cuda.device_count()
MOCK = None if torch.backends.cuda.is_built() else os.environ.get("HCCL_TEST_CUDA_MOCK")
LIBNCCL = os.environ.get("HCCL_TEST_LIBNCCL")
A_WHILE = 200_000_000  # cycles of a GPU
LARGE = 1 << 20

needs_gpu = pytest.mark.skipif(GPUS == 0, reason="there is no GPU")
needs_libnccl = pytest.mark.skipif(not LIBNCCL, reason="HCCL_TEST_LIBNCCL is not set")


def on_gpus(ranks, *, timeout=PATIENCE, bind=False, handling=None, **options):
    """Makes a test of body(rank, ranks), in a group that has made no call.

    `handling` is the value of TORCH_NCCL_ASYNC_ERROR_HANDLING.
    """

    def decorate(body):
        def main(library, rank, ranks, store):
            os.environ.pop("TORCH_NCCL_ASYNC_ERROR_HANDLING", None)
            if handling is not None:
                os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = handling
            if library:
                mock_runtime.install(library, rank % 2)
            else:
                torch.cuda.set_device(rank % GPUS)
            device = torch.device("cuda", torch.cuda.current_device()) if bind else None
            limit = timedelta(seconds=timeout)
            dist.init_process_group("hccl", None, limit, ranks, rank, store, device_id=device)
            body(rank, ranks)

        @functools.wraps(body)
        def test():
            library = MOCK and mock_runtime.build(MOCK)
            run_ranks(functools.partial(main, library), ranks, backend=None, **options)

        test.__signature__ = inspect.Signature()
        return test if MOCK else needs_gpu(test)

    return decorate


def total(ranks, *shape):
    return sum(values(rank, *shape) for rank in range(ranks))


def connect():
    """The first collective, and the first use of a kernel, may block the host."""
    dist.all_reduce(torch.ones(2, 2).cuda().t(), async_op=True).wait()
    torch.cuda.synchronize()


@on_gpus(3)
def test_collectives(rank, ranks):
    def check(function, output, *arguments, expected):
        for async_op in (False, True):
            found = [each.cuda() for each in output] if isinstance(output, list) else output.cuda()
            work = function(found, *arguments, async_op=async_op)
            assert (work is not None) == async_op
            if async_op:
                work.wait()
            assert_equal(
                [each.cpu() for each in found] if isinstance(found, list) else found.cpu(), expected
            )

    everyone = [values(r, 6, 5) for r in range(ranks)]
    mine, summed, own = everyone[rank], sum(everyone), slice(2 * rank, 2 * rank + 2)
    check(dist.all_reduce, mine, expected=summed)
    check(dist.all_reduce, mine.t(), expected=summed.t())
    check(
        dist.all_reduce,
        mine.bfloat16() * 0 + rank,
        dist.ReduceOp.AVG,
        expected=mine.bfloat16() ** 0,
    )
    check(dist.all_reduce, mine, dist._make_nccl_premul_sum(2.0), expected=2 * summed)
    check(dist.all_reduce, torch.empty(0), expected=torch.empty(0))
    check(dist.broadcast, mine, 1, expected=everyone[1])
    check(dist.reduce, mine, 2, expected=summed if rank == 2 else mine)
    check(dist.all_gather, [0 * mine] * ranks, mine.cuda(), expected=everyone)
    check(
        dist.all_gather_into_tensor, torch.zeros(18, 5), mine.cuda(), expected=torch.cat(everyone)
    )
    check(dist.reduce_scatter_tensor, torch.zeros(2, 5), mine.cuda(), expected=summed[own])
    check(
        dist.all_to_all_single,
        0 * mine,
        mine.cuda(),
        expected=torch.cat([x[own] for x in everyone]),
    )
    pieces = [x.cuda() for x in everyone] if rank == 0 else None
    check(dist.scatter, 0 * mine, pieces, 0, expected=mine)

    # Rank 0 has nothing to send.
    uneven = [values(r, r) for r in range(ranks)]
    check(dist.all_gather, [0 * x for x in uneven], uneven[rank].cuda(), expected=uneven)
    outgoing = [(uneven[rank] + peer).cuda() for peer in range(ranks)]
    check(dist.all_to_all, [0 * x for x in uneven], outgoing, expected=[x + rank for x in uneven])

    dist.all_reduce(mine)
    assert_equal(mine, summed)


@on_gpus(2)
def test_waiting_holds_back_the_stream_and_not_the_host(rank, ranks):
    connect()
    tensors = [values(rank, 300, 200).cuda().t() for _ in range(3)]
    copies = [torch.empty_like(each) for each in tensors]
    if rank == 1:
        await_signal("submitted")
    work = dist.all_reduce(tensors[0], async_op=True)
    if rank == 0:
        assert not work.is_completed()
        with pytest.raises(dist.DistBackendError, match="still pending"):
            work.wait(timedelta(milliseconds=20))
    work.wait()
    copies[0].copy_(tensors[0])
    future = dist.all_reduce(tensors[1], async_op=True).get_future()
    future.then(lambda done: copies[1].copy_(done.value()[0])).wait()
    dist.all_reduce(tensors[2])
    copies[2].copy_(tensors[2])
    signal("submitted")
    for copy in copies:
        assert_equal(copy.cpu(), total(ranks, 300, 200).t())
    assert work.is_completed()


@on_gpus(2)
def test_follows_the_current_stream(rank, ranks):
    connect()
    source, tensor = values(rank, 1000).cuda(), torch.zeros(1000).cuda()
    torch.cuda.synchronize()

    def run(async_op):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(A_WHILE)
            tensor.copy_(source)
            work = dist.all_reduce(tensor, async_op=async_op)
            if async_op:
                work.wait()
            assert_equal(tensor.cpu(), total(ranks, 1000))

    run(False)
    run(True)
    thread = threading.Thread(target=dist.all_reduce, args=(tensor,))
    thread.start()
    thread.join()
    assert_equal(tensor.cpu(), ranks * total(ranks, 1000))


@on_gpus(2)
def test_memory_is_not_reused_while_an_operation_needs_it(rank, ranks):
    connect()
    tensor, output = values(rank, 777).cuda(), torch.zeros(ranks, 777).cuda()
    if rank == 1:
        await_signal("freed")
    address = tensor.data_ptr()
    dist.all_gather_into_tensor(output, tensor, async_op=True)
    del tensor
    others = [torch.empty(777, device="cuda") for _ in range(4)]
    assert rank == 1 or address not in [each.data_ptr() for each in others]
    signal("freed")
    dist.barrier()
    assert_equal(output.cpu(), torch.stack([values(r, 777) for r in range(ranks)]))

    # After wait() it is free at once, which FSDP2 counts on.
    tensor = torch.empty(777, device="cuda")
    address = tensor.data_ptr()
    work = dist.all_gather_into_tensor(output, tensor, async_op=True)
    del tensor
    work.wait()
    others += [torch.empty(777, device="cuda") for _ in range(4)]
    assert address in [each.data_ptr() for each in others]


@on_gpus(3)
def test_sends_and_receives(rank, ranks):
    after, before = (rank + 1) % ranks, (rank - 1) % ranks
    outgoing, incoming = values(rank, LARGE).cuda(), torch.zeros(LARGE, 2).cuda()[:, 0]
    batch = [dist.P2POp(dist.irecv, incoming, before), dist.P2POp(dist.isend, outgoing, after)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_equal(incoming.cpu(), values(before, LARGE))

    if rank == 0:
        dist.send(outgoing, 1, tag=5)
    elif rank == 1:
        assert dist.recv(outgoing, 0, tag=5) == 0
        assert_equal(outgoing.cpu(), values(0, LARGE))
    with pytest.raises(dist.DistBackendError, match="must name its source"):
        dist.recv(outgoing)
    with pytest.raises(dist.DistBackendError, match="on one device"):
        dist.all_gather_into_tensor(torch.zeros(ranks * LARGE), outgoing)


@on_gpus(2)
def test_graphs_capture_the_first_call(rank, ranks):
    first, second = torch.zeros(500).cuda(), torch.zeros(500).cuda()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(first)
        dist.all_reduce(second, async_op=True).wait()
    for step in range(1, 4):
        first.copy_(step * values(rank, 500))
        second.copy_(values(rank, 500))
        graph.replay()
        dist.all_reduce(second)
        assert_equal(first.cpu(), step * total(ranks, 500))
        assert_equal(second.cpu(), ranks * total(ranks, 500))


@on_gpus(3, bind=True)
def test_groups_with_a_device_id(rank, ranks):
    group = dist.new_group([0, 1])
    tensor = values(rank, 9).cuda()
    if rank < 2:
        dist.all_reduce(tensor, group=group)
        assert_equal(tensor.cpu(), total(2, 9))
    dist.barrier()


@on_gpus(2)
def test_messages_with_different_tags_hold_up_no_other(rank, ranks):
    connect()
    late, tensor = torch.zeros(3).cuda(), torch.zeros(3).cuda()
    pending = dist.irecv(late, 1, tag=0) if rank == 0 else None
    # There are more tags than PyTorch's pool has streams.
    for tag in range(1, 41):
        (dist.send if rank else dist.recv)(tensor.fill_(tag * rank), 1 - rank, tag=tag)
        assert tensor.cpu().sum() == 3 * tag
    if rank == 1:
        dist.send(tensor, 0, tag=0)
    else:
        pending.wait()
        assert late.cpu().sum() == 120


def lose_rank_1_in_a_step(rank):
    """Returns the sum that rank 1 never adds to, and a copy that is enqueued behind it."""
    connect()
    tensor, copy = torch.ones(9).cuda(), torch.zeros(9).cuda()
    if rank == 1:
        await_signal("submitted")
        os._exit(7)
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    copy.copy_(tensor)
    signal("submitted")
    return work, copy


@on_gpus(2, exit_codes=[-SIGABRT, 7])
def test_by_default_a_failure_ends_the_process_before_its_output_is_used(rank, ranks):
    _, copy = lose_rank_1_in_a_step(rank)
    copy.cpu()


@on_gpus(2, handling="1", exit_codes=[-SIGABRT, 7])
def test_destroying_a_failed_group_does_not_release_its_output(rank, ranks):
    work, _ = lose_rank_1_in_a_step(rank)
    eventually(work.is_completed)
    dist.destroy_process_group()
    os._exit(0)


@on_gpus(2, exit_codes=[-SIGABRT, 0])
def test_an_abort_for_a_timeout_ends_the_process_too(rank, ranks):
    connect()
    if rank == 1:
        eventually(hccl.failed_ranks)
        return
    dist.all_reduce(torch.ones(9).cuda(), async_op=True)
    dist.group.WORLD.monitored_barrier(timedelta(milliseconds=50))


@on_gpus(2, exit_codes=[-SIGABRT, 7])
def test_a_failed_replay_ends_the_process(rank, ranks):
    tensor, graph = torch.ones(9).cuda(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
    graph.replay()
    torch.cuda.synchronize()
    if rank == 1:
        await_signal("replayed")
        os._exit(7)
    graph.replay()
    signal("replayed")
    tensor.cpu()


@on_gpus(2, exit_codes=[0, 7])
def test_a_failure_that_finds_no_work_on_the_gpu_is_only_raised(rank, ranks):
    connect()
    tensor = torch.ones(9).cuda()
    if rank == 1:
        await_signal("idle")
        os._exit(7)
    signal("idle")
    eventually(hccl.failed_ranks)
    with pytest.raises(dist.DistBackendError, match="rank 1"):
        dist.all_reduce(tensor)
    assert tensor.cpu().sum() == 9


@on_gpus(2, handling="0", exit_codes=[0, 7])
def test_without_handling_the_stream_is_held_until_the_script_recovers(rank, ranks):
    work, _ = lose_rank_1_in_a_step(rank)
    for wait in (dist.barrier, lambda: work.wait(timedelta(seconds=PATIENCE))):
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            wait()
    assert not torch.cuda.current_stream().query()
    hccl.drop_failed_ranks()
    dist.all_reduce(tensor := torch.ones(9).cuda())
    assert tensor.cpu().sum() == 9


@on_gpus(3, handling="2", exit_codes=[0, 0, 7])
def test_a_dead_peer_releases_the_stream_and_survivors_go_on(rank, ranks):
    connect()
    if rank == 2:
        await_signal("submitted 0")
        await_signal("submitted 1")
        os._exit(7)
    work = dist.all_reduce(values(rank, 9).cuda(), async_op=True)
    signal(f"submitted {rank}")
    torch.cuda.synchronize()
    with pytest.raises(dist.DistBackendError, match="rank 2"):
        work.wait()
    eventually(hccl.failed_ranks)
    hccl.drop_failed_ranks()
    for tensor in (values(rank, 9).cuda(), values(rank, 9)):
        dist.all_reduce(tensor)
        assert_equal(tensor.cpu(), total(2, 9))


@on_gpus(2, handling="2")
def test_a_timeout_is_raised(rank, ranks):
    connect()
    if rank == 1:
        await_signal("over")
        return
    dist.group.WORLD.set_timeout(timedelta(milliseconds=300))
    work = dist.all_reduce(torch.ones(9).cuda(), async_op=True)
    with pytest.raises(dist.DistBackendError, match="timeout"):
        work.wait(timedelta(seconds=PATIENCE))
    signal("over")


@on_gpus(2, handling="0")
def test_a_failure_outlives_its_group(rank, ranks):
    connect()
    if rank == 1:
        await_signal("over")
        return
    dist.group.WORLD.set_timeout(timedelta(milliseconds=300))
    work = dist.all_reduce(torch.ones(9).cuda(), async_op=True)
    store = dist.distributed_c10d._get_default_store()
    dist.destroy_process_group()
    store.set("over", "")
    assert work.is_completed()
    with pytest.raises(dist.DistBackendError, match="timeout"):
        work.wait()


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(10, 48), nn.Tanh(), nn.Linear(48, 5))


def losses(network, rank, device):
    inputs = torch.rand(64, 10, generator=torch.Generator().manual_seed(rank)).to(device)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, foreach=False)
    found = []
    for batch in 2 * inputs.split(16):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(network(batch), batch[:, :5] * 2)
        loss.backward()
        optimizer.step()
        found.append(loss.item())
    assert found[-1] < found[0]
    return torch.tensor(found)


def gloos_losses(rank):
    group = dist.new_group(backend="gloo")
    return losses(DistributedDataParallel(model(), process_group=group), rank, "cpu")


@on_gpus(2)
def test_ddp_gives_gloos_losses(rank, ranks):
    expected = gloos_losses(rank)
    for options in [{}, {"bucket_cap_mb": 1e-4}]:
        network = DistributedDataParallel(model().cuda(), **options)
        torch.testing.assert_close(losses(network, rank, "cuda"), expected)


@on_gpus(2)
def test_fsdp2_gives_gloos_losses(rank, ranks):
    from torch.distributed.fsdp import fully_shard

    expected = gloos_losses(rank)
    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    network = model().cuda()
    for module in (network[0], network[2], network):
        fully_shard(module, mesh=mesh)
    torch.testing.assert_close(losses(network, rank, "cuda"), expected)


@needs_libnccl
@pytest.mark.skipif(not dist.is_nccl_available(), reason="this PyTorch has no NCCL backend")
def test_pytorch_calls_our_libnccl():
    script = "import torch; print(torch.cuda.nccl.unique_id()[:7].decode())"
    result = python("-c", script, LD_PRELOAD=LIBNCCL, NCCL_DEBUG="VERSION")
    assert result.stdout.strip() == "hcclid1"
    assert f"from {LIBNCCL}" in result.stderr


@needs_gpu
@needs_libnccl
@pytest.mark.parametrize("non_blocking", ["0", "1"])
def test_a_script_for_nccl_runs_on_our_libnccl(non_blocking):
    result = torchrun(
        2,
        CHECKOUT / "tests/python/jobs/for_nccl.py",
        LD_PRELOAD=LIBNCCL,
        NCCL_DEBUG="VERSION",
        TORCH_NCCL_USE_COMM_NONBLOCKING=non_blocking,
    )
    assert result.stdout.count("passed") == 2
    assert result.stderr.count(f"from {LIBNCCL}") == 2
