"""hccl.wire, and FSDP2's helper. test_wire_hook.py has DDP's hook."""

import contextlib
import os
import threading

import hccl
import hccl.fsdp
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from hccl._wire import quantize
from ranks import assert_equal, await_signal, on_ranks, signal
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

SHARES = {"exact": 1, "bfloat16": 128 / 256, "int8": 68 / 256, "mxfp8": 66 / 256, "nvfp4": 37 / 256}
LENGTH = 6 * 1024


@pytest.fixture(autouse=True)
def _on_tcp(monkeypatch):
    """Shared memory stays exact."""
    monkeypatch.setenv("HCCL_TRANSPORT", "tcp")


def gaussian(seed, length=LENGTH, dtype=torch.float32):
    return torch.randn(length, generator=torch.Generator().manual_seed(seed)).to(dtype)


def quantized(tensor, format="int8"):
    copy = tensor.clone(memory_format=torch.contiguous_format)
    quantize(copy, format)
    return copy


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def format_in_use():
    """Tells it by what a broadcast does to its values."""
    tensor = gaussian(0)
    dist.broadcast(tensor, 0)
    return next(name for name in SHARES if torch.equal(tensor, quantized(gaussian(0), name)))


def collectives(rank, ranks, dtype):
    """Gives the outputs of each kind of call, and a function that fills them."""
    uneven = [LENGTH // ranks + 100 * (2 * peer + 1 - ranks) for peer in range(ranks)]

    def mine(length=LENGTH):
        return gaussian(rank, length, dtype)

    def new(*lengths):
        return [torch.zeros(length, dtype=dtype) for length in lengths]

    part, lists = LENGTH // ranks, [LENGTH] * ranks
    premultiplied = dist._make_nccl_premul_sum(0.5)
    return {
        "all_reduce": ([mine()], lambda o: dist.all_reduce(o[0])),
        "average": ([mine()], lambda o: dist.all_reduce(o[0], dist.ReduceOp.AVG)),
        "premultiplied": ([mine()], lambda o: dist.all_reduce(o[0], premultiplied)),
        "asynchronous": ([mine()], lambda o: dist.all_reduce(o[0], async_op=True).wait()),
        "coalesced": (
            [mine(), mine(999)],
            lambda o: dist.group.WORLD.allreduce_coalesced(o).wait(),
        ),
        "functional": (
            new(LENGTH),
            lambda o: o[0].copy_(functional.all_reduce(mine(), "sum", dist.group.WORLD)),
        ),
        "reduce": ([mine()], lambda o: dist.reduce(o[0], 1)),
        "broadcast": ([mine()], lambda o: dist.broadcast(o[0], 1)),
        "all_gather": (new(*lists), lambda o: dist.all_gather(o, mine())),
        "uneven all_gather": (new(*uneven), lambda o: dist.all_gather(o, mine(uneven[rank]))),
        "reduce_scatter": (new(part), lambda o: dist.reduce_scatter(o[0], [*mine().split(part)])),
        "uneven reduce_scatter": (
            new(uneven[rank]),
            lambda o: dist.reduce_scatter(o[0], [*mine().split(uneven)]),
        ),
        "gather": (new(*lists), lambda o: dist.gather(mine(), o if rank == 0 else None)),
        "scatter": (
            new(part),
            lambda o: dist.scatter(o[0], [*mine().split(part)] if rank == 0 else None),
        ),
        "all_to_all": (new(*[part] * ranks), lambda o: dist.all_to_all(o, [*mine().split(part)])),
        "all_to_all_single": (
            new(uneven[rank] * ranks),
            lambda o: dist.all_to_all_single(o[0], mine(), [uneven[rank]] * ranks, uneven),
        ),
    }


def run_all(rank, ranks, dtype):
    """Gives each call's outputs, and the bytes that it sent."""
    results = {}
    for name, (outputs, call) in collectives(rank, ranks, dtype).items():
        before = hccl.counters().bytes_sent
        call(outputs)
        results[name] = torch.cat(outputs), hccl.counters().bytes_sent - before
    return results


@pytest.mark.parametrize("backend", ["hccl", "gloo"])
@on_ranks(2, backend=None)
def test_every_collective_sends_the_formats_share_of_bytes(rank, ranks, store, backend):
    os.environ["HCCL_REPLACE"] = "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    cases = [
        (torch.float32, "bfloat16", 0.003),
        (torch.float32, "int8", 0.01),
        (torch.float32, "mxfp8", 0.045),
        (torch.float32, "nvfp4", 0.15),
        (torch.bfloat16, "int8", 0.01),
        (torch.float16, "int8", 0.01),
    ]
    for dtype, format, most_error in cases:
        exact = run_all(rank, ranks, dtype)
        with hccl.wire(format):
            lossy = run_all(rank, ranks, dtype)
        for name, (expected, exact_bytes) in exact.items():
            actual, lossy_bytes = lossy[name]
            # The terms of an exact premultiplied sum travel as float32.
            share = SHARES[format] * (1 if name == "premultiplied" else 4 / dtype.itemsize)
            assert lossy_bytes == pytest.approx(share * exact_bytes, rel=0.02, abs=64), name
            assert not expected.any() or error(actual, expected) < most_error, name


