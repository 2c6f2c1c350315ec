"""What the kernel says about the processes that it killed for lack of memory."""

from __future__ import annotations

import os
import re
import stat
from typing import NamedTuple

from gpuvitals.util.files import read_file
from gpuvitals.util.procfs import process_file, process_stat

_MAX_RECORD = 8192
_MAX_RECORDS = 50_000
_MAX_LOG_BYTES = 4 << 20
_UNLIMITED = 2**60  # cgroup v1 shows no limit as a huge one.
# Anchored, so that a process name quoted in some other message cannot pass for a kill.
_KILL = re.compile(
    rb"^(?:\d{1,4},\d{1,20},(?P<microseconds>\d{1,18}),[^;\n]{0,64};"
    rb"|\[ {0,8}(?P<seconds>\d{1,12}\.\d{1,9})\] )"
    rb"(?P<where>Memory cgroup out|Out) of memory(?: \(\w{1,40}\))?: "
    rb"Killed process (?P<pid>\d{1,9}) \([^\n]{0,64}?\) total-vm:\d{1,18}kB, "
    rb"anon-rss:(?P<anonymous>\d{1,18})kB",
    re.MULTILINE,
)
_COUNT = re.compile(rb"^oom_kill (\d{1,18})$", re.MULTILINE)


class LoggedKill(NamedTuple):
    pid: int  # In the host's pid namespace.
    uptime: float  # On the log's own clock.
    in_cgroup: bool  # Whether a cgroup's limit was reached, and not the host's.
    held_bytes: int


def logged_kills(path: str) -> list[LoggedKill]:
    """Reads all of /dev/kmsg, or the end of a file of such lines. It is empty if it cannot."""
    try:
        text = _read_log(path)
    except OSError:
        return []
    return [
        LoggedKill(
            int(found["pid"]),
            float(found["seconds"] or int(found["microseconds"]) / 1e6),
            found["where"] != b"Out",
            int(found["anonymous"]) * 1024,
        )
        for found in _KILL.finditer(text)
    ]


def shows_host_pids(procfs: str) -> bool:
    """Only the host's pid namespace has kernel threads, and the first of them is always pid 2."""
    found = process_stat(2, procfs)
    return found is not None and found.kernel_thread


class MemoryCgroup(NamedTuple):
    folder: str
    is_unified: bool  # cgroup v2.

    @classmethod
    def of(cls, pid: int, procfs: str, sysfs: str) -> MemoryCgroup | None:
        found = None
        for line in os.fsdecode(process_file(pid, "cgroup", procfs)).splitlines():
            controllers, _, path = line.partition(":")[2].partition(":")
            if ".." in path.split("/") or "\0" in path:  # It is outside our cgroup namespace.
                continue
            if "memory" in controllers.split(","):
                return cls(f"{sysfs}/fs/cgroup/memory{path}".rstrip("/"), False)
            if not controllers:
                found = cls(f"{sysfs}/fs/cgroup{path}".rstrip("/"), True)
        return found

    def parent(self) -> MemoryCgroup:
        return self._replace(folder=os.path.dirname(self.folder))

    def kills(self) -> int | None:
        """In cgroup v2 this includes the cgroups below."""
        found = _COUNT.search(
            self._read("memory.events" if self.is_unified else "memory.oom_control")
        )
        return int(found[1]) if found else None

    def limit_bytes(self) -> int | None:
        text = self._read("memory.max" if self.is_unified else "memory.limit_in_bytes").strip()
        return int(text) if text.isdigit() and len(text) < 20 and int(text) < _UNLIMITED else None

    def _read(self, name: str) -> bytes:
        try:
            return read_file(f"{self.folder}/{name}", 1024)
        except OSError:
            return b""


def _read_log(path: str) -> bytes:
    if stat.S_ISFIFO(os.stat(path).st_mode):  # Reading it would take its lines from `KernelLog`.
        return b""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    text = bytearray()
    try:
        if (excess := os.fstat(descriptor).st_size - _MAX_LOG_BYTES) > 0:
            os.lseek(descriptor, excess, os.SEEK_SET)
        for _ in range(_MAX_RECORDS):
            try:
                piece = os.read(descriptor, _MAX_RECORD)
            except BrokenPipeError:  # The ring overwrote unread records; the next read goes on.
                continue
            except BlockingIOError:
                break
            if not piece:
                break
            text += piece
            del text[:-_MAX_LOG_BYTES]
    finally:
        os.close(descriptor)
    return bytes(text)
