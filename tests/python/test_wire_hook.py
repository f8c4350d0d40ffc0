"""DDP's hook with error feedback."""

import json
import os

import hccl
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from hccl.ddp import WireState, wire_hook
from ranks import CHECKOUT, assert_equal, on_ranks, torchrun
from torch import nn
from torch.nn.parallel import DistributedDataParallel

LENGTHS = [1000, 3, 4099, 64, 700]


@pytest.fixture(autouse=True)
def _on_tcp(monkeypatch):
    """Shared memory stays exact."""
    monkeypatch.setenv("HCCL_TRANSPORT", "tcp")


class Given(nn.Module):
    """Its input is its gradient. It uses its parameters in an order that DDP does not expect."""

    def __init__(self, dtype):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(length, dtype=dtype) for length in LENGTHS)

    def forward(self, gradient):
        parts = gradient.split(LENGTHS)
        return sum((self.weights[index] * parts[index]).sum() for index in (2, 0, 4, 1, 3))


class Job:
    def __init__(self, format="nvfp4", dtype=torch.float32, **options):
        self.model = DistributedDataParallel(Given(dtype), bucket_cap_mb=0.003)
        self.state = WireState(self.model, format, **options)
        self.buckets = []

        def hook(state, bucket):
            self.buckets.append([each.numel() for each in bucket.parameters()])
            return wire_hook(state, bucket)

        self.model.register_comm_hook(self.state, hook)

    def average(self, gradient):
        self.buckets.clear()
        self.model.zero_grad()
        self.model(gradient).backward()
        return torch.cat([each.grad for each in self.model.parameters()])

    def errors(self):
        (mine,) = self.state.state_dict().values()
        return torch.cat(list(mine.values()))


def gradient_of(rank, step=0):
    """Its tails are heavy, so that a format rounds many values to zero."""
    return torch.randn(sum(LENGTHS), generator=torch.Generator().manual_seed(step << 8 | rank)) ** 3


def mean_of(ranks, step=0):
    return torch.stack([gradient_of(rank, step) for rank in range(ranks)]).mean(0)


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("format", ["bfloat16", "int8", "mxfp8", "nvfp4"])
@on_ranks(2, 3)
def test_what_a_step_loses_is_in_the_state_while_buckets_change(rank, ranks, format):
    job, lost, layouts = Job(format), 0, []
    for step in range(4):
        result = job.average(gradient_of(rank, step))
        layouts.append(job.buckets.copy())
        first = result.clone()
        dist.broadcast(first, 0)
        assert_equal(result, first)
        lost += mean_of(ranks, step) - result
        held = job.errors()
        dist.all_reduce(held)
        assert lost.abs().max() > 1e-3
        torch.testing.assert_close(held, lost, rtol=0, atol=2e-5)
    assert layouts[0] != layouts[1]
    assert len(layouts[1]) > 1


@on_ranks(3)
def test_feedback_removes_the_bias_and_sends_no_more(rank, ranks):
    errors, sent = {}, {}
    for feedback in (False, True):
        job = Job(error_feedback=feedback)
        mean = sum(job.average(gradient_of(rank)) for _ in range(30)) / 30
        errors[feedback] = error(mean, mean_of(ranks))
        before = hccl.counters().bytes_sent
        job.average(gradient_of(rank))
        sent[feedback] = hccl.counters().bytes_sent - before
    assert errors[False] > 0.05
    assert errors[True] < errors[False] / 15
    exact = 2 * (ranks - 1) / ranks * 4 * sum(LENGTHS)
    assert sent[True] < 0.18 * exact
    assert sent[False] < 0.25 * exact


@pytest.mark.parametrize("distributed", [False, True])
@on_ranks(2, 3)
def test_a_new_model_resumes_with_the_same_bits(rank, ranks, distributed, tmp_path):
    job = Job()
    for step in range(3):
        job.average(gradient_of(rank, step))
    if distributed:
        checkpoint.save({"hook": job.state}, checkpoint_id=tmp_path)
    else:
        torch.save(job.state.state_dict(), tmp_path / str(rank))
    expected = [job.average(gradient_of(rank, step)) for step in range(3, 6)]
    # The first has DDP's initial buckets, and the last goes back in a running job.
    for resumed in (Job(), job):
        if distributed:
            checkpoint.load({"hook": resumed.state}, checkpoint_id=tmp_path)
        else:
            resumed.state.load_state_dict(torch.load(tmp_path / str(rank), weights_only=True))
        assert_equal([resumed.average(gradient_of(rank, step)) for step in range(3, 6)], expected)
    assert not torch.equal(Job().average(gradient_of(rank, 3)), expected[0])


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@on_ranks(2)
def test_a_step_that_overflows_shows_on_all_ranks_and_leaves_nothing(rank, ranks, bad):
    job, expected = Job(), Job().average(gradient_of(rank))
    for place in (0, 64, 1001, 2000, -1):
        # The other buckets are finite, and their errors would swamp the next gradients.
        overflowed = 1e30 * gradient_of(rank)
        if rank == 1:
            overflowed[place] = bad
        assert not job.average(overflowed)[place].isfinite()
        assert not job.errors().any()
        assert_equal(job.average(gradient_of(rank)), expected)


