"""The two models of pytorch_wire.py, each of which can send its gradients in several ways."""

import abc
import functools
import statistics
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import hccl
import hccl.ddp
import torch
import torch.distributed as dist
from pytorch_training import dlrm
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn.parallel import DistributedDataParallel

FORMATS = ("bfloat16", "int8", "mxfp8", "nvfp4")
TORCH_HOOK = "bf16_compress_hook"
FEEDBACK = "+feedback"
WAYS = ("exact", TORCH_HOOK, *(name + suffix for name in FORMATS for suffix in ("", FEEDBACK)))


def replicate(module: nn.Module, way: str, group: dist.ProcessGroup) -> DistributedDataParallel:
    model = DistributedDataParallel(module, process_group=group)
    if way == TORCH_HOOK:
        # DDP refuses a hook of that name without a GPU.
        model.register_comm_hook(group, lambda state, bucket: bf16_compress_hook(state, bucket))
    elif way != "exact":
        format = way.removesuffix(FEEDBACK)
        state = hccl.ddp.WireState(model, format, error_feedback=format != way)
        model.register_comm_hook(state, hccl.ddp.wire_hook)
    return model


class Training(abc.ABC):
    """The seed decides the first weights and the batches."""

    model: DistributedDataParallel
    steps: int

    @abc.abstractmethod
    def __init__(self, way: str, seed: int, group: dist.ProcessGroup) -> None: ...

    @abc.abstractmethod
    def batch(self, step: int) -> Any: ...

    @abc.abstractmethod
    def step(self, batch: Any) -> float:
        """Returns this rank's loss, or the mean of all ranks'."""

    @abc.abstractmethod
    def final_loss(self, losses: list[float]) -> float:
        """On data that the model had not seen."""


@functools.cache
def text() -> tuple[Tensor, Tensor]:
    """Gives bytes to train on, and every tenth page of 4 KiB to test on.

    They are the help topics that come with Python, which are parts of its documentation: copyright
    the Python Software Foundation, under the PSF License. Some topics repeat others' paragraphs.
    """
    paragraphs = dict.fromkeys(part for topic in topics.values() for part in topic.split("\n\n"))
    data = torch.tensor(list("\n\n".join(paragraphs).encode("ascii", "replace")))
    held_out = torch.arange(len(data)) // 4096 % 10 == 9
    return data[~held_out], data[held_out]


class Transformer(nn.Module):
    CONTEXT, WIDTH, LAYERS, CHARACTERS = 64, 128, 2, 128

    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(self.CHARACTERS, self.WIDTH)
        self.places = nn.Parameter(torch.randn(self.CONTEXT, self.WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                self.WIDTH, 4, 4 * self.WIDTH, dropout=0, batch_first=True, norm_first=True
            )
            for _ in range(self.LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(self.WIDTH), nn.Linear(self.WIDTH, self.CHARACTERS))
        self.mask = nn.Transformer.generate_square_subsequent_mask(self.CONTEXT)

    def forward(self, windows: Tensor) -> Tensor:
        """Returns the loss of predicting each character from those before it."""
        hidden = self.characters(windows[:, :-1]) + self.places
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        logits = self.head(hidden).flatten(0, 1)
        return nn.functional.cross_entropy(logits, windows[:, 1:].flatten())


class LanguageModel(Training):
    steps = 400

    def __init__(self, way: str, seed: int, group: dist.ProcessGroup) -> None:
        torch.manual_seed(seed)
        self.seed = seed
        self.model = replicate(Transformer(), way, group)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-3, fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / 30, max(1 - step / self.steps, 0.02))
        )

    def batch(self, step: int) -> Tensor:
        random = torch.Generator().manual_seed(self.seed << 24 | step << 8 | dist.get_rank())
        windows = text()[0].unfold(0, Transformer.CONTEXT + 1, 1)
        return windows[torch.randint(len(windows), (8,), generator=random)]

    def step(self, batch: Tensor) -> float:
        self.optimizer.zero_grad()
        loss = self.model(batch)
        loss.backward()
        self.optimizer.step()
        self.schedule.step()
        return float(loss.detach())

    @torch.no_grad()
    def final_loss(self, losses: list[float]) -> float:
        windows = text()[1].unfold(0, Transformer.CONTEXT + 1, Transformer.CONTEXT)
        return float(self.model.module(windows[dist.get_rank() :: dist.get_world_size()]))


class Recommender(dlrm.Trainer, Training):
    """The example's model, with DDP in place of its own allreduce, so that hooks apply."""

    steps = 1000

    def __init__(self, way: str, seed: int, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.seed = seed
        torch.manual_seed(seed << 8 | self.rank)
        nn.init.normal_(self.tables.weight, std=0.1)
        for module in self.dense.modules():
            if isinstance(module, nn.Linear):
                module.reset_parameters()
        self.model = replicate(self.dense, way, group)
        self.dense = self.model  # type: ignore[assignment]
        self.wire = hccl.wire("exact" if way == TORCH_HOOK else way.removesuffix(FEEDBACK))

    def communicate(self, name: str, collective: Callable[..., Any], *arguments: Any) -> None:
        if collective is dist.all_reduce:
            self.gradients *= self.ranks  # DDP has averaged them, and the example wants the sum.
        elif collective is dist.all_to_all_single:
            with self.wire:
                super().communicate(name, collective, *arguments)
        else:
            super().communicate(name, collective, *arguments)

    def batch(self, step: int) -> dlrm.Batch:
        return dlrm.generate(self.seed << 16 | step, self.rank, 128)

    def step(self, batch: dlrm.Batch) -> float:  # type: ignore[override]
        return super().step(batch)[0]

    def final_loss(self, losses: list[float]) -> float:
        """Every batch is new."""
        return statistics.mean(losses[-100:])


MODELS: dict[str, type[Training]] = {"language": LanguageModel, "recommendation": Recommender}
