"""Parses /proc/PID/stat, for both the probe and the exporter."""

from __future__ import annotations

from typing import NamedTuple

_PF_KTHREAD = 0x00200000


class ProcessStat(NamedTuple):
    name: str
    state: str  # One letter, as `ps` shows it.
    parent: int
    kernel_thread: bool
    start_ticks: int  # Clock ticks since boot. With the pid, they name one process for ever.
    exit_code: int  # As waitpid gives it. It is also 0 where the kernel does not tell the reader.
    faults: int = 0  # Page faults, minor and major.
    cpu_ticks: int = 0
    children_ticks: int = 0  # The CPU time of the children that it has waited for.

    @property
    def has_ended(self) -> bool:
        return self.state in ("Z", "X")


def parse_stat(data: bytes) -> ProcessStat | None:
    """Returns None if the data is not a stat line."""
    # The name is the process's own choice, and may hold spaces and brackets.
    head, _, tail = data.rpartition(b")")
    fields = tail.split()  # The field that proc(5) numbers 3 is the first.
    try:
        return ProcessStat(
            name=head.partition(b"(")[2].decode(errors="replace"),
            state=fields[0].decode(),
            parent=int(fields[1]),
            kernel_thread=bool(int(fields[6]) & _PF_KTHREAD),
            start_ticks=int(fields[19]),
            exit_code=int(fields[49]) if len(fields) > 49 else 0,
            faults=int(fields[7]) + int(fields[9]),
            cpu_ticks=int(fields[11]) + int(fields[12]),
            children_ticks=int(fields[13]) + int(fields[14]),
        )
    except (IndexError, ValueError):
        return None
