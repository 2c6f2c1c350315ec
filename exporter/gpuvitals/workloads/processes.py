"""Finds a process's owner from what the kernel says about it."""

import threading
import time
from dataclasses import replace
from typing import NamedTuple

from gpuvitals.util.procfs import ProcessStat
from gpuvitals.workloads import names
from gpuvitals.workloads.background import Lookups
from gpuvitals.workloads.cgroups import Placement, parse_cgroups
from gpuvitals.workloads.model import NOBODY, Owner
from gpuvitals.workloads.procfs import Procfs

# A process can be moved to another cgroup, as when Slurm adopts an SSH session.
_LIFETIME = 30.0
_LIFETIME_INCOMPLETE = 2.0
_MAX_CACHED = 8192
_SHORT_ID = 12
_MPS_SERVER = "nvidia-cuda-mps"  # The kernel cuts a name to 15 bytes.


class ProcessInfo(NamedTuple):
    owner: Owner
    unresolved: str = ""  # The kind of name that could not be found.
    serves_others: bool = False  # The MPS server is on a GPU for its clients' sake.
    has_gpu_open: bool = False  # This is checked only where the driver's pids may not be ours.


class ProcessOwners:
    def __init__(self, procfs: str, pod_logs: str) -> None:
        self._procfs = proc = Procfs(procfs)
        self._pod_logs = pod_logs
        self.shows_host_pids = proc.shows_host_pids()
        self._cache: dict[tuple[int, int], tuple[float, ProcessInfo]] = {}
        self._next_sweep = 0.0
        self._users = Lookups(names.user_name)
        self._containers: Lookups[str] = Lookups(lambda key: names.container_name(proc, key))
        self._jobs: Lookups[tuple[int, int]] = Lookups(lambda key: names.slurm_job_id(proc, key[0]))
        self._awaited = False
        self.incomplete_until = 0.0  # Until then, some owner is about to be looked up again.
        self._lock = threading.Lock()  # The jobs' thread asks too.

    def identify(self, pid: int) -> ProcessInfo | None:
        """Returns None if no such process is visible."""
        with self._lock:
            return self._identify(pid)

    def _identify(self, pid: int) -> ProcessInfo | None:
        stat = self._procfs.stat(pid)
        if stat is None or stat.kernel_thread:
            return None
        key, now = (pid, stat.start_ticks), time.monotonic()
        expires, identity = self._cache.get(key, (0.0, None))
        if now < expires:
            return identity
        self._awaited = False
        identity = self._read(pid, stat)
        again = self._procfs.stat(pid)
        if again is None or again.start_ticks != stat.start_ticks:
            return None  # It ended meanwhile, so what was read may be another's.
        may_open_gpu = not (self.shows_host_pids or identity.has_gpu_open)
        incomplete = identity.unresolved or self._awaited or may_open_gpu
        lifetime = _LIFETIME_INCOMPLETE if incomplete else _LIFETIME
        if incomplete:
            self.incomplete_until = now + lifetime
        if now >= self._next_sweep:
            self._cache = {old: entry for old, entry in self._cache.items() if now < entry[0]}
            self._next_sweep = now + _LIFETIME
        if len(self._cache) < _MAX_CACHED:
            self._cache[key] = (now + lifetime, identity)
        return identity

    def _read(self, pid: int, stat: ProcessStat) -> ProcessInfo:
        placement = parse_cgroups(self._procfs.read(pid, "cgroup").decode(errors="replace"))
        owner, unresolved = NOBODY, ""
        if placement.pod_uid:
            owner = names.pod_owner(self._pod_logs, placement.pod_uid, self._procfs, pid) or NOBODY
            unresolved = "" if owner else "pod"
        elif container_id := placement.container_id:
            name = self._answer(self._containers.get(container_id))
            owner = Owner(container=name or container_id[:_SHORT_ID])
        if placement.in_slurm:
            job = placement.slurm_job_id or self._answer(self._jobs.get((pid, stat.start_ticks)))
            owner = replace(owner, slurm_job_id=job)
            unresolved = unresolved if job else "slurm_job"
        if placement.in_slurm or not placement.pod_uid:  # A pod's uid names nobody on the host.
            owner = replace(owner, user=self._user(pid, placement))
        has_gpu_open = not self.shows_host_pids and self._procfs.has_gpu_open(pid)
        return ProcessInfo(owner, unresolved, stat.name == _MPS_SERVER, has_gpu_open)

    def _user(self, pid: int, placement: Placement) -> str:
        uid = self._procfs.uid(pid) if placement.slurm_uid is None else placement.slurm_uid
        return "" if uid is None else self._answer(self._users.get(uid)) or str(uid)

    def _answer(self, answer: str | None) -> str:
        self._awaited |= answer is None
        return answer or ""
