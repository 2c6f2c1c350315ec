"""Takes a snapshot every interval, in a thread of its own. Views only ever read the latest."""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol, TypeVar

from msgspec.structs import replace

from gpuvitals.devices import reasons
from gpuvitals.devices.cuda.monitor import CudaMonitor
from gpuvitals.devices.model import DISABLED, Device, DeviceSource, Driver, SourceState
from gpuvitals.jobs.model import Training
from gpuvitals.node.model import Node
from gpuvitals.node.monitor import NodeMonitor
from gpuvitals.sampling.jobs_stage import JobSource, JobsStage, ReportSink
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from gpuvitals.util.logs import FailureLog
from gpuvitals.workloads.model import Ownership

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

_INTERVAL_UNTIL_READY = 0.05
_SECONDS_TO_CLOSE = 3.0


class OwnerSource(Protocol):
    def attribute(self, devices: Sequence[Device]) -> Ownership: ...
    def close(self) -> None: ...


class Sampler:
    """Runs the stages in order. A stage that raises is left out of that one snapshot."""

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
        self._devices, self._owners, self._cuda = devices, owners, cuda
        self._simulated, self._node = simulated, node
        first = Snapshot(time.time(), simulated, Driver(reasons.PENDING))
        self._published = first, time.monotonic()
        self._expired: tuple[Snapshot, Snapshot] | None = None
        self._failed: list[str] = []
        self._subscribers: list[Callable[[Snapshot], None]] = []
        self._failures = FailureLog(_log)
        self._jobs = JobsStage(settings, jobs, reports, self._failures) if jobs else None
        self._is_behind = False  # Of the published snapshot's jobs.
        self._has_readers: Callable[[], bool] = lambda: True
        self._ready = threading.Event()
        self._closing = threading.Event()
        self._wake = threading.Event()
        self._requests: list[Future[None]] = []
        self._requests_for_jobs: list[Future[None]] = []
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
        return self._request(self._requests)

    def rest_unless(self, has_readers: Callable[[], bool]) -> None:
        """Lets samples leave calm jobs unread. Other readers must then call `catch_up` first."""
        self._has_readers = has_readers

    def catch_up(self) -> Future[None] | None:
        """Done once the latest snapshot has its jobs as of now. None if its sample read them."""
        return self._request(self._requests_for_jobs) if self._is_behind else None

    def _request(self, queue: list[Future[None]]) -> Future[None]:
        request: Future[None] = Future()
        request.set_running_or_notify_cancel()
        queue.append(request)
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
            requests = _emptied(self._requests)
            snapshot = self._take(is_requested=bool(requests))
            self._publish(snapshot, time.monotonic())
            if not self.ready and not self._still_pending(snapshot):
                self._ready.set()
            for callback in self._subscribers:
                self._stage("subscriber", None, callback, snapshot)
            for request in requests:
                request.set_result(None)
            interval = self._interval if self.ready else min(self._interval, _INTERVAL_UNTIL_READY)
            due = max(due + interval, time.monotonic())
            if self._is_woken_before(due):
                due = time.monotonic()
        closers = [*self._jobs.stop(_SECONDS_TO_CLOSE / 2)] if self._jobs else []
        sources = self._cuda, self._devices, self._node, self._owners
        for close in (*closers, *(source.close for source in sources if source)):
            self._stage("close", None, close)

    def _is_woken_before(self, due: float) -> bool:
        """Waits for the next sample, and meanwhile reads the jobs for anyone who needs them."""
        while self._wake.wait(due - time.monotonic()):
            self._wake.clear()
            requests = _emptied(self._requests_for_jobs)
            if requests and self._jobs and self._is_behind:
                self._read_jobs_again(self._jobs)
            for request in requests:
                request.set_result(None)
            if self._requests or self._closing.is_set():
                return True
        return False

    def _read_jobs_again(self, jobs: JobsStage) -> None:
        """No request reaches the driver, so the GPUs' readings keep their age."""
        snapshot, published_at = self._published
        reading = jobs.take(snapshot.devices, snapshot.node, is_wanted=True, now=False)
        failed = tuple(dict.fromkeys((*snapshot.failed_stages, *reading.failed)))
        before, after = snapshot.training.cuda_memory, reading.training.cuda_memory
        devices = tuple(
            replace(device, cuda_memory=after[device.uuid])
            if device.uuid in after and device.cuda_memory is before.get(device.uuid, False)
            else device
            for device in snapshot.devices
        )
        snapshot = dataclasses.replace(
            snapshot, devices=devices, training=reading.training, failed_stages=failed
        )
        self._publish(snapshot, published_at)

    def _publish(self, snapshot: Snapshot, at: float) -> None:
        self._published = snapshot, at
        self._is_behind = self._jobs is not None and self._jobs.is_behind

    def _take(self, is_requested: bool) -> Snapshot:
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
            is_wanted = bool(self._requests_for_jobs) or self._has_readers()
            reading = self._jobs.take(devices, node, is_wanted, now=is_requested)
            training = reading.training
            self._failed += reading.failed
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

    def _stage(self, name: str, fallback: _T, work: Callable[..., _T], *args: object) -> _T:
        try:
            return work(*args)
        except Exception as error:
            self._failed.append(name)
            self._failures.note(f"the {name} stage failed", error)
            return fallback

    def _still_pending(self, snapshot: Snapshot) -> bool:
        states = [snapshot.driver.state]
        states += [state for device in snapshot.devices for state in (device.nvml, device.cuda)]
        if self._cuda and "cuda" not in snapshot.failed_stages:
            states.append(self._cuda.state)
        return reasons.PENDING in states or snapshot.node.pending


def _emptied(queue: list[Future[None]]) -> list[Future[None]]:
    """Other threads may add to it meanwhile."""
    return [queue.pop() for _ in range(len(queue))]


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
