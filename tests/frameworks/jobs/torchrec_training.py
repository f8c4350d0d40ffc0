"""Trains TorchRec's DLRM in each of the given cases, and writes the losses as JSON.

It is an ordinary TorchRec script, to which a backend is only a name. A case is
SHARDING/BATCHES/MODE. With the sharding "none", each process trains a whole model on all ranks'
batches, and nothing is communicated.
"""

import argparse
import contextlib
import json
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
        shared["stride_per_key_per_rank"] = [[count] for count in bags]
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


def compile_with_tables(model):
    """By default the compiler leaves TorchRec's code alone. TrainPipelinePT2 sets the same."""
    torch._dynamo.reset()
    config = torch._dynamo.config
    config.capture_scalar_outputs = config.capture_dynamic_output_shape_ops = True
    config.force_unspec_int_unbacked_size_like_on_torchrec_kjt = True
    config.skip_torchrec = False
    torch.ops.import_module("fbgemm_gpu.sparse_ops")
    compiled = torch.compile(model, backend="aot_eager")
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


def train(case, save, resume):
    """Yields this rank's loss in each step."""
    sharding, batches, mode = case.split("/")
    if sharding == "none":
        yield from train_unsharded(batches)
        return
    # A resumed model starts from other weights, so that only the checkpoint can put it right.
    model, optimizer = shard(make_model(seed=1 if resume else 0), sharding, *choose_optimizer(batches))

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    if resume:
        loaded = state()
        checkpoint.load(loaded, checkpoint_id=resume / case)
        model.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])
    forward = compile_with_tables(model) if mode == "compiled" else model
    with comm_ops.torchrec_use_sync_collectives() if mode == "sync" else contextlib.nullcontext():
        for step in range(SAVED_AFTER if resume else 0, STEPS):
            loss = loss_of(forward, generate(batches, step, dist.get_rank()))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if save and step + 1 == SAVED_AFTER:
                checkpoint.save(state(), checkpoint_id=save / case)
            yield loss.item()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", default="gloo")
    parser.add_argument("--output", type=Path, required=True, help="a folder, for a file a rank")
    parser.add_argument("--save", type=Path)
    parser.add_argument("--resume", type=Path)
    parser.add_argument("cases", nargs="+")
    options = parser.parse_args()

    dist.init_process_group(options.backend)
    losses = {case: list(train(case, options.save, options.resume)) for case in options.cases}
    (options.output / f"losses-{dist.get_rank()}.json").write_text(json.dumps(losses))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