@pytest.mark.parametrize("backend", ["hccl", "gloo"])
@on_ranks(2, backend=None)
def test_calls_that_no_format_serves_stay_exact(rank, ranks, store, backend):
    os.environ["HCCL_REPLACE"] = "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    with hccl.wire("nvfp4"):
        for dtype in (torch.float64, torch.complex128, torch.int64):
            terms = [(1000 * gaussian(each)).to(dtype) for each in range(ranks)]
            total, first = terms[rank].clone(), terms[rank].clone()
            dist.all_reduce(total)
            dist.broadcast(first, 0)
            assert_equal(total, terms[0] + terms[1])
            assert_equal(first, terms[0])
        for op, expected in [
            (dist.ReduceOp.MAX, torch.maximum),
            (dist.ReduceOp.PRODUCT, torch.mul),
        ]:
            tensor = gaussian(rank)
            dist.all_reduce(tensor, op)
            assert_equal(tensor, expected(gaussian(0), gaussian(1)))
        sparse = gaussian(rank).to_sparse()
        dist.all_reduce(sparse)
        assert_equal(sparse.to_dense(), gaussian(0) + gaussian(1))
        objects = [None] * ranks
        dist.all_gather_object(objects, {"third": rank / 3})
        assert objects == [{"third": 0}, {"third": 1 / 3}]
        dist.barrier()
    # A message matches its receive, whichever of them is inside.
    message = gaussian(rank)
    if rank == 0:
        with hccl.wire("nvfp4"):
            dist.send(message, 1)
    else:
        dist.recv(message, 0)
    assert_equal(message, gaussian(0))


@on_ranks(3)
def test_roots_and_owners_get_the_same_bits_in_any_layout(rank, ranks):
    def strided(values):
        return torch.stack([values, values], dim=1)[:, 0]

    with hccl.wire("int8"):
        for layout in (torch.clone, strided):
            tensor = layout(gaussian(rank))
            dist.broadcast(tensor, 1)
            assert_equal(tensor, quantized(gaussian(1)))
            for lengths in ([200] * ranks, [200, 77, 130]):
                own = layout(gaussian(rank, lengths[rank]))
                outputs = [layout(torch.empty(length)) for length in lengths]
                dist.all_gather(outputs, own)
                assert_equal(outputs, [quantized(gaussian(*each)) for each in enumerate(lengths)])
                assert_equal(own, gaussian(rank, lengths[rank]))


