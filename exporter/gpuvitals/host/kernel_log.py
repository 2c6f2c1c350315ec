"""Finds XIDs in the kernel log, which has those that NVML misses and those from before we ran."""

import logging
import os
import re
import stat
import time
from typing import NamedTuple

from gpuvitals.host.hardware_log import HardwareLog

_log = logging.getLogger(__name__)

_MAX_RECORD = 8192  # /dev/kmsg gives one whole record per read, and refuses a smaller buffer.
_MAX_READS_PER_POLL = 10_000
_MAX_BYTES_PER_POLL = 2**21
_REOPEN_AFTER = 30.0
_LAG = 5.0  # Seconds by which an XID can reach the log earlier or later than it reaches NVML.

# Anchored, so that a process name quoted in some other message cannot pass for an XID.
_XID_LINE = re.compile(
    rb"(?:\d{1,4},\d{1,20},(?P<microseconds>\d{1,18}),[^;]{0,64};"
    rb"|\[ {0,8}(?P<seconds>\d{1,12}\.\d{1,9})\] )?"
    rb"NVRM: Xid \((?:PCI:)?(?P<address>[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2})"
    rb"[^)]{0,64}\): (?P<code>\d{1,4})\b"
)


class XidReport(NamedTuple):
    """One XID from the kernel log or from NVML, which happened between two monotonic times."""

    source: str  # The kernel log or one NVML worker. A source never reports an XID twice.
    gpu: str
    code: int
    since: float
    until: float
    seen_at: float  # Unix time.
    line: bytes = b""  # The kernel log's whole line, which can say more than the code.


class LoggedXid(NamedTuple):
    pci_bus_id: str  # Spelled as NVML does.
    code: int
    uptime: float


def parse(line: bytes, uptime: float) -> LoggedXid | None:
    """Parses a record of /dev/kmsg or a line of dmesg. A line with no time is dated `uptime`."""
    found = _XID_LINE.match(line)
    if not found:
        return None
    if (stamp := stamp_of(line)) is not None:
        uptime = min(uptime, stamp)
    address = found["address"].decode().upper().zfill(len("00000000:00:00"))
    return LoggedXid(f"{address}.0", int(found["code"]), uptime)


def stamp_of(line: bytes) -> float | None:
    """Returns an XID line's time on the log's own clock, which drifts from the monotonic one."""
    found = _XID_LINE.match(line)
    if found and found["microseconds"]:
        return int(found["microseconds"]) / 1e6
    return float(found["seconds"]) if found and found["seconds"] else None


class KernelLog:
    """Follows /dev/kmsg, or a file or pipe of such lines, from its start. It never blocks.

    `hardware` is given every line too, since a pipe can be read only once.
    """

    def __init__(self, path: str, hardware: HardwareLog | None = None) -> None:
        self._hardware = hardware
        self.problem: str | None = None  # Why the log cannot be read.
        self._path = path
        self._file: int | None = None
        self._open_at = 0.0
        self._partial = b""
        self._caught_up = False
        self._polled_at = time.monotonic()

    def poll(self) -> list[XidReport]:
        backlog = not self._caught_up
        try:
            text = self._read()
        except OSError as error:
            self._close_until_retry(error.strerror or str(error))
            return []
        *lines, partial = (self._partial + text).split(b"\n")
        self._partial = partial[:_MAX_RECORD]
        if self._hardware:
            self._hardware.take(lines, backlog)
        now, uptime = time.time(), time.monotonic()
        last_poll, self._polled_at = self._polled_at, uptime
        reports = []
        for line in lines:
            if b"Xid" in line and (xid := parse(line, uptime)):
                # The log's clock drifts over months, so it dates only what came before we ran.
                since, until = (xid.uptime, xid.uptime) if backlog else (last_poll, uptime)
                span = (since - _LAG, until + _LAG, now - (uptime - until))
                reports.append(XidReport("kernel_log", xid.pci_bus_id, xid.code, *span, line))
        return reports

    def close(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None

    def _read(self) -> bytes:
        if self._file is None:
            if time.monotonic() < self._open_at:
                return b""
            self._file = self._open()
        text = bytearray()
        for _ in range(_MAX_READS_PER_POLL):
            try:
                piece = os.read(self._file, _MAX_RECORD)
            except BrokenPipeError:  # The ring overwrote unread records; the next read goes on.
                continue
            except BlockingIOError:
                piece = b""
            text += piece
            if not piece:
                self._caught_up = True
            if not piece or len(text) >= _MAX_BYTES_PER_POLL:
                break
        return bytes(text)

    def _open(self) -> int:
        file = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        if self._caught_up and not stat.S_ISFIFO(os.fstat(file).st_mode):
            os.lseek(file, 0, os.SEEK_END)  # What lies before was counted the first time.
        self.problem = None
        return file

    def _close_until_retry(self, problem: str) -> None:
        if problem != self.problem:
            _log.info("cannot read %s (%s), so only NVML reports XIDs", self._path, problem)
        self.close()
        self.problem = problem
        self._open_at = time.monotonic() + _REOPEN_AFTER
