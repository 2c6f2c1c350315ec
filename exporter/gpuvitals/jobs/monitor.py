"""Turns the pages on this node into jobs, once per sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gpuvitals.jobs.model import Training
from gpuvitals.jobs.pages.registry import PageRegistry
from gpuvitals.jobs.pages.watched import Moment

if TYPE_CHECKING:
    from gpuvitals.devices.model import Device
    from gpuvitals.jobs.builder import JobBuilder
    from gpuvitals.jobs.peers.watch import JobWatch
    from gpuvitals.node.model import Node
    from gpuvitals.settings import Settings
    from gpuvitals.workloads.model import Owner

_CALM_SAMPLES = 4.5  # Or seconds, if that is sooner. Calm jobs are read again after so many.
_MAX_CALM_PAGES = 16  # A request would wait too long for more to be read.


class JobMonitor:
    """With `simulated`, ranks are shown under the pids that their pages claim."""

    def __init__(
        self,
        settings: Settings,
        owner_of: Callable[[int], Owner],
        simulated: bool = False,
        clock: Callable[[], Moment] = Moment.now,
    ) -> None:
        self._settings, self._owner_of = settings, owner_of
        self._simulated, self._clock = simulated, clock
        self._registry = PageRegistry(
            settings.page_dir,
            settings.procfs,
            settings.keeps_state,
            lambda pid: owner_of(pid).namespace,
            seconds_to_open=settings.sample_timeout / 8,
        )
        self._builder: JobBuilder | None = None
        self._calm_until = 0.0
        if settings.client_config_file:
            self._builder = self._new_builder()  # A mistake in the file is named at start-up.

    def sample(self, devices: Sequence[Device], node: Node | None = None) -> Training:
        now, registry = self._clock(), self._registry
        pids = {process.pid: None for device in devices for process in device.processes or ()}
        registry.refresh(now, list(pids))
        if registry.pages and self._builder is None:
            self._builder = self._new_builder()
        built = self._builder.build(devices, node, now) if self._builder else Training()
        self._calm_until = now.monotonic + _CALM_SAMPLES * min(self._settings.sample_interval, 1.0)
        return replace(
            built,
            pages=len(registry.pages),
            pages_skipped=dict(registry.skipped),
            pages_omitted=registry.omitted,
            series=registry.series,
        )

    def is_calm(self) -> bool:
        """Whether the last sample still holds, apart from its counts. Ask once in a sample.

        That is so for a few seconds if every job is healthy, and goes on as it did.
        """
        now, registry = self._clock(), self._registry
        is_small = len(registry.pages) <= _MAX_CALM_PAGES and not registry.has_backlog
        may_rest = is_small and now.monotonic < self._calm_until
        return may_rest and self._builder is not None and self._builder.is_calm(now)

    def watch_of(self, job_id: str) -> JobWatch | None:
        return self._builder.coordinator.watch_of(job_id) if self._builder else None

    def close(self) -> None:
        self._registry.close()
        if self._builder:
            self._builder.coordinator.close()

    def _new_builder(self) -> JobBuilder:
        from gpuvitals.jobs.builder import JobBuilder  # A node with no jobs never needs it.

        return JobBuilder(
            self._settings, self._registry, self._owner_of, self._simulated, self._clock
        )
