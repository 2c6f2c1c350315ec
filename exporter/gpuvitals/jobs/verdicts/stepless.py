"""A job that works on and on, and in which the probe finds no steps."""

from __future__ import annotations

from collections.abc import Sequence

from gpuvitals.jobs.verdicts.model import Verdict
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.jobs.verdicts.wording import duration

_AFTER_SECONDS = 60.0
_LEAST_WORK = 100  # Batches or collectives.
# Loading a model takes many collectives too, but then they stop.
_MOST_IDLE_SHARE = 0.1


def steps_not_found(live: Sequence[RankState]) -> Verdict | None:
    if not live or any(rank.steps for rank in live):
        return None
    seconds = min(rank.signals.get("startup_seconds", 0.0) for rank in live)
    idle = min(rank.idle_seconds for rank in live)
    work = {
        "batches": max(rank.batches for rank in live),
        "collectives": max(sum(g.enqueued + g.transfers for g in rank.groups) for rank in live),
    }
    unit = max(work, key=work.__getitem__)
    if seconds < _AFTER_SECONDS or work[unit] < _LEAST_WORK or idle > _MOST_IDLE_SHARE * seconds:
        return None
    return Verdict(
        "unknown",
        f"no step found in {duration(seconds)} and {work[unit]:,} {unit}, so it is not judged",
        advice="If its loop is under way, call gpuvitals.step() at the end of each step.",
    )
