"""What narrow floats and reproducible mode cost, against hccl's own plain float32 allreduce."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field

from peers import LONGEST_RUN_S, Folders
from report import row, size_text

ROUNDS = 9


@dataclass(frozen=True)
class Variant:
    title: str
    ranks: int
    datatype: str = "float32"
    environment: Mapping[str, str] = field(default_factory=dict)


REPRODUCIBLE = {"HCCL_REPRODUCIBLE": "1"}
VARIANTS = (
    Variant("bfloat16, 2 ranks", 2, "bfloat16"),
    Variant("float16, 2 ranks", 2, "float16"),
    Variant("Reproducible, 2 ranks", 2, environment=REPRODUCIBLE),
    Variant("Reproducible, 8 ranks", 8, environment=REPRODUCIBLE),
)


def _time(folders: Folders, variant: Variant, size: int) -> float:
    programs = folders.build / "bin"
    file = folders.work / "results/overhead.json"
    calls = min(max((64 << 20) // (size * variant.ranks), 3), 4000)
    command = [programs / "hccl", "run", "-n", variant.ranks, programs / "hccl-perf", "allreduce"]
    command += ["-b", size, "-e", size, "-n", calls, "-d", variant.datatype]
    command += ["--json", file, "--force"]
    subprocess.run(
        [str(word) for word in command],
        env={**os.environ, "HCCL_SOCKET_IFNAME": "lo", **variant.environment},
        stdout=subprocess.DEVNULL,
        timeout=LONGEST_RUN_S,
        check=True,
    )
    return float(json.loads(file.read_text())["results"][0]["out_of_place"]["time_us"])


def overhead_table(folders: Folders, least: int, most: int) -> str:
    """A type or a mode needs a job of its own, so short jobs take the place of batches."""
    sizes = [size for size in (8, 4 << 10, 64 << 10, 1 << 20, 32 << 20) if least <= size <= most]
    lines = [
        row(["Share of float32's speed", *map(size_text, sizes)]),
        "|---|" + "--:|" * len(sizes),
    ]
    for variant in VARIANTS:
        print(variant.title, flush=True)
        plain = Variant("", variant.ranks)
        shares = (
            statistics.median(
                _time(folders, plain, size) / _time(folders, variant, size) for _ in range(ROUNDS)
            )
            for size in sizes
        )
        lines.append(row([variant.title, *(f"{share:.2f}" for share in shares)]))
    return "\n".join(lines)
