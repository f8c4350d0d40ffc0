"""Times hccl against each peer in alternating batches, and writes a table and plots."""

from __future__ import annotations

import argparse
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from overheads import overhead_table
from peers import Peer, Setup, all_peers, install_modules, run_perf
from report import PLACEMENTS, Curve, Outcome, plot, table, table_by_peer


@dataclass(frozen=True)
class Race:
    title: str
    setup: Setup
    arguments: str
    target: tuple[float, float] | None = None


PRICES = "prices"
EVERY_SIZE = "-f 2 --between"
RACES = {
    "allreduce": Race(
        "Allreduce, 2 ranks", Setup.TWO_RANKS, f"allreduce {EVERY_SIZE}", (1.5, 0.95)
    ),
    "allgather": Race(
        "Allgather, 2 ranks", Setup.TWO_RANKS, f"allgather {EVERY_SIZE}", (1.25, 0.95)
    ),
    "reducescatter": Race(
        "Reduce-scatter, 2 ranks", Setup.TWO_RANKS, f"reducescatter {EVERY_SIZE}", (1.25, 0.95)
    ),
    "alltoall": Race("Alltoall, 2 ranks", Setup.TWO_RANKS, f"alltoall {EVERY_SIZE}", (1.25, 0.95)),
    "crowded": Race(
        "Allreduce, 8 ranks on 2 cores", Setup.CROWDED, f"allreduce {EVERY_SIZE}", (1.3, 0.9)
    ),
    "tcp": Race("Allreduce over TCP", Setup.TCP, f"allreduce {EVERY_SIZE}", (1.25, 0.95)),
    "broadcast": Race("Broadcast, 2 ranks", Setup.TWO_RANKS, "broadcast -f 8"),
    "alltoallv": Race(
        "Alltoallv with Zipf's skew, 2 ranks", Setup.TWO_RANKS, "alltoallv --skew 1 -f 8"
    ),
    "sendrecv": Race("Send and receive, 2 ranks", Setup.TWO_RANKS, "sendrecv -f 8"),
}


def slug(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower())


def run_race(name: str, peers: Sequence[Peer], options: argparse.Namespace) -> Outcome:
    race = RACES[name]
    outcome = Outcome(race.title, race.target)
    collective = race.arguments.split()[0]
    for peer in peers:
        least = max(options.least, peer.least_bytes)
        has_collective = peer.collectives is None or collective in peer.collectives
        if race.setup not in peer.launchers or not has_collective or least > options.most:
            continue
        print(f"{race.title}: {peer.name}", flush=True)
        arguments = [*race.arguments.split(), "-b", str(least), "-e", str(options.most)]
        file = options.folder / "results" / f"{name}-{slug(peer.name)}.json"
        try:
            rows = run_perf(options.folder, peer, race.setup, arguments, file)
        except subprocess.SubprocessError:
            raise SystemExit(f"race: the run failed; see {file.with_suffix('.txt')}") from None
        for placement in PLACEMENTS:
            curve: Curve = {
                row["size_bytes"]: row[placement]["ratio"] for row in rows if row.get(placement)
            }
            if not curve:
                continue
            if peer.is_library:
                outcome.libraries.setdefault(placement, {})[peer.name] = curve
            else:
                outcome.bare_loop[placement] = curve
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/race", description=__doc__)
    parser.add_argument("--folder", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument(
        "--races", nargs="+", choices=[*RACES, PRICES], default=[*RACES, PRICES], type=str.lower
    )
    parser.add_argument(
        "--peers", default="", metavar="PATTERN", help="only those whose names match"
    )
    parser.add_argument("--least", type=int, default=8, metavar="BYTES")
    parser.add_argument("--most", type=int, default=128 << 20, metavar="BYTES")
    options = parser.parse_args()
    if not 0 < options.least <= options.most:
        parser.error("--least must be from 1 to --most")
    try:
        chosen = re.compile(options.peers, re.IGNORECASE)
    except re.error as error:
        parser.error(f"--peers is not a regular expression: {error}")

    results = options.folder / "results"
    results.mkdir(exist_ok=True)
    install_modules(options.folder)
    peers = [peer for peer in all_peers(options.folder) if chosen.search(peer.name)]
    outcomes = {name: run_race(name, peers, options) for name in options.races if name != PRICES}
    outcomes = {name: outcome for name, outcome in outcomes.items() if outcome.libraries}
    for name, outcome in outcomes.items():
        plot(outcome, results / f"{name}.svg")
    tables = [table(list(outcomes.values()))] if outcomes else []
    tables += map(table_by_peer, outcomes.values())
    if PRICES in options.races:
        tables.append(overhead_table(options.folder, options.least, options.most))
    if not tables:
        raise SystemExit("race: no library among those peers runs any of those races")
    text = "\n\n".join(tables)
    (results / "race.md").write_text(text + "\n")
    print(f"\n{text}\n\nThe tables, the plots and each run's output are in {results}")


if __name__ == "__main__":
    main()
