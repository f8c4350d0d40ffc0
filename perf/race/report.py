"""Turns the measured ratios into tables and plots."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from cases import Case
from tally import ALL, DISTANCES, PLACEMENTS, Tally

Outcomes = Sequence[tuple[Case, Tally]]


def size_text(size: int) -> str:
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"


def row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _time_text(us: float) -> str:
    return f"{us:.3g}" if us < 100 else f"{us:,.0f}"


def _cores_seen(tally: Tally) -> list[str]:
    """A distance that was never seen keeps its line, unless none was measured."""
    return [ALL, *DISTANCES] if tally.round_trips_ns else [ALL]


def _summary_cells(case: Case, tally: Tally, cores: str) -> list[str]:
    cells = []
    verdicts = []
    for placement in PLACEMENTS:
        found = {size: tally.best(size, placement, cores) for size in tally.sizes()}
        best = [(each[1].ratio, size, each[0]) for size, each in found.items() if each]
        if not best:
            cells += [""] * 4
            continue
        mean = statistics.geometric_mean(ratio for ratio, _, _ in best)
        worst, size, peer = min(best)
        cells += [f"{mean:.2f}", f"{worst:.2f}", f"{size_text(size)}, {peer}"]
        cells.append(f"{len(best)}/{len(found)}")
        if case.target:
            verdicts.append(mean >= case.target[0] and worst >= case.target[1])
    if not case.target or not verdicts:
        return [*cells, ""]
    return [*cells, f"{case.target[0]}, {case.target[1]}: {'met' if all(verdicts) else 'missed'}"]


def summary_table(outcomes: Outcomes) -> str:
    heads = ["Against the best peer at each size", "Cores", "Mean", "Worst", "At", "Sizes"]
    lines = [
        row([*heads, "In place", "Worst", "At", "Sizes", "Target"]),
        "|---|---|" + "--:|--:|---|--:|" * len(PLACEMENTS) + "---|",
    ]
    for case, tally in outcomes:
        for cores in _cores_seen(tally):
            title = case.title if cores == ALL else ""
            lines.append(row([title, cores, *_summary_cells(case, tally, cores)]))
    return "\n".join(lines)


def table_by_size(case: Case, tally: Tally) -> str:
    heads = ["hccl, µs", "Best peer, µs", "Ratio", "Peer", "Pairs"]
    lines = [
        row([case.title, "Cores", *heads, "In place, µs", *heads[1:]]),
        "|--:|---|" + "--:|--:|--:|---|--:|" * len(PLACEMENTS),
    ]
    for size in tally.sizes():
        best = {
            cores: [tally.best(size, placement, cores) for placement in PLACEMENTS]
            for cores in (ALL, *DISTANCES)
        }
        # With only one distance, its line would say the same as that of all pairs.
        seen = [cores for cores in DISTANCES if any(best[cores])]
        has_all = len(seen) == 1 and list(map(bool, best[seen[0]])) == list(map(bool, best[ALL]))
        for cores in seen if has_all else [ALL, *seen]:
            cells = [size_text(size), cores]
            for found in best[cores]:
                if not found:
                    cells += [""] * len(heads)
                    continue
                peer, reading = found
                cells += [_time_text(reading.hccl_us), _time_text(reading.peer_us)]
                cells += [f"{reading.ratio:.2f}", peer, str(reading.pairs)]
            lines.append(row(cells))
    return "\n".join(lines)


def _curve(tally: Tally, peer: str) -> dict[int, float]:
    readings = {size: tally.reading(peer, size) for size in tally.sizes(peer)}
    return {size: reading.ratio for size, reading in readings.items() if reading}


def table_by_peer(outcomes: Outcomes) -> str:
    peers = list(dict.fromkeys(peer for _, tally in outcomes for peer in tally.peers()))
    lines = [row(["Geometric mean (sizes) against", *peers]), "|---|" + "--:|" * len(peers)]
    for case, tally in outcomes:
        curves = (_curve(tally, peer).values() for peer in peers)
        means = (f"{statistics.geometric_mean(c):.2f} ({len(c)})" if c else "" for c in curves)
        lines.append(row([case.title, *means]))
    return "\n".join(lines)


def round_trips(outcomes: Outcomes) -> str:
    parts = []
    for cores in DISTANCES:
        times = [ns for _, tally in outcomes for ns in tally.round_trips_ns.get(cores, [])]
        if times:
            spread = f"{min(times):.0f} to {max(times):.0f}"
            parts.append(f"{statistics.median(times):.0f} ns {cores} ({spread})")
    return f"A cache line's round trip: {', '.join(parts) or 'not measured'}."


def plot(case: Case, tally: Tally, file: Path) -> None:
    if len(tally.sizes()) < 2:
        return
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for peer in tally.peers():
        curve = _curve(tally, peer)
        axes.plot(list(curve), list(curve.values()), label=peer, linewidth=1.3)
    axes.axhline(1, color="black", linewidth=1.5, label="hccl")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: size_text(int(value)))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}x")
    axes.set(title=case.title, ylabel="time over hccl's (higher is slower)")
    axes.grid(alpha=0.25)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hccl"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
