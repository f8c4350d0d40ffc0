"""Times hccl against each peer in alternating batches, and writes tables and plots."""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cases import CASES, TARGETS, WIDTH, Case
from overheads import overhead_table
from peers import Folders, Peer, blocking_calls, install_module, other_libraries, run_perf
from report import plot, round_trips, summary_table, table_by_peer, table_by_size
from tally import Tally

PRICES = "prices"
# Each set, and the minutes after which it starts no more repeats.
SETS = {"targets": (list(TARGETS), 14.0), "width": (list(WIDTH), 3.5)}
# The cores' distance lasts for seconds, so many short runs see more of both than one long run.
RUN_FLAGS = ("--compare-time", "20ms", "--pairs", "2")
# Up to this size a run takes its allotted time. Above it, the time grows with the size.
MOST_CHEAP_BYTES = 1 << 20
MOST_SCREENED_BYTES = 32 << 20
ENOUGH_COSTLY_PAIRS = 8


def screened(sizes: Sequence[int], peer: Peer) -> list[int]:
    """Returns the sizes at which a peer is timed before anything is known of it."""
    chosen = list(sizes[:1])
    for size in sizes[1:]:
        spacing = 16 if peer.is_slow else 1 if chosen[-1] <= MOST_CHEAP_BYTES else 4
        if spacing * chosen[-1] <= size <= MOST_SCREENED_BYTES:
            chosen.append(size)
    return chosen


@dataclass
class Race:
    name: str
    case: Case
    peers: Sequence[Peer]
    sizes: Sequence[int]
    folders: Folders
    tally: Tally = field(default_factory=Tally)
    runs: int = 0

    def _sizes_for(self, peer: Peer) -> list[int]:
        return [size for size in self.sizes if size >= peer.least_bytes]

    def _run(self, peer: Peer, sizes: Sequence[int]) -> None:
        if not sizes:
            return
        self.runs += 1
        peer_name = re.sub(r"\W+", "-", peer.name.lower())
        file = self.folders.work / "results" / self.name / f"{self.runs}-{peer_name}.json"
        if self.runs == 1:
            shutil.rmtree(file.parent, ignore_errors=True)
            file.parent.mkdir()
        print(f"{self.case.title}: {peer.name}, {len(sizes)} sizes", end="", flush=True)
        flags = [*RUN_FLAGS, "--sizes", ",".join(map(str, sizes))]
        start = time.monotonic()
        try:
            report = run_perf(self.folders, peer, self.case, flags, file)
        except subprocess.SubprocessError:
            raise SystemExit(f"\nrace: the run failed; see {file.with_suffix('.txt')}") from None
        print(f", {time.monotonic() - start:.1f} s", flush=True)
        self.tally.add(peer.name, report["results"])

    def cover(self) -> None:
        """Screens all peers, and then times each size with the peers that may be the best there."""
        for peer in self.peers:
            sizes = self._sizes_for(peer)
            self._run(peer, screened(sizes, peer) if len(self.peers) > 1 else sizes)
        due = [self.tally.contended(peer.name, self._sizes_for(peer)) for peer in self.peers]
        for peer, sizes in zip(self.peers, due, strict=True):
            self._run(peer, [size for size in sizes if size not in self.tally.sizes(peer.name)])

    def repeat(self, deadline: float) -> None:
        """Times the close peers again, but for costly sizes that have enough pairs."""
        for peer in self.peers:
            if time.monotonic() > deadline:
                return
            due = []
            for size in self.tally.contended(peer.name, self._sizes_for(peer)):
                reading = self.tally.reading(peer.name, size)
                if size <= MOST_CHEAP_BYTES or not reading or reading.pairs < ENOUGH_COSTLY_PAIRS:
                    due.append(size)
            self._run(peer, due)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/race",
        description=__doc__,
        epilog="RACE_BUILD names a build of hccl to use as it is, and RACE_PEERS a folder for the "
        "other libraries.",
    )
    for folder in ("--build", "--peers-folder", "--work"):
        parser.add_argument(folder, type=Path, required=True, help=argparse.SUPPRESS)
    names = [*SETS, *CASES, PRICES]
    parser.add_argument(
        "--races",
        nargs="+",
        choices=names,
        default=["targets"],
        type=str.lower,
        metavar="NAME",
        help=f"sets or cases, by default the first of: {', '.join(names)}",
    )
    parser.add_argument(
        "--peers", default="", metavar="PATTERN", help="only those whose names match"
    )
    parser.add_argument("--least", type=int, default=8, metavar="BYTES")
    parser.add_argument("--most", type=int, default=128 << 20, metavar="BYTES")
    parser.add_argument(
        "--passes", type=int, default=6, metavar="N", help="the most times to run a size (6)"
    )
    parser.add_argument(
        "--minutes",
        type=float,
        metavar="N",
        help="after which only the first pass goes on (14, or 3.5 for width)",
    )
    options = parser.parse_args()
    if not 0 < options.least <= options.most:
        parser.error("--least must be from 1 to --most")
    if options.passes < 1:
        parser.error("--passes must be at least 1")
    if options.minutes is None:
        minutes = [minutes for name, (_, minutes) in SETS.items() if name in options.races]
        options.minutes = sum(minutes) or SETS["targets"][1]
    if not options.minutes >= 0:
        parser.error("--minutes must be at least 0")
    try:
        options.peers = re.compile(options.peers, re.IGNORECASE)
    except re.error as error:
        parser.error(f"--peers is not a regular expression: {error}")
    return options


def plan_races(options: argparse.Namespace, folders: Folders) -> list[Race]:
    libraries = [peer for peer in other_libraries(folders) if options.peers.search(peer.name)]
    names = [name for word in options.races for name in (SETS[word][0] if word in SETS else [word])]
    races = []
    for name in filter(CASES.get, dict.fromkeys(names)):
        case = CASES[name]
        sizes = case.sizes(options.least, options.most)
        peers = [blocking_calls(folders)] if case.against_blocking else libraries
        peers = [p for p in peers if sizes and p.runs(case) and p.least_bytes <= sizes[-1]]
        if peers:
            races.append(Race(name, case, peers, sizes, folders))
    return races


def main() -> None:
    options = parse_options()
    deadline = time.monotonic() + 60 * options.minutes
    folders = Folders(options.build, options.peers_folder, options.work)
    races = plan_races(options, folders)
    if not races and PRICES not in options.races:
        raise SystemExit("race: none of those peers runs any of those races at those sizes")
    results = folders.work / "results"
    results.mkdir(parents=True, exist_ok=True)
    modules = {p.module.name: p.module for race in races for p in race.peers if p.module}
    for module in modules.values():
        install_module(folders, module)

    for race in races:
        race.cover()
    for _ in range(options.passes - 1):
        for race in races:
            race.repeat(deadline)

    tables = []
    for race in races:
        plot(race.case, race.tally, results / f"{race.name}.svg")
        by_size = table_by_size(race.case, race.tally)
        (results / f"{race.name}.md").write_text(by_size + "\n")
        if len(races) == 1:
            tables.append(by_size)
    if races:
        outcomes = [(race.case, race.tally) for race in races]
        tables += [table_by_peer(outcomes), summary_table(outcomes), round_trips(outcomes)]
    if PRICES in options.races:
        tables.append(overhead_table(folders, options.least, options.most))
    text = "\n\n".join(tables)
    (results / "race.md").write_text(text + "\n")
    print(f"\n{text}\n\nThe tables, the plots and each run's output are in {results}")


if __name__ == "__main__":
    main()
