"""What hccl aims for with two ranks on one GPU, and whether a run's samples show it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

LEAST_SPEEDUP_AT_8_BYTES = 10
LEAST_SHARE_OF_COPIES = 0.6
MOST_SLOWDOWN = 0.02
# With fewer samples, not even their whole range holds the median with 95% confidence.
FEWEST_PAIRS = 6

Times = Mapping[str, Sequence[float]]
"""Maps the name of each thing that was timed to its time in each round."""


def ratios(times: Times, upper: str, lower: str) -> list[float]:
    return [a / b for a, b in zip(times[upper], times[lower], strict=True)]


def speedup(times: Times, peer: str) -> float:
    return statistics.median(ratios(times, peer, "hccl"))


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Holds the median with at least 95% confidence, however the samples are distributed."""
    count = len(samples)
    # The number of samples below the median is binomial, and each tail may have 1 in 40.
    outside, ways = 0, 1 + count
    while 40 * ways <= 2**count:
        outside += 1
        ways += math.comb(count, outside + 1)
    ordered = sorted(samples)
    return ordered[outside], ordered[-1 - outside]


def judge_sizes(by_size: Mapping[int, Times]) -> list[str]:
    smallest = speedup(by_size[8], "gloo")
    lines = [
        _result_line(
            smallest >= LEAST_SPEEDUP_AT_8_BYTES,
            f"8 bytes at least {LEAST_SPEEDUP_AT_8_BYTES} times as fast as Gloo",
            f"{smallest:.2f} times",
        )
    ]
    for peer in [name for name in by_size[8] if name != "hccl"]:
        worst, size = min((speedup(times, peer), size) for size, times in by_size.items())
        target = f"no size up to {max(by_size)} bytes slower than {peer}"
        lines.append(
            _result_line(worst >= 1, target, f"at worst {worst:.2f} times as fast, at {size}")
        )
    return lines


def judge_copies(shares: Sequence[float]) -> str:
    share = statistics.median(shares)
    target = f"the host path at {LEAST_SHARE_OF_COPIES:.0%} of the copy engines' rate"
    return _result_line(share >= LEAST_SHARE_OF_COPIES, target, f"{share:.1%}")


def judge_product(slowdowns: Sequence[float]) -> str:
    low, high = median_interval(slowdowns)
    found = f"{statistics.median(slowdowns):+.2%}, with 95% confidence {low:+.2%} to {high:+.2%}"
    if low <= MOST_SLOWDOWN < high:
        found += "; not clear of the noise, so take more --pairs"
    return _result_line(
        high <= MOST_SLOWDOWN, f"a product at most {MOST_SLOWDOWN:.0%} slower", found
    )


def _result_line(met: bool, target: str, found: str) -> str:
    return f"{'met' if met else 'MISSED':8}{target}: {found}"
