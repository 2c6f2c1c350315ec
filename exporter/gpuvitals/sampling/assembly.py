"""Puts the stages of a real node together."""

import os
import threading
import time
from collections.abc import Callable

from gpuvitals.devices.cuda.monitor import CudaMonitor
from gpuvitals.devices.node import LocalNode
from gpuvitals.jobs.monitor import JobMonitor
from gpuvitals.node.monitor import live_node_monitor
from gpuvitals.sampling.jobs_stage import ReportSink
from gpuvitals.sampling.sampler import Sampler
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from gpuvitals.workloads.attribution import Attributor

QUICK_INTERVAL = 0.1  # For a command that samples only until it can answer.
_SECONDS_FOR_LINKS = 3.0  # At that interval, a slow link is confirmed in half of this.

_shared: list[tuple[Settings, Sampler]] = []
_sharing = threading.Lock()


def live_sampler(
    settings: Settings, report_sink: Callable[[Settings, JobMonitor], ReportSink] | None = None
) -> Sampler:
    """Builds a sampler of this node's GPUs, owners and jobs, not yet started."""
    owners = Attributor(settings)
    jobs = JobMonitor(settings, owners.owner_of)
    cuda = _cuda(settings, owners)
    reports = report_sink(settings, jobs) if report_sink else None
    gpus = LocalNode(settings)
    node = live_node_monitor(settings, gpus.hardware_log)
    return Sampler(settings, gpus, owners, jobs, cuda, reports=reports, node=node)


def health_sampler(settings: Settings) -> Sampler:
    """Builds a sampler of the node's health alone, which opens no CUDA context."""
    gpus = LocalNode(settings)
    return Sampler(settings, gpus, node=live_node_monitor(settings, gpus.hardware_log))


def settled_snapshot(sampler: Sampler) -> Snapshot:
    """The latest snapshot, once a PCIe link that looks slow has had time to prove it."""
    deadline = time.monotonic() + _SECONDS_FOR_LINKS
    while (snapshot := sampler.latest).node.suspect and time.monotonic() < deadline:
        time.sleep(QUICK_INTERVAL)
    return snapshot


def device_sampler(settings: Settings, ordinal: int) -> Sampler:
    """Builds a sampler that ignores jobs, and opens a context on no GPU but this one."""
    owners = Attributor(settings)
    return Sampler(settings, LocalNode(settings), owners, cuda=_cuda(settings, owners, ordinal))


def shared_snapshot(settings: Settings) -> Snapshot:
    """Returns the latest snapshot of a sampler that runs for the rest of this process."""
    with _sharing:
        sampler = next((each for known, each in _shared if known == settings), None)
        if sampler is None:
            sampler = live_sampler(settings)
            sampler.start()
            _shared.append((settings, sampler))
            sampler.wait_ready(settings.sample_timeout)
    return sampler.latest


def _forget_shared() -> None:
    """Resets a forked child, which has no sampler thread and may inherit a held lock."""
    global _shared, _sharing
    _shared, _sharing = [], threading.Lock()


os.register_at_fork(after_in_child=_forget_shared)


def _cuda(
    settings: Settings, owners: Attributor, only_ordinal: int | None = None
) -> CudaMonitor | None:
    if settings.cuda_memory == "off":
        return None
    return CudaMonitor(settings, only_ordinal, find_scheduler=owners.scheduler)