@on_ranks(2)
def test_it_nests_and_belongs_to_its_thread(rank, ranks):
    outer = hccl.wire("INT8")
    with outer:
        assert format_in_use() == "int8"
        with hccl.wire("exact"):
            assert format_in_use() == "exact"
            with outer:
                assert format_in_use() == "int8"
        with contextlib.suppress(KeyError), hccl.wire("nvfp4"):
            assert format_in_use() == "nvfp4"
            raise KeyError
        elsewhere = []
        thread = threading.Thread(target=lambda: elsewhere.append(format_in_use()))
        thread.start()
        thread.join()
        assert elsewhere == ["exact"]
        assert format_in_use() == "int8"
    assert format_in_use() == "exact"
    assert hccl.wire("mxfp8")(format_in_use)() == "mxfp8"


@on_ranks(2)
def test_queued_calls_and_callbacks_keep_the_format_of_their_start(rank, ranks):
    """Rank 0's first call is pending until it has left the context, and rank 1's has ended."""
    if rank == 1:
        await_signal("left")
    work = dist.all_reduce(torch.ones(1), async_op=True)
    if rank == 1:
        work.wait()
    before = work.get_future().then(lambda _: format_in_use())
    queued = gaussian(0)
    with hccl.wire("int8"):
        inside = before.then(lambda done: done.then(lambda _: format_in_use()).wait())
        queued_work = dist.broadcast(queued, 0, async_op=True)
    signal("left")
    with hccl.wire("nvfp4"):
        assert (before.wait(), inside.wait()) == ("exact", "int8")
        queued_work.wait()
        assert format_in_use() == "nvfp4"
    assert_equal(queued, quantized(gaussian(0)))


@on_ranks(2)
def test_it_reaches_backward_passes_and_pytorchs_other_threads(rank, ranks):
    seen = []
    leaf = torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: seen.append(format_in_use()))
    with hccl.wire("int8"):
        loss = 2 * leaf
    with hccl.wire("mxfp8"):
        loss.backward()
    assert seen == ["mxfp8"]

    # Without a GPU, autograd uses a thread of its own only beyond 60 nested passes.
    class Nested(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor, depth):
            context.depth = depth
            return tensor.clone()

        @staticmethod
        def backward(context, gradient):
            if context.depth == 0:
                seen.append(
                    (threading.current_thread() is threading.main_thread(), format_in_use())
                )
            else:
                with torch.enable_grad():
                    Nested.apply(torch.ones(1, requires_grad=True), context.depth - 1).backward()
            return gradient, None

    with hccl.wire("nvfp4"):
        Nested.apply(torch.ones(1, requires_grad=True), 65).backward()
    assert seen[1:] == [(False, "nvfp4")]


@on_ranks(2)
def test_compiled_functions_follow_it_and_may_set_it(rank, ranks):
    def gather(tensor):
        return functional.all_gather_tensor(tensor + 0, 0, dist.group.WORLD) + 0

    def gather_twice(tensor):
        with hccl.wire("int8"):
            lossy = gather(tensor)
        return lossy, gather(tensor)

    exact = torch.cat([gaussian(0), gaussian(1)])
    compiled = torch.compile(gather, backend="aot_eager", fullgraph=True)
    assert_equal(compiled(gaussian(rank)), exact)
    with hccl.wire("int8"):
        assert_equal(compiled(gaussian(rank)), quantized(exact))
    compiled = torch.compile(gather_twice, backend="aot_eager")
    for _ in range(2):
        assert_equal(compiled(gaussian(rank)), (quantized(exact), exact))


