"""One log line for each change of a job's verdict."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from gpuvitals.jobs.model import Job
from gpuvitals.reports.timeline import FAULT_STATES

log = logging.getLogger("gpuvitals.verdicts")

_MAX_RANKS = 16


class VerdictLog:
    def __init__(self) -> None:
        self._logged: dict[str, tuple[object, ...]] = {}

    def note(self, jobs: Sequence[Job]) -> None:
        before, self._logged = self._logged, {}
        for job in jobs:
            verdict = job.view.verdict
            kind = (job.view.attempt, verdict.state, verdict.cause, frozenset(verdict.ranks))
            self._logged[job.job_id] = kind
            if kind != before.get(job.job_id):
                fields = {
                    "job_id": job.job_id,
                    "state": verdict.state,
                    "cause": verdict.cause,
                    "ranks": ",".join(map(str, verdict.ranks[:_MAX_RANKS])),
                    "owner": str(job.ranks[0].owner),
                }
                level = logging.WARNING if verdict.state in FAULT_STATES else logging.INFO
                log.log(level, "%s", verdict.summary, extra={"fields": fields})
