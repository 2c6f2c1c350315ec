"""Lists of jobs: their order, and the table of `gpuvitals jobs`."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence

from gpuvitals.json_api.report_records import ListedJobJson
from gpuvitals.ui.formatters import ABSENT, LEVELS, known, percent
from gpuvitals.ui.tables import aligned
from gpuvitals.ui.times import moment, span
from gpuvitals.util.text import printable

_URGENCY = {state: index for index, state in enumerate(LEVELS)}
_HEADINGS = (
    "JOB",
    "NAME",
    "OWNER",
    "STATE",
    "RANKS",
    "TIME",
    "ENDED",
    "GOODPUT",
    "LOST",
    "VERDICT",
)
_MINUTE = "%Y-%m-%d %H:%M"
_MAX_NAMED = 8


def worst_first(jobs: Iterable[ListedJobJson]) -> list[ListedJobJson]:
    """Running jobs come before ended ones, since something can still be done about them."""
    return sorted(jobs, key=lambda job: (not job.running, *_severity(job), -_last_known(job)))


def by_priority(jobs: Iterable[ListedJobJson]) -> list[ListedJobJson]:
    """The running jobs, worst first, and then the others, the latest first."""
    return sorted(
        jobs,
        key=lambda job: (
            (False, *_severity(job), -(job.started_at_unix_ms or 0))
            if job.running
            else (True, -_last_known(job))
        ),
    )


def naming(jobs: Sequence[ListedJobJson]) -> str:
    names = [
        f"{job.job_id} ({', '.join(filter(None, (_name(job), job.verdict.state)))})"
        for job in by_priority(jobs)[:_MAX_NAMED]
    ]
    more = ", and more: see `gpuvitals jobs`" if len(jobs) > _MAX_NAMED else ""
    return printable(", ".join(names), 900) + more


def job_table(jobs: Sequence[ListedJobJson]) -> list[str]:
    return aligned([_HEADINGS, *map(_row, jobs)])


def _name(job: ListedJobJson) -> str:
    """What the owner calls it, with the scheduler's id where the job's own id lacks that."""
    if job.workload is None:
        return ""
    name, scheduler_id = job.workload.name, job.workload.id
    adds_nothing = scheduler_id in job.job_id or scheduler_id.rpartition("/")[2] == name
    return " ".join(filter(None, ("" if adds_nothing else scheduler_id, name)))


def _severity(job: ListedJobJson) -> tuple[int, float]:
    urgency = _URGENCY.get(job.verdict.state, _URGENCY["unknown"])
    return urgency, -(job.verdict.lost_ratio or 0) * (job.world_size or 1) * job.running


def _last_known(job: ListedJobJson) -> int:
    return job.ended_at_unix_ms or job.updated_at_unix_ms or job.started_at_unix_ms or 0


def _row(job: ListedJobJson) -> tuple[str, ...]:
    start, end = job.started_at_unix_ms, job.ended_at_unix_ms
    if job.running:
        until, ended = time.time() * 1e3, "running"
    elif end is not None:
        until, ended = end, moment(end, _MINUTE)
    else:
        until = job.updated_at_unix_ms or 0
        ended = f"after {moment(until, _MINUTE)}" if until else "not seen"
    return (
        job.job_id,
        _name(job) or ABSENT,
        job.owner.namespace or job.owner.user or ABSENT,
        job.verdict.state,
        known(job.world_size),
        span((until - start) / 1e3) if start and until else ABSENT,
        ended,
        percent(job.goodput_ratio),
        percent(min(sum(loss.ratio or 0 for loss in job.losses), 1) if job.losses else None),
        "SIMULATED: " * job.simulated + job.verdict.summary,
    )
