"""Finds out whether the kernel killed a rank, or its loader's worker, for lack of memory.

SIGKILL alone says nothing, since schedulers and people send it too. The kernel log names the
process, but only root may read it. Anyone may read a cgroup's count of such kills, which tells if
it rose when the process died.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuvitals.host.oom import LoggedKill, MemoryCgroup, logged_kills, shows_host_pids
from gpuvitals.jobs.verdicts.state import RankState
from gpuvitals.settings import Settings

_COUNT_EVERY = 5.0
_DYING_SECONDS = 15.0  # A large process takes long to go, and torch looks for a worker every 5 s.
_CLOCK_DRIFT = 1e-3  # Of the kernel log's clock, as a share of the uptime.
_GIB = 2**30


class _Finding(NamedTuple):
    ran_out: bool = False
    names_the_process: bool = False
    evidence: str = ""


class _CgroupKills:
    """Follows a cgroup's count, and its parent's, which outlasts a container or a Slurm task."""

    def __init__(self, cgroup: MemoryCgroup) -> None:
        self.cgroup = cgroup
        self.limit = cgroup.limit_bytes()
        self.rose_at: float | None = None
        self._counts: tuple[int | None, int | None] = (None, None)

    def update(self, now: float) -> bool:
        """Returns whether there was a count to compare."""
        above = self.cgroup.parent().kills() if self.cgroup.is_unified else None
        before, self._counts = self._counts, (self.cgroup.kills(), above)
        for old, new in zip(before, self._counts, strict=True):
            if old is not None and new is not None:
                self.rose_at = now if new > old else self.rose_at
                return True
        return False


class OomMonitor:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cgroups: dict[int, _CgroupKills] = {}  # By pid, like the next two.
        self._counted_at: dict[int, float] = {}
        self._findings: dict[int, _Finding] = {}

    def update(self, ranks: Sequence[RankState], now: float) -> None:
        """Call at each sample, with every rank on the node."""
        pids = {rank.pid for rank in ranks}
        for table in (self._cgroups, self._counted_at, self._findings):
            for pid in table.keys() - pids:
                del table[pid]
        read_log = functools.cache(self._read_log)
        for rank in ranks:
            if rank.pid is None:
                continue
            if not rank.ended:
                self._findings.pop(rank.pid, None)
                self._count(rank.pid, now)
            elif _may_have_been_killed(rank) and rank.pid not in self._findings:
                self._findings[rank.pid] = self._find(rank, rank.pid, now, read_log)

    def with_finding(self, rank: RankState) -> RankState:
        found = self._findings.get(rank.pid or 0)
        if found is None or not _may_have_been_killed(rank):
            return rank
        if not found.ran_out:
            is_relevant = rank.error == "SIGKILL" or rank.dead_worker
            return replace(rank, memory_evidence=found.evidence) if is_relevant else rank
        error = rank.error or ("SIGKILL" if found.names_the_process else "")
        return replace(rank, error=error, out_of_memory="host", memory_evidence=found.evidence)

    def _count(self, pid: int, now: float) -> None:
        if now - self._counted_at.get(pid, -_COUNT_EVERY) < _COUNT_EVERY:
            return
        self._counted_at[pid] = now
        if cgroup := MemoryCgroup.of(pid, self._settings.procfs, self._settings.sysfs):
            if pid not in self._cgroups or self._cgroups[pid].cgroup != cgroup:
                self._cgroups[pid] = _CgroupKills(cgroup)
            self._cgroups[pid].update(now)

    def _read_log(self) -> list[LoggedKill]:
        return logged_kills(self._settings.kmsg) if shows_host_pids(self._settings.procfs) else []

    def _find(
        self, rank: RankState, pid: int, now: float, read_log: Callable[[], list[LoggedKill]]
    ) -> _Finding:
        ended_at = now - (rank.ended_seconds or 0.0)
        cgroup = self._cgroups.get(pid)
        limit = (
            f", with a limit of {cgroup.limit / _GIB:.1f} GiB" if cgroup and cgroup.limit else ""
        )
        victim = rank.dead_worker_pid or pid
        for kill in read_log():
            is_then = abs(kill.uptime - ended_at) < 4 * _DYING_SECONDS + _CLOCK_DRIFT * now
            if kill.pid == victim and is_then:
                where = f"its cgroup{limit}{',' * bool(limit)}" if kill.in_cgroup else "the host"
                evidence = (
                    f"the kernel log says that {where} ran out of memory, and that pid {victim} "
                    f"held {kill.held_bytes / _GIB:.1f} GiB"
                )
                return _Finding(True, True, evidence)
        if cgroup is None:
            return _Finding()
        was_counted = cgroup.update(now)
        if cgroup.rose_at is not None and cgroup.rose_at > ended_at - _DYING_SECONDS:
            evidence = f"the kernel counted an out-of-memory kill in its cgroup{limit}"
            return _Finding(True, False, evidence)
        return _Finding(
            evidence="the kernel counted no out-of-memory kill in its cgroup" * was_counted
        )


def _may_have_been_killed(rank: RankState) -> bool:
    """A parent that collects the process at once leaves its signal unknown."""
    if rank.dead_worker:
        return rank.dead_worker.endswith(("SIGKILL", "unexpectedly"))
    return rank.life == "killed" and rank.error in ("", "SIGKILL")
