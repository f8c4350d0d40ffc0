"""DDP's and FSDP's buffers lie in the library's memory, without anyone asking."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import assert_equal, on_ranks, values
from torch import nn
from torch.nn.parallel import DistributedDataParallel

without_gpu = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="DDP is left alone")


def is_shared(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(part, 16) for part in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return "hccl-heap" in line
    raise AssertionError("the tensor has no memory")


def buffer(elements):
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    return backend.allocate_tensor(elements, dtype=torch.float32, device=torch.device("cpu"))


@without_gpu
@on_ranks(2)
def test_ddps_buckets_are_shared_and_forked_loaders_still_work(rank, ranks):
    model = DistributedDataParallel(nn.Linear(512, 256, bias=False), gradient_as_bucket_view=True)
    data = [values(each, 6, 512) for each in range(ranks)]
    loader = torch.utils.data.DataLoader(
        data[rank], 2, num_workers=2, multiprocessing_context="fork"
    )
    for _ in range(2):
        for step, batch in enumerate(loader):
            model.zero_grad()
            model(batch).sum().backward()
            mean = sum(each[2 * step : 2 * step + 2].sum(0) for each in data) / ranks
            assert_equal(model.module.weight.grad, mean.expand(256, 512))
            assert is_shared(model.module.weight.grad)


@on_ranks(2)
def test_fsdps_buffers_are_shared(rank, ranks):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(
        nn.Linear(512, 256, bias=False), mesh=dist.init_device_mesh("cpu", (ranks,))
    )
    for step in range(3):
        model.zero_grad()
        model(values(step + rank, 512)).sum().backward()
        mean = sum(values(step + each, 512) for each in range(ranks)) / ranks
        assert_equal(model.weight.grad.to_local(), mean.expand(128, 512))
        assert is_shared(model.weight.grad.to_local())


@on_ranks(1)
def test_a_forked_child_cannot_touch_the_parents_buffers(rank, ranks):
    kept = buffer(100_000).fill_(1)
    freed = buffer(100_000).fill_(2)
    address = freed.data_ptr()
    del freed
    if (child := os.fork()) == 0:
        kept.fill_(3)
        del kept
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert_equal(kept, torch.ones(100_000))
    reused = buffer(99_000)
    assert reused.data_ptr() == address
    assert_equal(reused, torch.full((99_000,), 2.0))
