"""HCCL_REPLACE=gloo, and hccl under its own name as a backend for the CPU."""

import os
import time
from datetime import timedelta

import hccl
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from ranks import assert_equal, await_signal, on_ranks, python, run_ranks, signal, torchrun
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.device_mesh import init_device_mesh

SUMS_ON_GLOO = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
for group in (None, dist.new_group(backend="gloo")):
    dist.all_reduce(torch.ones(1), group=group)
import hccl
assert hccl.counters().operations == hccl.counters(group).operations == 1
"""
ALONE = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "RANK": "0", "WORLD_SIZE": "1"}


@pytest.fixture
def replacing(monkeypatch):
    monkeypatch.setenv("HCCL_REPLACE", "gloo")


def assert_served(group):
    before = hccl.counters(group).bytes_sent
    tensor = torch.ones(8)
    dist.all_reduce(tensor, group=group)
    assert_equal(tensor, torch.full((8,), float(dist.get_world_size(group))))
    assert hccl.counters(group).bytes_sent > before


@pytest.mark.usefixtures("replacing")
@pytest.mark.parametrize("name", ["gloo", "GLOO", "cpu:gloo", None])
@on_ranks(4, backend=None)
def test_every_group_that_asks_for_gloo_is_served(rank, ranks, store, name):
    dist.init_process_group(name, store=store, rank=rank, world_size=ranks)
    assert dist.group.WORLD._get_backend_name() == "gloo"
    assert_served(None)
    pair = dist.new_group([1, 3], backend="gloo")
    if rank % 2:
        assert_served(pair)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    for dimension in mesh.mesh_dim_names:
        assert_served(mesh.get_group(dimension))
    assert hccl.counters(mesh["model"]) == hccl.counters(mesh.get_group("model"))
    # PyTorch 2.11 wants the bare name, also from Gloo.
    dist.monitored_barrier(dist.new_group(backend="gloo"), timedelta(seconds=60))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([float(rank)])).backward()
    assert model.module.weight.grad == 1.5


@pytest.mark.usefixtures("replacing")
@on_ranks(2, backend=None)
def test_gloos_class_and_options_are_served(rank, ranks, store):
    del os.environ["HCCL_SOCKET_IFNAME"], os.environ["GLOO_SOCKET_IFNAME"]
    gloo = dist.ProcessGroupGloo
    for number, where in enumerate([{"interface": "lo"}, {"hostname": "127.0.0.1"}]):
        options = gloo._Options()
        options._devices = [gloo.create_device(**where)]
        options._threads = 4
        options._timeout = timedelta(seconds=77)
        backend = gloo(dist.PrefixStore(str(number), store), rank, ranks, options)
        assert os.environ["HCCL_SOCKET_IFNAME"] == "=lo"
        assert isinstance(backend, gloo)
        assert backend.options._timeout == timedelta(seconds=77)
        backend._set_default_timeout(timedelta(seconds=88))
        assert backend.options._timeout == timedelta(seconds=88)
        tensor = torch.ones(3)
        blocking = dist.AllreduceOptions()
        blocking.asyncOp = False
        backend.allreduce([tensor], blocking).wait()
        assert_equal(tensor, torch.full((3,), 2.0))
        assert hccl.counters(backend).operations == 1


@pytest.mark.usefixtures("replacing")
@on_ranks(2, backend="gloo")
def test_calls_that_only_move_data_compare_bytes_as_gloo_does(rank, ranks):
    floats = torch.arange(4.0)
    tensor = floats.clone() if rank == 0 else torch.zeros(16, dtype=torch.uint8)
    dist.broadcast(tensor, 0)
    assert_equal(tensor.view(torch.float32), floats)
    dist.send(tensor, 1) if rank == 0 else dist.recv(tensor.zero_(), 0)
    assert_equal(tensor.view(torch.float32), floats)


@pytest.mark.usefixtures("replacing")
@on_ranks(2, backend="gloo")
def test_a_receive_may_be_posted_longer_than_the_timeout_before_its_message(rank, ranks):
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
    tensor = torch.full((4,), float(rank))
    if rank == 0:
        work = dist.irecv(tensor, 1)
        time.sleep(1.5)
        dist.group.WORLD.set_timeout(timedelta(seconds=60))
        signal("late")
        work.wait()
        assert_equal(tensor, torch.ones(4))
    else:
        dist.group.WORLD.set_timeout(timedelta(seconds=60))
        await_signal("late")
        dist.send(tensor, 0)


@on_ranks(2, backend="gloo")
def test_without_the_variable_gloo_is_gloo(rank, ranks):
    assert type(dist.group.WORLD._get_backend(torch.device("cpu"))) is dist.ProcessGroupGloo
    with pytest.raises(dist.DistBackendError, match="another backend"):
        hccl.counters()
    dist.barrier()


@pytest.mark.usefixtures("replacing")
def test_a_subclass_of_gloo_is_refused():
    class Logging(dist.ProcessGroupGloo):
        pass

    with pytest.raises(TypeError, match="cannot serve Logging"):
        Logging(dist.HashStore(), 0, 1)


def test_a_job_says_once_that_gloo_is_replaced(tmp_path):
    (tmp_path / "job.py").write_text(SUMS_ON_GLOO)
    said = torchrun(2, tmp_path / "job.py", HCCL_REPLACE=" Gloo, ").stderr
    assert said.count("hccl: serving the groups that ask for Gloo") == 1


def test_gloo_is_replaced_where_pytorch_loads_no_plug_ins():
    python("-c", SUMS_ON_GLOO, HCCL_REPLACE="gloo", TORCH_DEVICE_BACKEND_AUTOLOAD="0", **ALONE)


def test_a_backend_that_cannot_be_replaced_is_refused():
    result = python("-c", "import torch", HCCL_REPLACE="gloo,nccl", check=False)
    assert result.returncode != 0
    assert 'HCCL_REPLACE is "gloo,nccl", but only gloo can be replaced' in result.stderr


@pytest.mark.parametrize("name", ["hccl", "open_hccl", "cpu:hccl"])
def test_sharded_tensors_take_hccl_for_a_cpu_backend(name, tmp_path):
    def body(rank, ranks):
        on_one = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu"]), 4, 4)
        on_both = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 4)
        assert on_one.device.type == "cpu"
        whole = torch.zeros(4, 4) if rank == 0 else None
        on_both.gather(0, whole)
        checkpoint.save({"table": on_one}, checkpoint_id=tmp_path)
        for shard in on_one.local_shards():
            shard.tensor.zero_()
        checkpoint.load({"table": on_one}, checkpoint_id=tmp_path)
        if rank == 0:
            assert_equal(whole, torch.ones(4, 4))
            assert_equal(on_one.local_tensor(), torch.ones(4, 4))

    run_ranks(body, 2, backend=name)


@on_ranks(3)
def test_no_group_is_named_custom_which_torchrec_takes_for_a_mock(rank, ranks):
    mesh = init_device_mesh("cpu", (ranks, 1))
    for group in (dist.group.WORLD, dist.new_group(), mesh.get_group(0), mesh.get_group(1)):
        assert group._get_backend_name() == "gloo"
        assert dist.get_backend(group) == "hccl"


@pytest.mark.parametrize(
    "name", ["cpu:gloo,cuda:hccl", "cuda:hccl,cpu:gloo", "cpu:hccl,cuda:gloo", "cuda:gloo,cpu:hccl"]
)
def test_each_device_of_a_mixed_group_keeps_its_backend(name):
    def body(rank, ranks):
        assert dist.group.WORLD._get_backend_name() != "custom"
        for device, backend in (pair.split(":") for pair in name.split(",")):
            assert dist.group.WORLD._get_backend(torch.device(device)).name() == backend
        # Gloo's start-up fails on a rank whose peer has left already.
        signal(f"made {rank}")
        await_signal(f"made {1 - rank}")

    run_ranks(body, 2, backend=name)


@on_ranks(2, backend=None)
def test_the_public_class_makes_a_backend_from_a_store(rank, ranks, store):
    backend = hccl.ProcessGroupHCCL(store, rank, ranks, timedelta(seconds=60))
    assert isinstance(backend, hccl.ProcessGroupHCCL)
    group = dist.ProcessGroup(store, rank, ranks)
    group._register_backend(torch.device("cpu"), group.BackendType.CUSTOM, backend)
    tensor = torch.ones(2)
    group.allreduce([tensor]).wait()
    assert_equal(tensor, torch.full((2,), 2.0))
    assert hccl.counters(group).operations == hccl.counters(backend).operations == 1
