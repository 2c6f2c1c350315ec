"""The sampler's stage for reports. Another thread writes them, so no folder can delay a sample."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from gpuvitals.devices.model import Device
from gpuvitals.jobs.model import Job, ReportStatus, Training
from gpuvitals.json_api.report_records import ReportJson
from gpuvitals.reports.carrying_on import carry_on
from gpuvitals.reports.recorder import Recorder
from gpuvitals.reports.verdict_log import VerdictLog
from gpuvitals.settings import Settings
from gpuvitals.util.logs import FailureLog

if TYPE_CHECKING:
    from gpuvitals.jobs.peers.watch import JobWatch

log = logging.getLogger(__name__)

HUNG_AFTER = 30.0
_MAX_WAITING = 8  # While the folder hangs, only the latest samples are kept.
_SECONDS_TO_CLOSE = 1.5


class Monitor(Protocol):
    def sample(self, devices: Sequence[Device]) -> Training: ...
    def watch_of(self, job_id: str) -> JobWatch | None: ...


class _Sample(NamedTuple):
    jobs: Sequence[Job]
    devices: Sequence[Device]
    at: float  # Unix time.
    is_last: bool = False


class ReportStage:
    def __init__(self, settings: Settings, monitor: Monitor, simulated: bool = False) -> None:
        self._state_dir, self._monitor = settings.state_dir, monitor
        self._earlier: deque[ReportJson] = deque()
        self._recorder = Recorder(settings, self._earlier.append, simulated=simulated)
        self._verdict_log = VerdictLog()
        self._waiting: deque[_Sample] = deque(maxlen=_MAX_WAITING)
        self._wake = threading.Event()
        self._previous = _Sample((), (), 0.0)
        self._busy_since: float | None = None
        self._is_hung = False
        self._failures = FailureLog(log)
        self._thread = threading.Thread(target=self._run, name="gpuvitals-reports", daemon=True)

    def record(self, training: Training, devices: Sequence[Device]) -> ReportStatus:
        sample = _Sample((*training.jobs, *training.expired), devices, time.time())
        self._verdict_log.note(training.jobs)
        if sample.jobs or self._previous.jobs or self._recorder.budget.is_due(sample.at):
            self._hand_over(sample)
        self._previous = sample
        while self._earlier:
            earlier = self._earlier.popleft()
            if watch := self._monitor.watch_of(earlier.job_id):
                carry_on(watch, earlier)
        return self._status()

    def close(self) -> None:
        """Takes a last look at the jobs, since the exporter of `run` ends right after its job."""
        devices = self._previous.devices
        jobs = self._monitor.sample(devices).jobs
        self._verdict_log.note(jobs)
        self._hand_over(_Sample(jobs, devices, time.time(), is_last=True))
        self._thread.join(_SECONDS_TO_CLOSE)

    def _hand_over(self, sample: _Sample) -> None:
        self._waiting.append(sample)
        self._wake.set()
        if self._thread.ident is None:
            self._thread.start()

    def _status(self) -> ReportStatus:
        status, since = self._recorder.status(), self._busy_since
        is_hung = since is not None and time.monotonic() - since > HUNG_AFTER
        if is_hung and not self._is_hung:
            log.warning("%s does not answer, so no reports are kept for now", self._state_dir)
        self._is_hung = is_hung
        return status._replace(works=False) if is_hung else status

    def _run(self) -> None:
        while self._wake.wait():
            self._wake.clear()
            while self._waiting:
                sample = self._waiting.popleft()
                self._busy_since = time.monotonic()
                try:
                    self._recorder.record(*sample)
                except Exception as error:  # The thread must outlive a bug.
                    self._failures.note("a report failed", error)
                self._busy_since = None
                if sample.is_last:
                    return
