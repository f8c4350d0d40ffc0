"""Turns the measured ratios into a table and plots."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

PLACEMENTS = ("out_of_place", "in_place")
# A peer's time over hccl's, by size.
Curve = dict[int, float]


@dataclass
class Outcome:
    title: str
    target: tuple[float, float] | None  # For the geometric mean, and for the worst size.
    # By placement, and then by peer.
    libraries: dict[str, dict[str, Curve]] = field(default_factory=dict)
    bare_loop: dict[str, Curve] = field(default_factory=dict)


def against_best(curves: Mapping[str, Curve]) -> dict[int, tuple[float, str]]:
    sizes = sorted({size for curve in curves.values() for size in curve})
    return {
        size: min((curve[size], peer) for peer, curve in curves.items() if size in curve)
        for size in sizes
    }


def size_text(size: int) -> str:
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):g} {unit}"
    return f"{size} B"


def row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def table(outcomes: Sequence[Outcome]) -> str:
    heads = ["Against the best peer at each size", "Mean", "Worst", "At", "Target"]
    lines = [row([*heads, "In place", "Worst", "Bare loop"]), "|---|--:|--:|---|---|--:|--:|--:|"]
    for outcome in outcomes:
        best = against_best(outcome.libraries["out_of_place"])
        mean = statistics.geometric_mean(ratio for ratio, _ in best.values())
        (worst, peer), size = min((each, size) for size, each in best.items())
        target = ""
        if outcome.target is not None:
            met = mean >= outcome.target[0] and worst >= outcome.target[1]
            target = f"{outcome.target[0]}, {outcome.target[1]}: {'met' if met else 'missed'}"
        cells = [
            outcome.title,
            f"{mean:.2f}",
            f"{worst:.2f}",
            f"{size_text(size)}, {peer}",
            target,
        ]
        in_place = [
            ratio for ratio, _ in against_best(outcome.libraries.get("in_place", {})).values()
        ]
        cells += (
            [f"{statistics.geometric_mean(in_place):.2f}", f"{min(in_place):.2f}"]
            if in_place
            else ["", ""]
        )
        bare = outcome.bare_loop.get("out_of_place")
        lines.append(
            row([*cells, f"{statistics.geometric_mean(bare.values()):.2f}" if bare else ""])
        )
    return "\n".join(lines)


def table_by_peer(outcome: Outcome) -> str:
    curves = outcome.libraries["out_of_place"]
    means = (f"{statistics.geometric_mean(curve.values()):.2f}" for curve in curves.values())
    return "\n".join(
        [row([outcome.title, *curves]), "|---|" + "--:|" * len(curves), row(["Mean", *means])]
    )


def plot(outcome: Outcome, file: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for peer, curve in outcome.libraries["out_of_place"].items():
        axes.plot(list(curve), list(curve.values()), label=peer, linewidth=1.3)
    if bare := outcome.bare_loop.get("out_of_place"):
        axes.plot(list(bare), list(bare.values()), ":", color="grey", label="Bare loop")
    axes.axhline(1, color="black", linewidth=1.5, label="hccl")
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda value, _: size_text(int(value)))
    axes.yaxis.set_major_formatter(lambda value, _: f"{value:g}x")
    axes.set(title=outcome.title, ylabel="time over hccl's (higher is slower)")
    axes.grid(alpha=0.25)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hccl"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
