"""A communication hook for DistributedDataParallel that sends gradients in a wire format.

    state = hccl.ddp.WireState(model, "int8")
    model.register_comm_hook(state, hccl.ddp.wire_hook)

With error feedback, a bucket is averaged by a reduce-scatter and an allgather, which send what an
allreduce does. Between them, a block's owner sees its sum before that is quantized. So each rank
knows the errors of the terms that it sends and of the sums that it owns, and adds them to its next
gradients.
"""

# DDP compares a hook's annotations with the classes, so here they must not be strings.

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from hccl import _groups, _wire

__all__ = ["WireState", "wire_hook"]

_GROUP = 64
"""Every format encodes this many values at a time, apart from all others."""

_SERVED = (torch.float32, torch.bfloat16, torch.float16)


class _Residual:
    """The error that this rank has yet to send for one parameter, in the order of its memory."""

    def __init__(self, name: str, length: int, first_group: int) -> None:
        self.name = name
        self.first_group = first_group
        # It takes no memory until it is loaded, or a bucket gives it a place.
        self.values = torch.zeros(1, dtype=torch.float32).expand(length)


class _Layout:
    """Holds the residuals of one bucket.

    DDP's first buckets differ from its later ones, also after a restart. So that results do not
    depend on them, each parameter starts a group, and rank k % ranks owns the model's group k.
    """

    def __init__(self, residuals: list[_Residual], ranks: int, device: torch.device) -> None:
        self.residuals = residuals
        places, end = {}, 0
        for residual in sorted(residuals, key=lambda each: each.first_group):
            start = end + (residual.first_group - end) % ranks
            end = start + math.ceil(len(residual.values) / _GROUP)
            places[residual] = slice(start * _GROUP, start * _GROUP + len(residual.values))
        self.places = [places[residual] for residual in residuals]
        flat = torch.zeros(
            math.ceil(end / ranks) * ranks * _GROUP, dtype=torch.float32, device=device
        )
        for residual, place in places.items():
            residual.values = flat[place].copy_(residual.values)
        self.by_owner = flat.view(-1, ranks, _GROUP).transpose(0, 1)


