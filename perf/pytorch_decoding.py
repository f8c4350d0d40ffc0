"""Decodes with Transformers' tensor-parallel Llama on hccl and on Gloo in turns.

    torchrun --nproc-per-node 2 perf/pytorch_decoding.py

A rank's time in a blocking call, or in the wait for a functional one, is split at the moment when
the last rank makes that call: waiting before, communication after. The time to start a functional
call is all communication. The weights are random.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pytorch_comparison as comparison
import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

HEAD = 64
PROMPT = 8
VOCABULARY = 4096


class Collectives:
    """Times the model's collectives, and directs them to `group`.

    A model for each backend would not do. Transformers makes its own device meshes, and DTensor's
    caches take meshes of one shape for the same, whatever their groups.
    """

    def __init__(self) -> None:
        self.group: Any = None
        # A span has the beginning and end of a start, then of a wait. A blocking call is all wait.
        self.spans: dict[str, list[list[int]]] = defaultdict(list)
        self._awaited: list[int] | None = None
        self._all_reduce, dist.all_reduce = dist.all_reduce, self._blocking  # type: ignore
        operators: Any = torch.ops._c10d_functional
        self._wait_tensor, operators.wait_tensor = operators.wait_tensor, self._wait
        operators.all_reduce = self._functional("allreduce", operators.all_reduce)
        operators.all_gather_into_tensor = self._functional(
            "allgather", operators.all_gather_into_tensor
        )

    def _blocking(self, tensor: torch.Tensor, group: Any) -> None:
        entered = time.time_ns()
        self._all_reduce(tensor, group=self.group)
        left = time.time_ns()
        self.spans["blocking allreduce"].append([entered, entered, entered, left])

    def _functional(self, name: str, operator: Any) -> Callable[..., Any]:
        def call(tensor: torch.Tensor, argument: Any, _: Any) -> Any:
            assert self._awaited is None
            group = self.group.group_name
            entered = time.time_ns()
            result = operator(tensor, argument, group)
            self._awaited = [entered, time.time_ns()]
            self.spans[f"functional {name}"].append(self._awaited)
            return result

        return call

    def _wait(self, tensor: torch.Tensor) -> Any:
        entered = time.time_ns()
        result = self._wait_tensor(tensor)
        left = time.time_ns()
        assert self._awaited is not None
        self._awaited += [entered, left]
        self._awaited = None
        return result


def load_model(options: argparse.Namespace) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=options.heads * HEAD,
        intermediate_size=options.heads * HEAD * 11 // 4,
        num_hidden_layers=options.layers,
        num_attention_heads=options.heads,
        eos_token_id=None,
    )
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    # Transformers shards a model only while it loads it.
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.LlamaForCausalLM(config)
        config.save_pretrained(folder)
        torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")
        parallel = DistributedConfig(tp_size=dist.get_world_size())
        return type(model).from_pretrained(folder, distributed_config=parallel, dtype=options.dtype)


def split_times(spans: dict[str, list[list[int]]], tokens: int) -> dict[str, float]:
    """Returns microseconds a token, as a mean over ranks."""
    times, communication, total = {}, 0.0, 0.0
    for name, each in spans.items():
        # [rank, call]
        entered, started, wait_began, left = comparison.from_all_ranks(torch.tensor(each)).unbind(2)
        all_there = entered.amax(0)
        start, wait, waiting = (
            nanoseconds.sum(1).double().mean().item() / tokens / 1000
            for nanoseconds in (
                started - entered,
                left - wait_began,
                left.minimum(all_there) - wait_began.minimum(all_there),
            )
        )
        times[f"  {len(each) // tokens} x {name}"] = start + wait - waiting
        if name.startswith("functional"):
            times[f"    {name.split()[1]}'s wait()"] = wait - waiting
        communication += start + wait - waiting
        total += start + wait
    return times | {
        "communication": communication,
        "waiting for a late rank": total - communication,
        "in collectives": total,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Times tensor-parallel decoding on hccl and Gloo.")
    parser.add_argument("--rounds", type=comparison.positive, default=15)
    parser.add_argument("--tokens", type=comparison.positive, default=32, help="in each round")
    parser.add_argument("--layers", type=comparison.positive, default=4)
    parser.add_argument("--heads", type=comparison.positive, default=4, help=f"each of {HEAD}")
    parser.add_argument("--dtype", choices=("float32", "bfloat16"), default="float32")
    parser.add_argument("--untuned", action="store_true", help="leave the system's defaults")
    options = parser.parse_args()

    groups = comparison.join(tuned=not options.untuned)
    model = load_model(options)
    prompt = torch.arange(PROMPT)[None]

    def decode() -> Any:
        return model.generate(prompt, max_new_tokens=options.tokens, do_sample=False)

    # This also does PyTorch's late imports, which must find the operators unwrapped.
    expected = decode()
    collectives = Collectives()
    times: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in groups}
    for backend in comparison.alternate(1 + options.rounds):
        collectives.group = groups[backend]
        collectives.spans.clear()
        dist.barrier(collectives.group)
        began = time.perf_counter_ns()
        tokens = decode()
        elapsed = torch.tensor((time.perf_counter_ns() - began) / options.tokens / 1000)
        # With more ranks the order of a sum differs, and so may the tokens.
        if dist.get_world_size() == 2 and not tokens.equal(expected):
            raise SystemExit(f"{backend} gave other tokens")
        figures = split_times(collectives.spans, options.tokens)
        figures["token"] = comparison.from_all_ranks(elapsed).mean().item()
        for name, figure in figures.items():
            times[backend][name].append(figure)

    comparison.heading("for one token")
    for name in times["gloo"]:
        # The first round warms up.
        comparison.row(name, times["gloo"][name][1:], times["hccl"][name][1:])
    for backend, each in times.items():
        rate = 1e6 / statistics.median(each["token"][1:])
        comparison.report(f"tokens a second on {backend}: {rate:.0f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
