"""The cases of the race, with their sizes and targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

ELEMENT_BYTES = 4
IN_BLOCKS = ("allgather", "reducescatter", "alltoall", "alltoallv", "gather", "scatter")

# Each power of two from 8 B to 128 MiB, and the sizes halfway between.
EVERY_SIZE = (*(base << shift for shift in range(24) for base in (8, 12)), 128 << 20)
FROM_48_KIB = tuple(size for size in EVERY_SIZE if size >= 48 << 10)
EVERY_EIGHTH = tuple(8 << shift for shift in range(0, 22, 3))
# Each is a prime number of elements on each of two ranks.
ODD_SIZES = tuple(8 * count for count in (3, 13, 83, 701, 5_003, 41_011, 333_331, 2_000_003))


@dataclass(frozen=True)
class Case:
    title: str
    collective: str
    target: tuple[float, float] | None = None  # For the geometric mean, and for the worst size.
    nominal_sizes: Sequence[int] = EVERY_EIGHTH
    ranks: int = 2
    flags: str = ""
    tcp: bool = False
    against_blocking: bool = False  # The only peer is then hccl's own blocking call.

    def sizes(self, least: int, most: int) -> list[int]:
        """Returns the sizes as hccl-perf reports them, with whole elements in each block."""
        if self.collective == "barrier":
            return [0]
        unit = ELEMENT_BYTES * (self.ranks if self.collective in IN_BLOCKS else 1)
        chosen = (size for size in self.nominal_sizes if least <= size <= most)
        return sorted({max(size // unit, 1) * unit for size in chosen})


TARGETS = {
    "allreduce": Case("Allreduce, 2 ranks", "allreduce", (1.8, 1.0), EVERY_SIZE),
    "memalloc": Case(
        "Allreduce on hcclMemAlloc memory", "allreduce", (1.8, 1.0), FROM_48_KIB, flags="-R 1"
    ),
    "allgather": Case("Allgather, 2 ranks", "allgather", (1.6, 1.0), EVERY_SIZE),
    "reducescatter": Case("Reduce-scatter, 2 ranks", "reducescatter", (1.6, 1.0), EVERY_SIZE),
    "alltoall": Case("Alltoall, 2 ranks", "alltoall", (1.6, 1.0), EVERY_SIZE),
    "broadcast": Case("Broadcast, 2 ranks", "broadcast", (1.35, 0.95), EVERY_SIZE),
    "alltoallv": Case(
        "Alltoallv with Zipf's skew", "alltoallv", (1.35, 0.95), EVERY_SIZE, flags="--skew 1"
    ),
    "sendrecv": Case("Send and receive, 2 ranks", "sendrecv", (1.35, 0.95), EVERY_SIZE),
    "crowded": Case("Allreduce, 8 ranks", "allreduce", (2.0, 0.95), EVERY_SIZE, ranks=8),
    "allgather-8": Case("Allgather, 8 ranks", "allgather", (1.4, 0.95), FROM_48_KIB, ranks=8),
    "broadcast-8": Case("Broadcast, 8 ranks", "broadcast", (1.4, 0.95), FROM_48_KIB, ranks=8),
    "tcp": Case("Allreduce over TCP", "allreduce", (1.6, 1.1), EVERY_SIZE, tcp=True),
}

WIDTH = {
    **{
        name: Case(f"{name.capitalize()}, 2 ranks", name)
        for name in ("reduce", "gather", "scatter", "barrier")
    },
    **{
        f"{name}-{ranks}": Case(f"{name.capitalize()}, {ranks} ranks", name, ranks=ranks)
        for name in ("allreduce", "allgather", "broadcast", "alltoall")
        for ranks in (3, 5)
    },
    **{
        f"{name}-odd": Case(f"{name.capitalize()}, odd sizes", name, nominal_sizes=ODD_SIZES)
        for name in ("allreduce", "allgather", "broadcast")
    },
    **{
        f"{name}-unaligned": Case(f"{name.capitalize()}, unaligned by 4 B", name, flags="-u 1")
        for name in ("allreduce", "allgather", "broadcast")
    },
    **{
        name: Case(f"{title}, against blocking", collective, flags=flags, against_blocking=True)
        for name, title, collective, flags in (
            ("stream", "Allreduce on a stream", "allreduce", "-z 0"),
            ("graph", "Allreduce from a graph", "allreduce", "--launch graph"),
            ("sendrecv-stream", "Sends on a stream", "sendrecv", "-z 0"),
            ("sendrecv-graph", "Sends from a graph", "sendrecv", "--launch graph"),
            ("put", "Put", "sendrecv", "--via put"),
            ("get", "Get", "sendrecv", "--via get"),
            ("put-memalloc", "Put on hcclMemAlloc memory", "sendrecv", "--via put -R 2"),
            ("get-memalloc", "Get on hcclMemAlloc memory", "sendrecv", "--via get -R 2"),
        )
    },
}

CASES = {**TARGETS, **WIDTH}
