"""Trains TorchRec's DLRM in each of the given cases, and leaves the losses in `result`.

It is an ordinary TorchRec script, to which a backend is only a name. A case is
SHARDING/BATCHES/MODE. With the sharding "none", each process trains a whole model on all ranks'
batches, and nothing is communicated.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, comm_ops, sharding_plan
from torchrec.distributed.types import ShardedTensor, ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.pt2.checks import set_use_torchdynamo_compiling_path
from torchrec.pt2.utils import kjt_for_pt2_tracing

ROWS = {"user": 31, "item": 20, "shop": 13, "hour": 24}
DENSE_FEATURES, WIDTH, SAMPLES = 5, 16, 12
STEPS, SAVED_AFTER = 6, 3

SHARDINGS = {
    "table_wise": lambda table, ranks: sharding_plan.table_wise(table % ranks),
    "column_wise": lambda table, ranks: sharding_plan.column_wise(
        [table % ranks, (table + 1) % ranks]
    ),
    "row_wise": lambda table, ranks: sharding_plan.row_wise(),
}


def generate(batches, step, rank):
    """Batches are "fixed", or of another size "per_rank", or "per_feature" too."""
    random = torch.Generator().manual_seed(step << 8 | rank)
    samples = SAMPLES + (0 if batches != "per_rank" else 3 * rank + step % 2)
    # A feature with fewer bags than samples shares each bag among several.
    bags = [samples - (2 + index // 2) * (batches == "per_feature") for index in range(len(ROWS))]
    lengths = [torch.randint(1, 4, (count,), generator=random) for count in bags]
    ids = [
        torch.randint(rows, (int(each.sum()),), generator=random)
        for rows, each in zip(ROWS.values(), lengths, strict=True)
    ]
    shared = {}
    if batches == "per_feature":
        bag_of_sample = torch.stack([torch.arange(samples) % count for count in bags])
        shared["stride_per_key_per_rank"] = torch.IntTensor(bags).unsqueeze(1)
        shared["inverse_indices"] = (list(ROWS), bag_of_sample)
    sparse = KeyedJaggedTensor(list(ROWS), torch.cat(ids), lengths=torch.cat(lengths), **shared)
    dense = torch.randn(samples, DENSE_FEATURES, generator=random)
    return dense, sparse, (dense.sum(1) > 0).float()


def choose_optimizer(batches):
    """Adagrad has state for the checkpoint to keep, but FBGEMM's takes no batch per feature."""
    if batches == "per_feature":
        return torch.optim.SGD, {"lr": 0.5}
    # A large eps keeps it from magnifying differences in rounding.
    return torch.optim.Adagrad, {"lr": 0.1, "eps": 0.01}


def make_model(seed):
    torch.manual_seed(seed)
    tables = [
        EmbeddingBagConfig(rows, WIDTH, name, feature_names=[name]) for name, rows in ROWS.items()
    ]
    return DLRM(EmbeddingBagCollection(tables), DENSE_FEATURES, [8, WIDTH], [8, 1])


def shard(model, sharding, kind, settings):
    initial = {name: weight.clone() for name, weight in model.state_dict().items()}
    tables = model.sparse_arch.embedding_bag_collection
    _apply_optimizer_in_backward(kind, tables.parameters(), dict(settings))
    ranks = dist.get_world_size()
    places = {name: SHARDINGS[sharding](table, ranks) for table, name in enumerate(ROWS)}
    plan = sharding_plan.construct_module_sharding_plan(tables, places, device_type="cpu")
    model = DistributedModelParallel(
        model, plan=ShardingPlan({"sparse_arch.embedding_bag_collection": plan})
    )
    # Sharding draws new weights, but all shardings are to start from the same ones.
    for name, weight in model.state_dict().items():
        for part in weight.local_shards() if isinstance(weight, ShardedTensor) else []:
            (top, left), (rows, columns) = part.metadata.shard_offsets, part.metadata.shard_sizes
            part.tensor.copy_(initial[name][top : top + rows, left : left + columns])
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: kind(parameters, **settings),
    )
    return model, CombinedOptimizer([model.fused_optimizer, dense])


def set_mode(model, mode):
    """Returns what to call in place of the model.

    The mode "sync" has blocking collectives, and "as_compiled" takes the branches that TorchRec
    keeps for the compiler, without the cost of compiling. Any other but "eager" names a backend of
    torch.compile.
    """
    comm_ops.set_use_sync_collectives(mode == "sync")
    set_use_torchdynamo_compiling_path(mode == "as_compiled")
    if mode in ("eager", "sync", "as_compiled"):
        return model
    torch._dynamo.reset()
    # By default the compiler leaves TorchRec's code alone. TrainPipelinePT2 sets the same.
    config = torch._dynamo.config
    config.capture_scalar_outputs = config.capture_dynamic_output_shape_ops = True
    config.force_unspec_int_unbacked_size_like_on_torchrec_kjt = True
    config.skip_torchrec = False
    torch.ops.import_module("fbgemm_gpu.sparse_ops")
    compiled = torch.compile(model, backend=mode)
    return lambda dense, sparse: compiled(dense, kjt_for_pt2_tracing(sparse))


def loss_of(model, batch):
    dense, sparse, clicks = batch
    logits = model(dense, sparse).squeeze(1)
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, clicks)


def train_unsharded(batches):
    model = make_model(seed=0)
    kind, settings = choose_optimizer(batches)
    optimizer = kind(model.parameters(), **settings)
    for step in range(STEPS):
        ranks = range(dist.get_world_size())
        losses = torch.stack([loss_of(model, generate(batches, step, rank)) for rank in ranks])
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
        yield losses[dist.get_rank()].item()


def train(case, checkpoints, resume=False):
    """Yields this rank's loss in each step."""
    sharding, batches, mode = case.split("/")
    if sharding == "none":
        yield from train_unsharded(batches)
        return
    kind, settings = choose_optimizer(batches)
    # A resumed model starts from other weights, so that only the checkpoint can put it right.
    model, optimizer = shard(make_model(seed=1 if resume else 0), sharding, kind, settings)
    # PyTorch cannot always load an empty state, such as SGD's.
    state = {"model": model} | ({} if kind is torch.optim.SGD else {"optimizer": optimizer})
    if resume:
        checkpoint.load(state, checkpoint_id=checkpoints / case)
    forward = set_mode(model, mode)
    for step in range(SAVED_AFTER if resume else 0, STEPS):
        loss = loss_of(forward, generate(batches, step, dist.get_rank()))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step + 1 == SAVED_AFTER:
            checkpoint.save(state, checkpoint_id=checkpoints / case)
        yield loss.item()
    set_mode(model, "eager")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("checkpoints", type=Path)
    parser.add_argument("backend", nargs="?", default="gloo")
    parser.add_argument("--train", nargs="*", default=[], metavar="CASE", help="saves half-way")
    parser.add_argument("--resume", nargs="*", default=[], metavar="CASE", help="after training")
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    result = {
        "whole": {case: list(train(case, options.checkpoints)) for case in options.train},
        "resumed": {case: list(train(case, options.checkpoints, True)) for case in options.resume},
        "graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
    }
