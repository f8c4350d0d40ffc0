"""Pools the runs of one case, and decides which peer is worth timing at which size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

PLACEMENTS = ("out_of_place", "in_place")
DISTANCES = ("near", "far")
ALL = "all"
# The median of fewer pairs of batches is no evidence of a ratio at that distance.
FEWEST_PAIRS = 2
# A peer is timed no further at a size where it takes this many times as long as another.
BEATEN_BY = 1.5
# The margin is wider if the two were not seen at the same distance, as that changes the ratios.
BEATEN_ACROSS_DISTANCES_BY = 2.5


@dataclass(frozen=True)
class Reading:
    ratio: float  # The peer's time over hccl's.
    hccl_us: float
    peer_us: float
    pairs: int


def weighted_median(values: Iterable[tuple[float, int]]) -> float:
    """Takes the lower of two middle values, which for a ratio is the one against hccl."""
    ordered = sorted(values)
    left = sum(weight for _, weight in ordered) / 2
    for value, weight in ordered:
        left -= weight
        if left <= 0:
            return value
    raise ValueError("there are no values")


class Tally:
    def __init__(self) -> None:
        # By peer, and then by size, placement and distance.
        self._runs: dict[str, dict[tuple[int, str, str], list[Reading]]] = {}
        self.round_trips_ns: dict[str, list[float]] = defaultdict(list)

    def add(self, peer: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Takes the rows of hccl-perf's JSON."""
        runs = self._runs.setdefault(peer, {})
        for row in rows:
            for placement in filter(row.get, PLACEMENTS):
                for cores in (ALL, *DISTANCES):
                    prefix = "" if cores == ALL else f"{cores}_"
                    fields = ("ratio", "time_us", "mpi_time_us", "pairs")
                    reading = Reading(*(row[placement][prefix + field] for field in fields))
                    if reading.pairs == 0:
                        continue
                    runs.setdefault((row["size_bytes"], placement, cores), []).append(reading)
                    if cores != ALL:
                        self.round_trips_ns[cores].append(row[placement][f"{prefix}round_trip_ns"])

    def peers(self) -> list[str]:
        return list(self._runs)

    def sizes(self, peer: str | None = None) -> list[int]:
        peers = self.peers() if peer is None else [peer]
        return sorted({size for each in peers for size, _, _ in self._runs.get(each, {})})

    def reading(
        self, peer: str, size: int, placement: str = PLACEMENTS[0], cores: str = ALL
    ) -> Reading | None:
        runs = self._runs.get(peer, {}).get((size, placement, cores), [])
        pairs = sum(run.pairs for run in runs)
        if pairs < FEWEST_PAIRS:
            return None
        return Reading(
            weighted_median((run.ratio, run.pairs) for run in runs),
            weighted_median((run.hccl_us, run.pairs) for run in runs),
            weighted_median((run.peer_us, run.pairs) for run in runs),
            pairs,
        )

    def _readings(self, size: int, placement: str, cores: str) -> dict[str, Reading]:
        found = {peer: self.reading(peer, size, placement, cores) for peer in self._runs}
        return {peer: reading for peer, reading in found.items() if reading}

    def best(self, size: int, placement: str, cores: str) -> tuple[str, Reading] | None:
        """Gives nothing if the best peer overall was not seen there, as that would flatter hccl."""
        overall = self._readings(size, placement, ALL)
        there = self._readings(size, placement, cores)
        if not there or min(overall, key=lambda peer: overall[peer].ratio) not in there:
            return None
        return min(there.items(), key=lambda item: item[1].ratio)

    def _is_beaten(self, peer: str, size: int, placement: str) -> bool:
        overall = self._readings(size, placement, ALL)
        if peer not in overall:
            return True
        by_distance = [self._readings(size, placement, cores) for cores in DISTANCES]

        def beats(rival: str) -> bool:
            shared = [seen for seen in by_distance if peer in seen and rival in seen]
            margin = BEATEN_BY if shared or not any(by_distance) else BEATEN_ACROSS_DISTANCES_BY
            return all(
                seen[peer].ratio > margin * seen[rival].ratio for seen in shared or [overall]
            )

        return any(map(beats, overall))

    def contended(self, peer: str, sizes: Sequence[int]) -> list[int]:
        """Returns the sizes at which the peer may be the best.

        Where it has not been timed, its nearest sizes on either side decide.
        """
        timed = self.sizes(peer)
        open_at = {
            size
            for size in timed
            if not all(self._is_beaten(peer, size, placement) for placement in PLACEMENTS)
        }

        def nearest(size: int) -> list[int]:
            below = [each for each in timed if each <= size]
            return below[-1:] + [each for each in timed if each >= size][:1]

        return [size for size in sizes if open_at.intersection(nearest(size))]
