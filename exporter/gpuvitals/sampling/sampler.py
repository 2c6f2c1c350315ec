"""Takes a snapshot every interval, in a thread of its own. Views only ever read the latest."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from gpuvitals.devices import reasons
from gpuvitals.devices.cuda.monitor import CudaMonitor
from gpuvitals.devices.model import DISABLED, Device, DeviceSource, Driver, SourceState
from gpuvitals.jobs.model import ReportStatus, Training
from gpuvitals.node.model import Node
from gpuvitals.node.monitor import NodeMonitor
from gpuvitals.sampling.side_thread import SideThread
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from gpuvitals.util.logs import FailureLog
from gpuvitals.util.long_work import long_work
from gpuvitals.workloads.model import Ownership

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_INTERVAL_UNTIL_READY = 0.05
_SECONDS_TO_CLOSE = 3.0
MIN_JOBS_LIFETIME = 5.0  # A short timeout for the driver should not make jobs come and go.
_SECONDS_FOR_JOBS = 0.25  # The most that fresh readings of the GPUs wait for the jobs.
_JOBLESS_SAMPLES = 2.5  # Or seconds, if that is sooner.


class _Jobless(NamedTuple):
    """A node with no pages looks for them less often, until a new process is on a GPU."""

    training: Training
    pids: set[int]
    until: float


class OwnerSource(Protocol):
    def attribute(self, devices: Sequence[Device]) -> Ownership: ...
    def close(self) -> None: ...


class JobSource(Protocol):
    def sample(self, devices: Sequence[Device], node: Node) -> Training: ...
    def close(self) -> None: ...


class ReportSink(Protocol):
    def record(self, training: Training, devices: Sequence[Device]) -> ReportStatus: ...
    def close(self) -> None: ...


class Sampler:
    """Runs the stages in order. A stage that raises is left out of that one snapshot.

    Jobs and their reports have a thread of their own, since users decide how long those take.
    """

    def __init__(
        self,
        settings: Settings,
        devices: DeviceSource,
        owners: OwnerSource | None = None,
        jobs: JobSource | None = None,
        cuda: CudaMonitor | None = None,
        simulated: bool = False,
        reports: ReportSink | None = None,
        node: NodeMonitor | None = None,
    ) -> None:
        self._interval = settings.sample_interval
        self._lifetime = settings.sample_timeout + 2 * settings.sample_interval
        self._devices, self._owners, self._jobs, self._cuda = devices, owners, jobs, cuda
        self._simulated, self._reports, self._node = simulated, reports, node
        first = Snapshot(time.time(), simulated, Driver(reasons.PENDING))
        self._published = first, time.monotonic()
        self._expired: tuple[Snapshot, Snapshot] | None = None
        self._failed: list[str] = []
        self._subscribers: list[Callable[[Snapshot], None]] = []
        self._failures = FailureLog(_log)
        self._jobs_thread: SideThread[tuple[Training, list[str]]] = SideThread(
            "gpuvitals-jobs", max(self._lifetime, MIN_JOBS_LIFETIME)
        )
        self._first_wait_for_jobs = settings.sample_timeout / 2
        self._jobless: _Jobless | None = None
        self._ready = threading.Event()
        self._closing = threading.Event()
        self._wake = threading.Event()
        self._requests: list[Future[None]] = []
        self._thread = threading.Thread(target=self._run, name="gpuvitals-sampler", daemon=True)

    def __enter__(self) -> "Sampler":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(_SECONDS_TO_CLOSE)

    def sample_now(self) -> Future[None]:
        """Done once a sample that began after this call is the latest."""
        request: Future[None] = Future()
        request.set_running_or_notify_cancel()
        self._requests.append(request)
        self._wake.set()
        return request

    def subscribe(self, callback: Callable[[Snapshot], None]) -> None:
        """Calls back with each new snapshot, on the sampler's thread."""
        self._subscribers.append(callback)

    @property
    def ready(self) -> bool:
        """Whether the first attempt has ended, well or badly."""
        return self._ready.is_set()

    def wait_ready(self, timeout: float | None = None) -> bool:
        return self._ready.wait(timeout)

    @property
    def latest(self) -> Snapshot:
        """The newest snapshot, without its readings if this thread itself has stalled."""
        snapshot, published_at = self._published
        if time.monotonic() - published_at <= self._lifetime:
            return snapshot
        if self._expired is None or self._expired[0] is not snapshot:
            self._expired = snapshot, _without_readings(snapshot, reasons.STALE)
        return self._expired[1]

    def _run(self) -> None:
        due = time.monotonic()
        while not self._closing.is_set():
            requests = [self._requests.pop() for _ in range(len(self._requests))]
            if requests:
                self._jobless = None
            snapshot = self._take()
            self._published = snapshot, time.monotonic()
            if not self.ready and not self._still_pending(snapshot):
                self._ready.set()
            for callback in self._subscribers:
                self._stage("subscriber", None, callback, snapshot)
            for request in requests:
                request.set_result(None)
            interval = self._interval if self.ready else min(self._interval, _INTERVAL_UNTIL_READY)
            due = max(due + interval, time.monotonic())
            if self._wake.wait(due - time.monotonic()):
                self._wake.clear()
                due = time.monotonic()
        jobs_are_idle = self._jobs_thread.close(_SECONDS_TO_CLOSE / 2)
        reports, jobs = (self._reports, self._jobs) if jobs_are_idle else (None, None)
        sources = reports, self._cuda, self._devices, self._node, jobs, self._owners
        for source in sources:
            if source:
                self._stage("close", None, source.close)

    def _take(self) -> Snapshot:
        self._failed = []
        sampled = self._stage("devices", None, self._devices.sample)
        if sampled is None:
            lost = _without_readings(self._published[0], reasons.worker_failed("see the log"))
            sampled = lost.driver, lost.devices
        driver, devices = sampled
        node = Node(unknown_because="the node was not assessed")
        if self._node:
            node, devices = self._stage("node", (node, devices), self._node.assess, driver, devices)
        ownership, training = Ownership(), Training()
        if self._owners:
            ownership = self._stage("owners", ownership, self._owners.attribute, devices)
        if self._jobs:
            training = self._latest_training(self._jobs, devices, node)
        if self._cuda:
            unsure = "owners" in self._failed
            allocated = {d.uuid for d in devices if unsure or ownership.may_be_allocated(d.uuid)}
            arguments = driver, devices, allocated, training.cuda_memory
            devices = self._stage("cuda", (), self._cuda.add_to, *arguments) or tuple(
                replace(device, cuda=reasons.worker_failed("see the log")) for device in devices
            )
        failed = tuple(self._failed)
        parts = driver, devices, ownership, training, failed, node
        return Snapshot(time.time(), self._simulated, *parts)

    def _latest_training(self, jobs: JobSource, devices: Sequence[Device], node: Node) -> Training:
        """This sample's jobs if they are quick, or else the latest that are not stale."""
        now, pids = time.monotonic(), {p.pid for device in devices for p in device.processes or ()}
        if self._jobless and now < self._jobless.until and pids <= self._jobless.pids:
            return self._jobless.training
        patience = max(min(self._interval / 2, _SECONDS_FOR_JOBS), self._first_wait_for_jobs)
        self._first_wait_for_jobs = 0.0
        result = self._jobs_thread.latest(lambda: self._sample_jobs(jobs, devices, node), patience)
        if result is None:
            self._failures.note("the jobs stage is too slow, so jobs are left out until it ends")
        training, failed = result or (Training(), ["jobs"])
        self._failed += failed
        until = now + _JOBLESS_SAMPLES * min(self._interval, 1.0)
        is_jobless = not (training.pages or failed or self._jobs_thread.is_busy)
        self._jobless = _Jobless(training, pids, until) if is_jobless else None
        return training

    def _sample_jobs(
        self, jobs: JobSource, devices: Sequence[Device], node: Node
    ) -> tuple[Training, list[str]]:
        failed: list[str] = []
        with long_work():
            training = self._guarded(failed, "jobs", Training(), jobs.sample, devices, node)
        if self._reports and not failed:
            status = self._guarded(failed, "reports", None, self._reports.record, training, devices)
            training = dataclasses.replace(training, reports=status)
        return training, failed

    def _stage(self, name: str, fallback: _T, work: Callable[..., _T], *args: object) -> _T:
        return self._guarded(self._failed, name, fallback, work, *args)

    def _guarded(
        self, failed: list[str], name: str, fallback: _T, work: Callable[..., _T], *args: object
    ) -> _T:
        try:
            return work(*args)
        except Exception as error:
            failed.append(name)
            self._failures.note(f"the {name} stage failed", error)
            return fallback

    def _still_pending(self, snapshot: Snapshot) -> bool:
        states = [snapshot.driver.state]
        states += [state for device in snapshot.devices for state in (device.nvml, device.cuda)]
        if self._cuda and "cuda" not in snapshot.failed_stages:
            states.append(self._cuda.state)
        return reasons.PENDING in states or snapshot.node.pending


def _without_readings(snapshot: Snapshot, why: SourceState) -> Snapshot:
    devices = tuple(
        Device(
            device.index,
            device.uuid,
            device.name,
            device.pci_bus_id,
            nvml=why,
            cuda=DISABLED if device.cuda is DISABLED else why,
        )
        for device in snapshot.devices
    )
    driver = Driver(why, restarts=snapshot.driver.restarts)
    node = Node(unknown_because=why.detail or "")
    return Snapshot(snapshot.taken_at, snapshot.simulated, driver, devices, node=node)
