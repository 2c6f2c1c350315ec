"""The phrases that verdicts share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from gpuvitals.jobs.verdicts.state import Frame, GroupState, RankState
from gpuvitals.probe.formats.profile import is_library

PARTIAL_VIEW = " (partial view: "
_MAX_RANGES = 6


def duration(seconds: float) -> str:
    if seconds < 0.00995:
        return f"{seconds * 1000:.1f} ms"
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    return f"{seconds:.0f} s" if seconds < 180 else f"{seconds / 60:.0f} min"


def rank_list(numbers: Iterable[int]) -> str:
    """Returns text such as "rank 3" or "ranks 0-7, 12"."""
    ordered = sorted(numbers)
    ranges: list[list[int]] = []
    for number in ordered:
        if ranges and number == ranges[-1][1] + 1:
            ranges[-1][1] = number
        else:
            ranges.append([number, number])
    text = ", ".join(f"{a}" if a == b else f"{a}-{b}" for a, b in ranges[:_MAX_RANGES])
    if rest := sum(b - a + 1 for a, b in ranges[_MAX_RANGES:]):
        text += f" and {rest} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"


def names(ranks: Iterable[RankState]) -> str:
    return rank_list(rank.rank for rank in ranks)


def who(rank: RankState) -> str:
    """Returns text such as "rank 5 (node-b, GPU 1)"."""
    place = [rank.node] if rank.node else []
    if rank.gpu is not None:
        place.append(f"GPU {rank.gpu}")
    return f"rank {rank.rank} ({', '.join(place)})" if place else f"rank {rank.rank}"


def also(culprits: Sequence[RankState]) -> str:
    return f"; also {names(culprits[1:])}" if len(culprits) > 1 else ""


def group_name(group: GroupState) -> str:
    return group.label or group.name


def collective(group: GroupState) -> str:
    number, op, _ = group.current
    return f"{op or 'collective'} #{number} of group {group_name(group)}"


def own_frame(stack: Sequence[Frame]) -> Frame | None:
    """Returns the innermost frame of the job's own code, or else the innermost of all."""
    own = (frame for frame in stack if not is_library(frame.file))
    return next(own, stack[0]) if stack else None


def place(frame: Frame) -> str:
    """Returns text such as "load (train.py:41)"."""
    return f"{frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})"


def location(stack: Sequence[Frame]) -> str:
    """Names the innermost frame of the job's own code, as in " in load (train.py:41)"."""
    frame = own_frame(stack)
    return f" in {place(frame)}" if frame else ""