class WireState:
    """The options of `wire_hook` for one model, and the errors that this rank has yet to send."""

    def __init__(
        self,
        model: DistributedDataParallel,
        format: str,
        *,
        tier: str | None = None,
        error_feedback: bool = True,
    ) -> None:
        if not isinstance(model, DistributedDataParallel):
            raise TypeError(
                f"hccl: the model must be a DistributedDataParallel, not a {type(model).__name__}"
            )
        self._wire = _wire.wire(format, tier=tier)
        self._group = model.process_group
        _groups.counters(self._group)  # It refuses a group of another backend.
        self._rank, self._ranks = self._group.rank(), self._group.size()
        self._error_feedback = error_feedback
        self._residuals: dict[Tensor, _Residual] = {}
        groups = 0
        for name, parameter in model.module.named_parameters() if error_feedback else []:
            is_reduced = parameter.requires_grad and name not in model.parameters_to_ignore
            if is_reduced and parameter.dtype in _SERVED:
                self._residuals[parameter] = _Residual(name, parameter.numel(), groups)
                groups += math.ceil(parameter.numel() / _GROUP)
        self._layouts: dict[int, _Layout] = {}
        self._is_lossy: bool | None = None
        self._overflowed = False
        self._last_bucket = -1

    def state_dict(self) -> dict[str, dict[str, Tensor]]:
        """A copy of this rank's errors. Each rank must save its own.

        The key names the rank, or torch.distributed.checkpoint would keep one rank's for all.
        """
        self._drop_errors_if_overflowed()
        return {self._key(): {each.name: each.values.clone() for each in self._residuals.values()}}

    def load_state_dict(self, state: Mapping[str, Mapping[str, Tensor]]) -> None:
        if self._key() not in state:
            raise ValueError(
                f"hccl: each rank has its own errors, and this one needs {self._key()!r}, but the "
                f"state has {list(state)}. To resume without them, load nothing"
            )
        saved = state[self._key()]
        found = {name: tuple(values.shape) for name, values in saved.items()}
        needed = {each.name: tuple(each.values.shape) for each in self._residuals.values()}
        if differing := sorted({name for name, _ in found.items() ^ needed.items()}):
            raise ValueError(f"hccl: the state is another model's, and differs in {differing}")
        for residual in self._residuals.values():
            residual.values = saved[residual.name].to(torch.float32, copy=True)
        self._layouts.clear()
        self._overflowed = False

    def _key(self) -> str:
        return f"rank {self._rank} of {self._ranks}"

    def _average(self, bucket: dist.GradBucket) -> Future[Tensor]:
        # DDP may skip a step's last bucket, so only the next step shows that one has ended.
        if bucket.index() <= self._last_bucket:
            self._drop_errors_if_overflowed()
        self._last_bucket = bucket.index()
        buffer = bucket.buffer()
        is_served = not buffer.is_sparse and buffer.dtype in _SERVED
        if self._error_feedback and is_served and self._encodes(buffer.device):
            return self._average_with_feedback(bucket)

        def finish(summed: Future[list[Tensor]]) -> Tensor:
            result = summed.value()[0]
            if self._is_lossy is not False and self._error_feedback:
                self._overflowed |= not _is_finite(result)
            return result

        with self._wire:
            work = dist.all_reduce(buffer.div_(self._ranks), group=self._group, async_op=True)
        averaged: Future[Tensor] = work.get_future().then(finish)
        return averaged

    def _encodes(self, device: torch.device) -> bool:
        """Shared memory stays exact, and there the hook must not quantize either."""
        if self._is_lossy is None:
            third = torch.full((1,), 1 / 3, dtype=torch.float32, device=device)
            sent = third.clone()
            with self._wire:
                dist.broadcast(sent, group=self._group, group_src=0)
            self._is_lossy = not torch.equal(sent, third)
        return self._is_lossy

    def _average_with_feedback(self, bucket: dist.GradBucket) -> Future[Tensor]:
        layout = self._layout_of(bucket)
        buffer, gradients = bucket.buffer(), bucket.gradients()
        for residual, gradient in zip(layout.residuals, gradients, strict=True):
            residual.values.add_(gradient.view(-1), alpha=1 / self._ranks)
        errors = layout.by_owner
        blocks = errors.clone(memory_format=torch.contiguous_format)
        own, own_errors = blocks[self._rank], errors[self._rank]
        # Formats are idempotent, so these cross the wire unchanged. The own term is not sent.
        for others in (blocks[: self._rank], blocks[self._rank + 1 :]):
            _wire.quantize(others, self._wire.format)
        errors.sub_(blocks)

        def gather(summed: Future[list[Tensor]]) -> Tensor:
            summed.value()
            own_errors.copy_(own)
            with self._wire:
                self._group._allgather_base(blocks.view(-1), own.view(-1)).wait()
            own_errors.sub_(own)
            result = blocks.transpose(0, 1).reshape(-1)
            for gradient, place in zip(gradients, layout.places, strict=True):
                gradient.view(-1).copy_(result[place])
            self._overflowed |= not _is_finite(buffer)
            return buffer

        with self._wire:
            work = self._group._reduce_scatter_base(
                own.view(-1), blocks.view(-1), dist.ReduceScatterOptions()
            )
        averaged: Future[Tensor] = work.get_future().then(gather)
        return averaged

    def _layout_of(self, bucket: dist.GradBucket) -> _Layout:
        residuals = [self._residuals.get(parameter) for parameter in bucket.parameters()]
        known = [each for each in residuals if each is not None]
        if len(known) != len(residuals):
            raise ValueError("hccl: the hook's state was made for another model")
        index = bucket.index()
        if index not in self._layouts or self._layouts[index].residuals != known:
            # Later buckets may have lost parameters to this one.
            self._layouts = {key: each for key, each in self._layouts.items() if key < index}
            self._layouts[index] = _Layout(known, self._ranks, bucket.buffer().device)
        return self._layouts[index]

    def _drop_errors_if_overflowed(self) -> None:
        """Drops all errors after a step that overflowed, which all ranks see alike.

        Such a step's finite gradients may be huge, and then so are their errors.
        """
        if self._overflowed:
            self._overflowed = False
            for layout in self._layouts.values():
                layout.by_owner.zero_()


def _is_finite(tensor: Tensor) -> bool:
    values = tensor._values() if tensor.is_sparse else tensor
    # Unlike isfinite, this is one pass that makes no tensor.
    return values.numel() == 0 or all(math.isfinite(each) for each in torch.aminmax(values))


def wire_hook(state: WireState, bucket: dist.GradBucket) -> Future[Tensor]:
    """Averages a bucket's gradients. DDP's other collectives stay exact."""
    return state._average(bucket)
