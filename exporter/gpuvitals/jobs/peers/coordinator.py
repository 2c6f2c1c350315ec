"""Gives each job on this node its view across all nodes, once per sample, without blocking."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from msgspec import structs

from gpuvitals.devices.model import Device
from gpuvitals.jobs.peers.exits import RankExitMonitor
from gpuvitals.jobs.peers.gpus import with_gpu_health
from gpuvitals.jobs.peers.model import JobView, LocalJob
from gpuvitals.jobs.peers.oom import OomMonitor
from gpuvitals.jobs.peers.slurm_tasks import SlurmTasks
from gpuvitals.jobs.peers.watch import JobWatch
from gpuvitals.jobs.verdicts.model import Verdict
from gpuvitals.jobs.verdicts.rules import DEFAULT_RULES, Rules
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.probe.formats.roster import MAX_RANKS
from gpuvitals.settings import Settings

if TYPE_CHECKING:
    from gpuvitals.http.client import Client
    from gpuvitals.jobs.peers.fetcher import Fetcher

_TOO_LARGE = Verdict("unknown", f"not judged: the jobs on this node have over {MAX_RANKS} ranks")


class Coordinator:
    def __init__(
        self,
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
        rules: Rules = DEFAULT_RULES,
    ) -> None:
        self._settings, self._clock, self._rules = settings, clock, rules
        self._watches: dict[str, JobWatch] = {}
        self._exits = RankExitMonitor()
        self._tasks = SlurmTasks(self._exits)
        self._oom = OomMonitor(settings)
        self._client: Client | None = None
        if settings.client_config_file:
            self._new_fetcher().close()  # A wrong file is reported at start-up.

    def update(
        self,
        jobs: Sequence[LocalJob],
        devices: Sequence[Device],
        users: Mapping[str, object] | None = None,
    ) -> dict[str, JobView]:
        """`users` says whose each job id is."""
        now = self._clock()
        every_rank = [rank for job in jobs for rank in job.ranks]
        self._watch_exits(every_rank)
        self._oom.update(every_rank, now)
        by_uuid = {device.uuid: device for device in devices if device.uuid}
        watches, views = {}, {}
        claimed = 0
        # Work and memory follow a job's size, which its pages may lie about.
        for job in _in_fair_order(jobs, users or {}):
            claimed += job.world_size
            if claimed > MAX_RANKS:
                views[job.job_id] = JobView(_TOO_LARGE, local=job.ranks, made_at=now)
                continue
            ranks = (with_gpu_health(rank, by_uuid.get(rank.gpu_uuid)) for rank in job.ranks)
            ranks = (self._oom.with_finding(self._with_exit(rank)) for rank in ranks)
            job = replace(job, ranks=tuple(map(self._tasks.with_end_signal, ranks)))
            watch = self._watches.get(job.job_id)
            if watch is None or not watch.is_for(job):
                watch = JobWatch(job, self._settings, self._rules, self._new_fetcher)
            watches[job.job_id], views[job.job_id] = watch, watch.update(job, now)
        for watch in set(self._watches.values()).difference(watches.values()):
            watch.close()
        self._watches = watches
        return views

    def watch_of(self, job_id: str) -> JobWatch | None:
        return self._watches.get(job_id)

    def close(self) -> None:
        self._exits.close()
        for watch in self._watches.values():
            watch.close()

    def _new_fetcher(self) -> Fetcher:
        from gpuvitals.jobs.peers.fetcher import Fetcher, client_for  # One node needs no client.

        self._client = self._client or client_for(self._settings)
        return Fetcher(self._client)

    def _watch_exits(self, ranks: list[RankState]) -> None:
        if self._settings.procfs == "/proc":  # Otherwise its pids may not be ours.
            running = [rank.pid for rank in ranks if rank.pid and not rank.ended]
            keep = {rank.pid for rank in ranks if rank.pid}
            tasks = self._tasks.follow(running, keep)
            self._exits.watch([*running, *tasks], keep | tasks)

    def _with_exit(self, rank: RankState) -> RankState:
        found = self._exits.exit_of(rank.pid) if rank.pid and rank.life == "killed" else None
        if found is None:
            return rank
        age = max(time.monotonic() - found.at, 0.0)
        error = found.how or rank.error
        return structs.replace(rank, ended_seconds=age, ended_precisely=True, error=error)


def _in_fair_order(jobs: Sequence[LocalJob], users: Mapping[str, object]) -> list[LocalJob]:
    """By the ranks that a job's user claims with it and with their smaller jobs."""
    claimed: Counter[object] = Counter()
    place = {}
    for job in sorted(jobs, key=lambda job: job.world_size):
        claimed[users.get(job.job_id)] += job.world_size
        place[job.job_id] = claimed[users.get(job.job_id)]
    return sorted(jobs, key=lambda job: place[job.job_id])
