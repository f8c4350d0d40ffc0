"""Tests how the race pools its runs and chooses what to time, on made-up results."""

from __future__ import annotations

import unittest
from typing import Any

from cases import TARGETS
from report import summary_table
from tally import Tally


def run(size: int, ratio: float, cores: str = "far", pairs: int = 4) -> dict[str, Any]:
    """Returns a row of hccl-perf's JSON whose pairs were all at one distance."""
    figures = {"ratio": ratio, "time_us": 1, "mpi_time_us": ratio, "pairs": pairs}
    fields: dict[str, Any] = {**figures, f"{cores}_round_trip_ns": 100}
    for distance in ("near", "far"):
        for name, value in figures.items():
            fields[f"{distance}_{name}"] = value if distance == cores else 0
    return {"size_bytes": size, "out_of_place": fields, "in_place": None}


def tally_of(**peers: list[dict[str, Any]]) -> Tally:
    tally = Tally()
    for peer, rows in peers.items():
        tally.add(peer, rows)
    return tally


class RaceTest(unittest.TestCase):
    def test_compares_with_the_best_peer_at_the_same_distance(self) -> None:
        tally = tally_of(
            a=[run(8, 2, pairs=9), run(8, 4, "near"), run(16, 8)],
            b=[run(8, 3, pairs=9), run(8, 0.5, "near"), run(16, 9, "near")],
        )
        table = summary_table([(TARGETS["allreduce"], tally)])
        self.assertRegex(table, r"all \| 4.00 \| 2.00 \| 8 B, a \| 2/2 .*: met")
        # At 16 B the best peer was not seen with near cores.
        self.assertRegex(table, r"near \| 0.50 \| 0.50 \| 8 B, b \| 1/2 .*: missed")

    def test_drops_a_peer_only_between_sizes_where_it_is_beaten(self) -> None:
        tally = tally_of(
            a=[run(8, 1), run(32, 1), run(128, 1)], b=[run(8, 2), run(32, 2), run(128, 1.4)]
        )
        self.assertEqual(tally.contended("b", [8, 16, 32, 64, 128, 256]), [64, 128, 256])

    def test_keeps_a_peer_that_was_seen_at_another_distance(self) -> None:
        tally = tally_of(a=[run(8, 1), run(16, 1)], b=[run(8, 2, "near"), run(16, 3, "near")])
        self.assertEqual(tally.contended("b", [8, 16]), [8])


if __name__ == "__main__":
    unittest.main()
