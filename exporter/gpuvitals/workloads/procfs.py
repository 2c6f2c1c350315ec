"""The few facts about a process that ownership needs."""

import os
import re
from itertools import islice

from gpuvitals.util.files import link_target
from gpuvitals.util.procfs import (
    INITIAL_PID_NAMESPACE,
    ProcessStat,
    own_pid_namespace,
    process_file,
    process_stat,
)

_GPU_NODES = ("/dev/nvidia", "/dev/dxg")
_MAX_DESCRIPTORS = 512
_UID = re.compile(rb"^Uid:\s+([0-9]{1,10})\s", re.MULTILINE)


class Procfs:
    def __init__(self, root: str) -> None:
        self._root = root

    def read(self, pid: int, name: str, limit: int = 16_384) -> bytes:
        return process_file(pid, name, self._root, limit)

    def stat(self, pid: int) -> ProcessStat | None:
        return process_stat(pid, self._root)

    def uid(self, pid: int) -> int | None:
        match = _UID.search(self.read(pid, "status"))
        return int(match[1]) if match else None

    def shows_host_pids(self) -> bool:
        """Whether its pids are those of the initial namespace, which the driver reports."""
        second = self.stat(2)
        if second and second.kernel_thread:
            return True
        # Kernel threads may be hidden by the hidepid mount option.
        return own_pid_namespace(self._root) == INITIAL_PID_NAMESPACE

    def has_gpu_open(self, pid: int) -> bool:
        try:
            with os.scandir(f"{self._root}/{pid}/fd") as entries:
                links = [entry.path for entry in islice(entries, _MAX_DESCRIPTORS)]
        except OSError:
            return False
        return any(link_target(link).startswith(_GPU_NODES) for link in links)
