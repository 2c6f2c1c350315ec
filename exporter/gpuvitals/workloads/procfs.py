"""The few facts about a process that ownership needs."""

import os
import re

from gpuvitals.util.procfs import ProcessStat, process_file, process_stat

_INITIAL_PID_NAMESPACE = "pid:[4026531836]"  # A constant of the kernel.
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
        try:  # Kernel threads may be hidden by the hidepid mount option.
            return os.readlink(f"{self._root}/self/ns/pid") == _INITIAL_PID_NAMESPACE
        except OSError:
            return False

    def has_gpu_open(self, pid: int) -> bool:
        try:
            with os.scandir(f"{self._root}/{pid}/fd") as entries:
                paths = [
                    entry.path for _, entry in zip(range(_MAX_DESCRIPTORS), entries, strict=False)
                ]
        except OSError:
            return False
        return any(_target(path).startswith(_GPU_NODES) for path in paths)


def _target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""
