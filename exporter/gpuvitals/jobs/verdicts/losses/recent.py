"""Whether a loss is going on, and over how many of the last slices it is best measured.

A steady loss shows within ten seconds, while a pause once a minute needs minutes. So windows of
several lengths are tried. A loss goes on in a window if each third of the window has its part, and
the time since it last struck is not unusual. A single checkpoint passes in no window.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

# In slices. They are close enough that three pauses of any period fit the thirds of one of them.
WINDOWS = (9, 12, 15, 18, 24, 30, 36, 45, 57, 72, 90, 114, 144, 180, 228, 288)
_LEAST_THIRD = 0.45  # Of the window's ratio. One pause where the other thirds have two gives 0.6.
_QUIET_SLICES = 3


class Ongoing(NamedTuple):
    ratio: float
    slices: int


def ongoing(lost: Sequence[float], seconds: Sequence[float], is_named: bool) -> Ongoing | None:
    """Both lists have one entry for each slice. A loss that `is_named` is let go less easily."""
    lost_in, seconds_in = ([0.0, *accumulate(reversed(values))] for values in (lost, seconds))
    largest_in = [0.0, *accumulate(reversed(lost), max)]
    candidates = []
    for length in (window for window in WINDOWS if window <= len(lost)):
        ratio = lost_in[length] / seconds_in[length]
        edges = pairwise(range(0, length + 1, length // 3))
        thirds = [(lost_in[b] - lost_in[a]) / (seconds_in[b] - seconds_in[a]) for a, b in edges]
        if ratio and min(thirds) >= ratio * _LEAST_THIRD * (0.5 if is_named else 1):
            # A window is inexact if it holds few pauses, or reaches back to before a change.
            error = largest_in[length] / lost_in[length] + (max(thirds) - min(thirds)) / ratio / 4
            candidates.append((error, Ongoing(ratio, length)))
    if not candidates:
        return None
    best = min(candidates)[1]
    window = zip(lost[-best.slices :], seconds[-best.slices :], strict=True)
    struck = [part >= best.ratio * whole / 2 for part, whole in window]
    return None if _has_stopped(struck, is_named) else best


def _has_stopped(struck: list[bool], is_named: bool) -> bool:
    places = [place for place, is_hit in enumerate(struck) if is_hit]
    longest_gap = max((b - a - 1 for a, b in pairwise(places)), default=0)
    quiet = len(struck) - 1 - max(places, default=0)
    return quiet > max(_QUIET_SLICES, (3 if is_named else 2) * longest_gap)
