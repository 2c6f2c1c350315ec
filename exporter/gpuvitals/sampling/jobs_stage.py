"""The sampler's stage for jobs and their reports. Users decide how long those take, so the work is
done on another thread.

Reading pages is the dearest part of a sample, so it is left out while nothing has changed: on a
node with no pages, and on one whose jobs are calm and have nobody looking at them.
"""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from gpuvitals.devices.model import Device
from gpuvitals.jobs.model import ReportStatus, Training
from gpuvitals.node.model import Node
from gpuvitals.sampling.side_thread import SideThread
from gpuvitals.settings import Settings
from gpuvitals.util.logs import FailureLog
from gpuvitals.util.long_work import long_work

MIN_LIFETIME = 5.0  # A short timeout for the driver should not make jobs come and go.
PATIENCE = 0.25  # The most that fresh readings of the GPUs, or a request, wait for the jobs.
_JOBLESS_SAMPLES = 3.5  # Or seconds, if that is sooner.


class JobSource(Protocol):
    def sample(self, devices: Sequence[Device], node: Node) -> Training: ...
    def is_calm(self) -> bool: ...
    def close(self) -> None: ...


class ReportSink(Protocol):
    def record(self, training: Training, devices: Sequence[Device]) -> ReportStatus: ...
    def close(self) -> None: ...


class Reading(NamedTuple):
    training: Training
    failed: tuple[str, ...] = ()  # The names of the stages that raised, or were too slow.
    devices: Sequence[Device] = ()  # As they were when the jobs were read.
    read_at: float = 0.0  # Monotonic.
    is_kept: bool = False  # Whether it was kept from an earlier sample, since its jobs are calm.


class JobsStage:
    def __init__(
        self, settings: Settings, jobs: JobSource, reports: ReportSink | None, log: FailureLog
    ) -> None:
        self._interval, self._jobs, self._reports = settings.sample_interval, jobs, reports
        self._log = log
        lifetime = max(settings.sample_timeout + 2 * settings.sample_interval, MIN_LIFETIME)
        self._thread: SideThread[Reading] = SideThread("gpuvitals-jobs", lifetime)
        self._first_patience = settings.sample_timeout / 2
        self._last: Reading | None = None  # What the sampler was given.
        self._newest: Reading | None = None  # The thread's own, which may have come too late.
        self._devices: Sequence[Device] = ()

    @property
    def is_behind(self) -> bool:
        """Whether the last sample showed calm jobs as an earlier one had read them."""
        return self._last is not None and self._last.is_kept

    def take(self, devices: Sequence[Device], node: Node, is_wanted: bool, now: bool) -> Reading:
        """This sample's jobs if they are quick, or else the latest that are not stale.

        Calm jobs are read only if that `is_wanted`. With `now`, new pages are looked for too.
        """
        self._devices, last = devices, self._last
        if last and not (now or last.training.pages or last.failed or self._thread.is_busy):
            is_recent = time.monotonic() < last.read_at + _JOBLESS_SAMPLES * min(self._interval, 1)
            if is_recent and _pids(devices) <= _pids(last.devices):  # A new one may be a rank.
                return last
        patience = max(min(self._interval / 2, PATIENCE), self._first_patience)
        self._first_patience = 0.0
        may_keep = not (now or is_wanted)
        reading = self._thread.latest(lambda: self._keep_or_read(devices, node, may_keep), patience)
        if reading is None:
            self._log.note("the jobs stage is too slow, so jobs are left out until it ends")
        self._last = reading or Reading(Training(), ("jobs",))
        return self._last

    def stop(self, patience: float) -> Sequence[Callable[[], None]]:
        """Returns what is to be closed, which is nothing while the thread still uses it."""
        if not self._thread.close(patience):
            return []
        return [self._close_reports, self._jobs.close]

    def _close_reports(self) -> None:
        if self._reports:
            if self._last and self._last.is_kept:  # They have not yet seen the latest energy.
                self._reports.record(self._last.training, self._devices)
            self._reports.close()

    def _keep_or_read(self, devices: Sequence[Device], node: Node, may_keep: bool) -> Reading:
        newest, self._newest = self._newest, None
        began, stage, training = time.monotonic(), "jobs", Training()
        try:
            if may_keep and newest and self._still_holds(newest, devices):
                self._newest = newest
                return newest._replace(is_kept=True)
            with long_work():
                training = self._jobs.sample(devices, node)
            if self._reports:
                stage = "reports"
                status = self._reports.record(training, devices)
                training = dataclasses.replace(training, reports=status)
        except Exception as error:
            self._log.note(f"the {stage} stage failed", error)
            return Reading(training, (stage,))
        self._newest = Reading(training, (), devices, began)
        return self._newest

    def _still_holds(self, reading: Reading, devices: Sequence[Device]) -> bool:
        has_jobs = reading.training.pages > 0
        return has_jobs and _are_alike(devices, reading.devices) and self._jobs.is_calm()


def _pids(devices: Sequence[Device]) -> set[int]:
    return {process.pid for device in devices for process in device.processes or ()}


def _are_alike(devices: Sequence[Device], earlier: Sequence[Device]) -> bool:
    """Whether the GPUs have nothing new for a job's report: no fault, process or peak of memory."""

    def news(device: Device) -> object:
        return device.health, device.xids, [(p.pid, p.peak_bytes) for p in device.processes or ()]

    return list(map(news, devices)) == list(map(news, earlier))
