"""Keeps the report of each job on this node up to date. It blocks on the folder."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpuvitals.devices.model import Device
from gpuvitals.jobs.model import Job, ReportStatus
from gpuvitals.json_api.report_records import ReportJson
from gpuvitals.reports.budget import Budget, Limits
from gpuvitals.reports.folder import NewerReportError, ReportFolder, UnusableReportError, file_name
from gpuvitals.settings import Settings

if TYPE_CHECKING:  # It is loaded with the first job.
    from gpuvitals.reports.history import JobHistory

log = logging.getLogger(__name__)

WRITE_EVERY = 30.0
_YOUNG_WRITE_EVERY = 2.0  # A young job is written more often, since each second adds much to it.
_RETRY_AFTER = 5.0


@dataclass
class _Entry:
    name: str
    history: JobHistory | None  # None where the file is a newer release's, which must stay.
    size: int | None = None
    write_at: float = 0.0
    retry_at: float = 0.0


class Recorder:
    """`on_earlier` is called with the report that this recorder carries on from, if any."""

    def __init__(
        self,
        settings: Settings,
        on_earlier: Callable[[ReportJson], None] = lambda _: None,
        limits: Limits = Limits(),  # noqa: B008 (It is immutable.)
        simulated: bool = False,
    ) -> None:
        self._folder = ReportFolder(settings.state_dir)
        self.budget = Budget(self._folder, limits)
        self._on_earlier, self._simulated = on_earlier, simulated
        self._max_gap = longest_gap(settings)
        self._entries: dict[tuple[str, int], _Entry] = {}
        self._works: bool | None = None
        self._errors = 0

    def status(self) -> ReportStatus:
        return ReportStatus(self._works, self._errors, dict(self.budget.dropped))

    def record(
        self, jobs: Sequence[Job], devices: Sequence[Device], now: float, is_last: bool = False
    ) -> None:
        """`now` is the Unix time of the sample."""
        present = {(job.job_id, job.ranks[0].uid): job for job in jobs}
        for key in self._entries.keys() - present.keys():
            gone = self._entries.pop(key)
            if gone.history and gone.write_at != math.inf:
                self._write(gone, gone.history, now)
        for key, job in present.items():
            try:
                entry = self._entries[key] = self._entries.get(key) or self._open(job)
            except OSError as error:  # Writing now could replace a report that knows more.
                self._note_error(error)
                continue
            if entry.history is None:
                continue
            if entry.history.note(job, devices, now) or (is_last and job.ended_at is None):
                entry.write_at = 0.0
            if now >= entry.write_at and (is_last or now >= entry.retry_at):
                self._write(entry, entry.history, now)
        if self.budget.is_due(now):
            try:
                self.budget.enforce(now)
            except OSError as error:
                self._note_error(error)

    def _open(self, job: Job) -> _Entry:
        from gpuvitals.reports.history import JobHistory, bounded, is_same_attempt

        name, earlier = report_name(job), None
        try:
            earlier = self._folder.read(name, ReportJson)
        except FileNotFoundError:
            pass
        except NewerReportError as error:
            log.warning("leaving %s as it is: %s", self._folder.path_of(name), error)
            return _Entry(name, None)
        except UnusableReportError as error:
            log.warning("replacing %s: %s", self._folder.path_of(name), error)
        if earlier and is_same_attempt(job, earlier):
            self._on_earlier(earlier)
        history = JobHistory(job, earlier, self._max_gap)
        size = len(bounded(earlier)) if earlier else None
        return _Entry(name, history, size, write_at=math.inf if history.is_final else 0.0)

    def _write(self, entry: _Entry, history: JobHistory, now: float) -> None:
        from gpuvitals.reports.history import bounded

        report = history.report(self._simulated)
        data = bounded(report)
        try:
            self._folder.write(entry.name, data)
        except OSError as error:
            entry.retry_at = now + _RETRY_AFTER
            self._note_error(error)
            return
        if self._works is False:
            log.info("writing reports to %s again", self._folder.path)
        self._works = True
        self.budget.note_write(len(data), entry.size)
        age = now - report.started_at_unix_ms / 1e3
        wait = min(max(age, _YOUNG_WRITE_EVERY), WRITE_EVERY)
        entry.size, entry.write_at = len(data), now + wait if report.running else math.inf

    def _note_error(self, error: OSError) -> None:
        if self._works is not False:
            reason = error.strerror or error
            log.warning("no reports are kept in %s: %s; see --state-dir", self._folder.path, reason)
        self._works = False
        self._errors += 1


def longest_gap(settings: Settings) -> float:
    """After more seconds than this with no news of a job, nobody was watching it."""
    return WRITE_EVERY + settings.sample_timeout + 2 * settings.sample_interval


def report_name(job: Job) -> str:
    return file_name(job.job_id, job.ranks[0].state.node, job.ranks[0].uid)