@on_ranks(4, backend=None)
def test_a_tier_leaves_the_hops_inside_it_exact(rank, ranks, store):
    os.environ["HCCL_TOPOLOGY"] = "racks:2x2"
    dist.init_process_group("hccl", store=store, rank=rank, world_size=ranks)
    received = torch.empty(ranks, 64)
    with hccl.wire("int8", tier="cluster"):
        dist.all_to_all_single(received, gaussian(rank, 64).repeat(ranks, 1))
    for peer in range(ranks):
        sent = gaussian(peer, 64)
        assert_equal(received[peer], sent if peer // 2 == rank // 2 else quantized(sent))
    with pytest.raises(dist.DistBackendError, match="tier"), hccl.wire("int8", tier="planet"):
        dist.all_reduce(received)
    assert format_in_use() == "exact"


@on_ranks(2)
def test_ranks_in_different_formats_get_a_mismatch(rank, ranks):
    with pytest.raises(dist.DistBackendError, match="int8"), hccl.wire(["exact", "int8"][rank]):
        dist.all_reduce(gaussian(rank))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="'int4' is not a wire format; use exact, bfloat16, int8"):
        hccl.wire("int4")
    with pytest.raises(ValueError, match="not a wire format"):
        hccl.wire(torch.int8)
    with pytest.raises(TypeError, match="tier is given by its name"):
        hccl.wire("int8", tier=1)
    with pytest.raises(ValueError, match="call fully_shard first"):
        hccl.fsdp.set_wire(torch.nn.Linear(1, 1), gradients="int8")


@on_ranks(2)
def test_ddp_keeps_parameters_and_buffers_exact_inside_it(rank, ranks):
    def make(seed):
        torch.manual_seed(seed)
        module = torch.nn.Linear(64, 64)
        module.register_buffer("table", torch.randn(64))
        return module

    with hccl.wire("nvfp4"):
        model = torch.nn.parallel.DistributedDataParallel(make(rank))
        model(gaussian(rank, 64)).sum().backward()
    assert_equal(model.module.state_dict(), make(0).state_dict())
    assert 0.01 < error(model.module.weight.grad[0], (gaussian(0, 64) + gaussian(1, 64)) / 2) < 0.2


def sharded_step(mesh, around_backward="exact", **formats):
    """Returns the output, the gradients and the bytes of a step, whose shards must not change."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Linear(128, 64))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    hccl.fsdp.set_wire(model, **formats)
    shards = [each.to_local().clone() for each in model.parameters()]
    groups = mesh.get_all_groups()
    before = [hccl.counters(group).bytes_sent for group in groups]
    output = model(gaussian(dist.get_rank(), 64))
    with hccl.wire(around_backward):
        output.square().sum().backward()
    sent = [
        hccl.counters(group).bytes_sent - old for group, old in zip(groups, before, strict=True)
    ]
    assert_equal([each.to_local() for each in model.parameters()], shards)
    gradients = torch.cat([each.grad.to_local().flatten() for each in model.parameters()])
    return output.detach(), gradients, sent


@on_ranks(2)
def test_fsdp_has_a_format_for_gradients_and_one_for_parameters(rank, ranks):
    mesh = init_device_mesh("cpu", (ranks,))
    output, gradients, [exact_bytes] = sharded_step(mesh)
    # Parameters are gathered twice, so they are two thirds of the bytes.
    for kind, part in [("gradients", 1 / 3), ("parameters", 2 / 3)]:
        lossy_output, lossy_gradients, [sent] = sharded_step(mesh, **{kind: "int8"})
        assert torch.equal(lossy_output, output) == (kind == "gradients")
        assert 0 < error(lossy_gradients, gradients) < 0.02
        assert sent / exact_bytes == pytest.approx(1 - part + part * SHARES["int8"], rel=0.02)


@on_ranks(4)
def test_hybrid_sharding_can_encode_only_between_its_replicas(rank, ranks):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    _, gradients, (between, within) = sharded_step(mesh)
    _, lossy_gradients, sent = sharded_step(mesh, around_backward="int8")
    assert 0 < error(lossy_gradients, gradients) < 0.02
    assert sent == [pytest.approx(between * SHARES["int8"], rel=0.02), within]


def test_a_generator_cannot_be_decorated():
    with pytest.raises(TypeError, match="generator"):
        hccl.wire("int8")(lambda: (yield))
