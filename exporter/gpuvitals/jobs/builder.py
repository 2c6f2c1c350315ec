"""Groups the registry's pages into jobs, has them judged, and retires the old ones."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from gpuvitals.jobs import progress
from gpuvitals.jobs.calm import CalmCheck, may_rest
from gpuvitals.jobs.cuda_memory import newest_trusted
from gpuvitals.jobs.grouping import Claim, Grouping, group_into_jobs
from gpuvitals.jobs.model import Job, Rank, Training
from gpuvitals.jobs.pages.process import pid_namespace
from gpuvitals.jobs.pages.registry import FileId, PageRegistry
from gpuvitals.jobs.pages.watched import Moment, WatchedPage
from gpuvitals.jobs.peers.coordinator import Coordinator
from gpuvitals.jobs.peers.links import with_links
from gpuvitals.jobs.peers.model import LocalJob
from gpuvitals.jobs.tracker import Gpus, RankTracker
from gpuvitals.util.text import printable
from gpuvitals.workloads.background import Lookups
from gpuvitals.workloads.names import user_name

if TYPE_CHECKING:
    from gpuvitals.devices.model import Device
    from gpuvitals.node.model import Node
    from gpuvitals.settings import Settings
    from gpuvitals.workloads.model import Owner


class JobBuilder:
    def __init__(
        self,
        settings: Settings,
        registry: PageRegistry,
        owner_of: Callable[[int], Owner],
        simulated: bool,
        clock: Callable[[], Moment],
    ) -> None:
        self._settings, self._registry, self._owner_of = settings, registry, owner_of
        self._simulated = simulated
        self._users = Lookups(user_name)
        self._names: dict[Claim, str] = {}
        self._pid_namespace = pid_namespace(settings.procfs)
        # In Kubernetes a rank's host name is its pod's, and an operator needs the node's.
        self._node = "" if simulated else printable(os.environ.get("NODE_NAME", ""), 253)
        self._trackers: dict[FileId, RankTracker] = {}
        self._conflicts: set[FileId] = set()
        self._calm_checks: list[CalmCheck] | None = None  # None unless every job was calm.
        self.coordinator = Coordinator(settings, lambda: clock().monotonic)

    def build(self, devices: Sequence[Device], node: Node | None, now: Moment) -> Training:
        gpus, registry = Gpus(devices), self._registry
        grouping = group_into_jobs(registry.pages, now, self._settings.job_hang_after, self._names)
        self._names = grouping.names
        self._count_conflicts(grouping)
        self._trackers = {file: self._tracker(file, page) for file, page in registry.pages.items()}
        members = {
            job_id: [self._trackers[file] for file in files]
            for job_id, files in grouping.jobs.items()
        }
        # A job that ended while no exporter ran is judged once, for its report, before it goes.
        jobs = self._jobs(members, devices, node, gpus, now)
        self._calm_checks = None
        # A page that is in no job yet is about to join one.
        if sum(map(len, members.values())) == len(registry.pages) and all(map(may_rest, jobs)):
            self._calm_checks = [
                CalmCheck(job, [tracker.page for tracker in members[job.job_id]])
                for job in jobs
                if job.ended_at is None
            ]
        retired = self._retire_the_old(grouping, now)
        expired = {job_id for job_id, files in grouping.jobs.items() if retired.issuperset(files)}
        claims = (claim for each in self._trackers.values() for claim in each.cuda_memory(now))
        return Training(
            jobs=tuple(job for job in jobs if job.job_id not in expired),
            expired=tuple(job for job in jobs if job.job_id in expired),
            cuda_memory=newest_trusted(claims, devices, self._settings.procfs),
        )

    def is_calm(self, now: Moment) -> bool:
        checks = self._calm_checks
        return checks is not None and all(check.holds(now) for check in checks)

    def _tracker(self, file: FileId, page: WatchedPage) -> RankTracker:
        known = self._trackers.get(file)
        if known is not None and known.page is page:
            return known
        claim, pid = page.contents.text.identity, page.pid
        # Of a rank that ended before we came, the kernel knows nothing any more.
        ended_here = page.ended_at is not None and claim.pid_namespace == self._pid_namespace
        if self._simulated or (pid is None and ended_here):
            pid = claim.pid
        settings = self._settings
        return RankTracker(page, settings.latency_window, pid, self._node, settings.procfs)

    def _retire_the_old(self, grouping: Grouping, now: Moment) -> set[FileId]:
        """A job's ranks go together, once the last of them has been gone for the retention."""
        cutoff = now.monotonic - self._settings.job_retention
        old = {
            file
            for file, page in self._registry.pages.items()
            if page.ended_at is not None and page.ended_at < cutoff
        }
        for files in grouping.jobs.values():
            if not old.issuperset(files):
                old.difference_update(files)
        for file in old:
            self._registry.retire(file, now.monotonic)
        return old

    def _count_conflicts(self, grouping: Grouping) -> None:
        self._conflicts.intersection_update(self._registry.pages)
        for file in grouping.conflicts.keys() - self._conflicts:
            self._conflicts.add(file)
            self._registry.count_conflict(file, grouping.conflicts[file])

    def _jobs(
        self,
        members: dict[str, list[RankTracker]],
        devices: Sequence[Device],
        node: Node | None,
        gpus: Gpus,
        now: Moment,
    ) -> tuple[Job, ...]:
        ranks = {}
        for job_id, trackers in members.items():
            for tracker in trackers:
                tracker.look_up_owner(self._owner_of, self._users.get, now)
            found = (tracker.rank(gpus, now) for tracker in trackers)
            procfs = self._settings.procfs
            ranks[job_id] = tuple(with_links(rank, node, devices, procfs, now) for rank in found)
        local = [_local_job(job_id, members[job_id], ranks[job_id]) for job_id in members]
        users = {job_id: each[0].owner.namespace or each[0].uid for job_id, each in ranks.items()}
        views = self.coordinator.update(local, devices, users)
        return tuple(
            Job(
                job.job_id,
                job.world_size,
                ranks[job.job_id],
                views[job.job_id],
                _ended_at(ranks[job.job_id], now),
            )
            for job in local
        )


def _local_job(job_id: str, trackers: list[RankTracker], ranks: tuple[Rank, ...]) -> LocalJob:
    pages = [tracker.page for tracker in trackers]
    texts = [page.contents.text for page in pages]
    return LocalJob(
        job_id=job_id,
        world_size=max(text.identity.world_size for text in texts),
        ranks=tuple(rank.state for rank in ranks),
        steps={
            rank.state.rank: [progress.step_record(page.contents, step) for step in page.new_steps]
            for rank, page in zip(ranks, pages, strict=True)
        },
        totals={r.state.rank: page.new_totals for r, page in zip(ranks, pages, strict=True)},
        batches={r.state.rank: page.new_batches for r, page in zip(ranks, pages, strict=True)},
        strides={rank.state.rank: rank.stride for rank in ranks},
        attempt=texts[0].membership.attempt,
        hang_after=next((t.identity.hang_after for t in texts if t.identity.hang_after), None),
        rosters=tuple(dict.fromkeys(t.membership.roster for t in texts if t.membership.roster)),
        rendezvous_error=next((t.membership.error for t in texts if t.membership.error), ""),
    )


def _ended_at(ranks: tuple[Rank, ...], now: Moment) -> float | None:
    ages = [rank.state.ended_seconds for rank in ranks if rank.state.ended_seconds is not None]
    return now.unix - min(ages) if len(ages) == len(ranks) else None
