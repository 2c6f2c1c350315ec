"""Remembers how a job stood before a timeout broke it up.

A timeout destroys the evidence. Waiting ranks raise, or are let go by an abort and run on for a
moment. gloo counts their failed collectives as completed, and a rank that was stopped is killed.
So the states from the last sample of the stall are kept, and the failure is judged by those.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wait_graph import WaitGraph

Stall = tuple[RankState, ...]

_STALL_SECONDS = 2.0
_STALL_STEPS = 5


class _SeenStall(Stall):
    """A failed job is judged by the same stall in every sample, so its graph is kept."""

    @cached_property
    def graph(self) -> WaitGraph:
        return WaitGraph(list(self))


def graph_of(stall: Stall) -> WaitGraph:
    return stall.graph if isinstance(stall, _SeenStall) else WaitGraph(stall)


def stall_seconds(ranks: Sequence[RankState]) -> float:
    """Returns how long a wait must be to be no ordinary part of a step."""
    pause = min(rank.longest_pause_seconds for rank in ranks)
    step = max((rank.pace.step_seconds for rank in ranks if rank.pace), default=pause)
    return max(_STALL_SECONDS, _STALL_STEPS * step)


def last_stall(ranks: Sequence[RankState], before: Stall) -> Stall:
    """Returns the states of the job's stall, or nothing once it has moved on."""
    if not ranks:
        return ()
    limit = stall_seconds(ranks)
    has_failed = any(rank.life in ("crashed", "killed") for rank in ranks)
    if not has_failed and all(rank.idle_seconds > limit for rank in ranks):
        return before if _a_wait_has_failed(ranks, before) else _SeenStall(ranks)
    steps = {rank.rank: rank.steps for rank in before}
    still = {
        r.rank
        for r in ranks
        if r.blocked_seconds > limit or (r.idle_seconds > limit and r.steps == steps.get(r.rank))
    }
    if not (before and still):
        return ()
    # Only the ranks that were waiting may have moved. If another has, the stall is over.
    moved = {rank.rank for rank in ranks} - still
    return before if not moved or moved <= graph_of(before).waiting else ()


def _a_wait_has_failed(ranks: Sequence[RankState], before: Stall) -> bool:
    """Whether a rank has left a collective with no progress, as when its timeout is raised."""
    waited = {rank.rank: rank for rank in before if rank.phase == "collective"}
    return any(
        rank.phase != "collective" and rank.idle_seconds >= waited[rank.rank].idle_seconds
        for rank in ranks
        if rank.rank in waited
    )
