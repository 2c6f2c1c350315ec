"""Finds the job that a user means by `4711`, `4715_7`, a name or a part of an id."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from gpuvitals.json_api.report_records import ListedJobJson


def matching(jobs: Sequence[ListedJobJson], wanted: str) -> list[ListedJobJson]:
    """The closest kind of match wins, so that `471` finds job 471 and not job 4711."""
    tests: tuple[Callable[[ListedJobJson], bool], ...] = (
        lambda job: job.job_id == wanted,
        lambda job: wanted in _scheduler_ids(job),
        lambda job: wanted in (_stem(job), _name(job), job.owner.pod),
        lambda job: wanted in job.job_id,
    )
    return next((found for test in tests if (found := list(filter(test, jobs)))), [])


def newest_attempt(matches: Sequence[ListedJobJson], wanted: str) -> ListedJobJson | None:
    """The latest of several runs of one job, or None where they are different jobs."""
    running = [job for job in matches if job.running]
    for jobs in (matches, running):
        if len({wanted if wanted == _name(job) else _stem(job) for job in jobs}) == 1:
            return max(jobs, key=lambda job: (job.running, job.started_at_unix_ms or 0))
    return None


def _stem(job: ListedJobJson) -> str:
    """The id without the token that tells its runs apart."""
    return re.sub(r"-[0-9a-f]{6}$", "", job.job_id)


def _name(job: ListedJobJson) -> str:
    return job.workload.name if job.workload else ""


def _scheduler_ids(job: ListedJobJson) -> tuple[str, ...]:
    """A task of a Slurm array has a number of its own, besides 4715_7 and the array's 4715."""
    printed = job.workload.id if job.workload else ""
    whole = re.split(r"[_+]", printed)[0]
    return printed, whole, job.owner.slurm_job_id, _stem(job).removeprefix("slurm-")