@on_ranks(2)
def test_an_overflow_is_forgotten_although_ddp_skips_the_last_bucket(rank, ranks):
    class FirstUnused(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.zeros(4096) for _ in range(3))

        def forward(self, gradient):
            return ((self.weights[1] + self.weights[2]) * gradient).sum()

    options = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    model = DistributedDataParallel(FirstUnused(), bucket_cap_mb=0.001, **options)
    model.register_comm_hook(WireState(model, "int8"), wire_hook)
    for value in (1.0, float("inf"), 1.0):
        model.zero_grad()
        model(torch.full((4096,), value)).backward()
        assert model.module.weights[2].grad.isfinite().all() == (value == 1)


@on_ranks(2)
def test_narrow_gradients_have_feedback_and_wide_ones_are_exact(rank, ranks):
    for dtype in (torch.bfloat16, torch.float16):
        job = Job(dtype=dtype)
        mean = sum(job.average(gradient_of(rank).to(dtype)).float() for _ in range(20)) / 20
        assert error(mean, mean_of(ranks)) < 0.01
    result = Job(dtype=torch.float64).average(gradient_of(rank).double())
    assert_equal(result, (gradient_of(0).double() + gradient_of(1).double()) / 2)


@on_ranks(2, backend=None)
def test_shared_memory_stays_exact(rank, ranks, store):
    del os.environ["HCCL_TRANSPORT"]
    dist.init_process_group("hccl", store=store, rank=rank, world_size=ranks)
    job = Job()
    assert_equal(job.average(gradient_of(rank)), mean_of(ranks))
    assert not job.errors().any()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 8, sparse=True)
        self.convolution = nn.Conv2d(8, 8, 3, padding=1).to(memory_format=torch.channels_last)
        self.frozen = nn.Linear(3, 3).requires_grad_(False)
        self.unused = nn.Linear(5, 5)
        self.register_buffer("offset", torch.randn(8, 1, 1))

    def forward(self, ids):
        image = self.table(ids).permute(0, 3, 1, 2) + self.offset
        return self.frozen(self.convolution(image)).square().sum()


@pytest.mark.parametrize("as_view", [False, True])
@on_ranks(2, backend=None)
def test_a_model_with_sparse_unused_and_strided_gradients(rank, ranks, store, as_view):
    os.environ["HCCL_REPLACE"] = "gloo"
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    models = []
    for _ in range(2):
        torch.manual_seed(rank)
        options = {"find_unused_parameters": True, "gradient_as_bucket_view": as_view}
        models.append(DistributedDataParallel(Mixed(), **options))
    exact, hooked = models
    hooked.register_comm_hook(WireState(hooked, "int8"), wire_hook)
    for _ in range(3):
        ids = torch.randint(4, (2, 3, 3))
        for model in models:
            model.zero_grad()
            model(ids).backward()
        assert_equal(hooked.state_dict(), exact.state_dict())
        ours, theirs = hooked.module, exact.module
        assert_equal(ours.table.weight.grad.to_dense(), theirs.table.weight.grad.to_dense())
        assert 0 < error(ours.convolution.weight.grad, theirs.convolution.weight.grad) < 0.02
        assert ours.unused.weight.grad is None


@on_ranks(2)
def test_a_wrong_model_or_state_is_refused(rank, ranks):
    job = Job()
    states = [None] * ranks
    dist.all_gather_object(states, job.state.state_dict())
    with pytest.raises(ValueError, match=f"needs 'rank {rank} of 2'"):
        job.state.load_state_dict(states[1 - rank])
    other = DistributedDataParallel(nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"another model's.*bias"):
        WireState(other, "int8").load_state_dict(states[rank])
    with pytest.raises(TypeError, match="not a Linear"):
        WireState(other.module, "int8")
    on_gloo = DistributedDataParallel(nn.Linear(1, 1), process_group=dist.new_group(backend="gloo"))
    with pytest.raises(dist.DistBackendError, match="another backend"):
        WireState(on_gloo, "int8")
    other.register_comm_hook(job.state, wire_hook)
    with pytest.raises(ValueError, match="made for another model"):
        other(torch.ones(1)).backward()


@on_ranks(2)
def test_a_rank_that_has_joined_still_takes_part(rank, ranks):
    job = Job("int8")
    with job.model.join():
        results = [job.average(gradient_of(rank, step)) for step in range(2 + 2 * rank)]
    expected = mean_of(ranks, 1) if rank == 0 else gradient_of(1, 3) / ranks
    assert error(results[-1], expected) < 0.03


@pytest.mark.slow
def test_the_benchmark_trains_both_models_alike_on_fewer_bytes():
    arguments = ["loss", "--steps", 5, "--ways", "exact", "int8+feedback"]
    output = torchrun(2, CHECKOUT / "perf/pytorch_wire.py", *arguments).stdout
    runs = [json.loads(line) for line in output.splitlines()]
    assert len(runs) == 4
    for exact, lossy in (runs[:2], runs[2:]):
        assert lossy["losses"] == pytest.approx(exact["losses"], rel=0.01)
        assert lossy["bytes"] < 0.3 * exact["bytes"]
