"""What a process and all its descendants use."""

import time
from contextlib import suppress

import psutil


def total(pid, measure):
    root = psutil.Process(pid)
    amount = 0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            amount += measure(process)
    return amount


def pss_mebibytes(pid):
    return total(pid, lambda process: process.memory_full_info().pss) / 2**20


def cpu_seconds(pid):
    """Includes threads and children that have ended."""
    return total(pid, lambda process: own_cpu_seconds(process.pid) + sum(process.cpu_times()[2:4]))


def own_cpu_seconds(pid):
    """Without its children. /proc counts in steps of 10 ms, and this clock in nanoseconds."""
    try:
        return time.clock_gettime(~pid << 3 | 2)  # As clock_getcpuclockid makes it.
    except OSError:
        raise ProcessLookupError(pid) from None
