"""Tabulates and plots the runs of "pytorch_wire.py loss". It needs matplotlib, but not PyTorch."""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

Run = dict[str, Any]

_COLOURS = {"bfloat16": "#0072b2", "int8": "#009e73", "mxfp8": "#e69f00", "nvfp4": "#d55e00"}
_POINTS = 20


def tabulate(runs: list[Run], exact: dict[int, Run]) -> None:
    print(f"{runs[0]['model']:20}{'seed':>5}{'kB a step':>11}{'final loss':>12}{'to exact':>10}")
    for run in runs:
        change = run["final"] / exact[run["seed"]]["final"] - 1
        print(
            f"{run['way']:20}{run['seed']:5}{run['bytes'] / 1000:11.0f}{run['final']:12.4f}"
            f"{change:+10.2%}"
        )
    finals = [run["final"] for run in exact.values()]
    print(f"exact runs spread over {(max(finals) - min(finals)) / statistics.mean(finals):.2%}\n")


def curve(run: Run) -> tuple[list[int], list[float]]:
    """Gives means over equal stretches of steps, each at its last step."""
    losses = run["losses"]
    length = max(len(losses) // _POINTS, 1)
    ends = list(range(length, len(losses) + 1, length))
    return ends, [statistics.mean(losses[end - length : end]) for end in ends]


def plot(runs: list[Run], exact: dict[int, Run], above: Any, below: Any) -> None:
    seed = min(exact)
    steps, reference = curve(exact[seed])
    for run in exact.values():
        label = "exact, each seed" if run["seed"] == seed else None
        above.plot(*curve(run), color="#999999", linewidth=1, label=label)
    for run in runs:
        format, _, feedback = run["way"].partition("+")
        if run["seed"] != seed or format not in _COLOURS:
            continue
        style = {"color": _COLOURS[format], "linestyle": "-" if feedback else ":", "linewidth": 1.2}
        losses = curve(run)[1]
        above.plot(steps, losses, label=run["way"].replace("+", " with "), **style)
        changes = [
            100 * (ours / theirs - 1) for ours, theirs in zip(losses, reference, strict=True)
        ]
        below.plot(steps, changes, **style)
    above.set(title=f"{runs[0]['model'].capitalize()} model", ylabel="training loss")
    below.set(xlabel="step", ylabel="change from exact, %")


def main() -> None:
    import matplotlib
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("picture", type=Path, help="a new file, such as curves.svg")
    options = parser.parse_args()
    if options.picture.exists():
        parser.error(f"{options.picture} exists")
    models: dict[str, list[Run]] = {}
    for run in map(json.loads, options.runs.read_text().splitlines()):
        models.setdefault(run["model"], []).append(run)

    settings = {"svg.fonttype": "none", "svg.hashsalt": "hccl", "font.size": 9}
    with matplotlib.rc_context(settings):
        figure = Figure(figsize=(8.5, 4.6), layout="constrained")
        axes = figure.subplots(2, len(models), sharex="col", squeeze=False)
        for (_, runs), (above, below) in zip(sorted(models.items()), axes.T, strict=True):
            exact = {run["seed"]: run for run in runs if run["way"] == "exact"}
            if any(run["seed"] not in exact for run in runs):
                parser.error("each seed of each model needs an exact run")
            tabulate(runs, exact)
            plot(runs, exact, above, below)
        axes[0][0].legend(frameon=False, fontsize=7, ncol=2)
        figure.savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
