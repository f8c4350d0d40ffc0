"""Takes one step of torchrec_training.py's model, with a wire format in either pass or in none."""

import hccl
import torch
import torch.distributed as dist
import torchrec_training as training
from torchrec.distributed import comm_ops
from torchrec.distributed.types import ShardedTensor


def tables_of(model):
    weights = [each for each in model.state_dict().values() if isinstance(each, ShardedTensor)]
    return torch.cat([part.tensor.flatten() for each in weights for part in each.local_shards()])


def step(sharding, batches, forward, backward):
    """Gives what each pass makes of the embeddings, and the bytes that it sends."""
    model, _ = training.shard(training.make_model(0), sharding, torch.optim.SGD, {"lr": 1})
    _, sparse, _ = training.generate(batches, 0, dist.get_rank())
    tables, sent = tables_of(model), [hccl.counters().bytes_sent]
    with hccl.wire(forward):
        pooled = model.module.sparse_arch(sparse)
    sent.append(hccl.counters().bytes_sent)
    gradient = torch.randn(pooled.shape, generator=torch.Generator().manual_seed(dist.get_rank()))
    with hccl.wire(backward):
        pooled.backward(gradient)
    sent.append(hccl.counters().bytes_sent)
    return {
        "forward": (pooled.detach(), sent[1] - sent[0]),
        "backward": (tables_of(model) - tables, sent[2] - sent[1]),
    }


def compare(case):
    sharding, batches, mode = case.split("/")
    comm_ops.set_use_sync_collectives(mode == "sync")
    exact = step(sharding, batches, "exact", "exact")
    report = {}
    for lossy, formats in {"forward": ("int8", "exact"), "backward": ("exact", "int8")}.items():
        for name, (values, sent) in step(sharding, batches, *formats).items():
            expected, exact_sent = exact[name]
            error = float((values - expected).norm() / expected.norm())
            report.setdefault(lossy, {})[name] = {"error": error, "share": sent / exact_sent}
    return report


CASES = [
    *(f"{sharding}/fixed/eager" for sharding in training.SHARDINGS),
    "row_wise/per_rank/eager",
    "table_wise/per_feature/eager",
    "row_wise/fixed/sync",
]

dist.init_process_group("gloo")
result = {"cases": {case: compare(case) for case in CASES}}
