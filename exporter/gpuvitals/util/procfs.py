"""Reads the files of a process, which may end or turn private at any moment."""

from gpuvitals.probe.formats.proc_stat import ProcessStat, parse_stat
from gpuvitals.util.files import link_target, read_file

__all__ = [
    "INITIAL_PID_NAMESPACE",
    "ProcessStat",
    "own_pid_namespace",
    "process_file",
    "process_stat",
]

INITIAL_PID_NAMESPACE = "pid:[4026531836]"  # A constant of the kernel.


def own_pid_namespace(procfs: str) -> str:
    """It is empty if this procfs does not show this process."""
    return link_target(f"{procfs}/self/ns/pid")


def process_file(pid: int | None, name: str, procfs: str = "/proc", limit: int = 16_384) -> bytes:
    """A file in the process's folder. It is empty if the process is unknown, gone or private."""
    try:
        return b"" if pid is None else read_file(f"{procfs}/{pid}/{name}", limit)
    except OSError:
        return b""


def process_stat(pid: int | None, procfs: str = "/proc") -> ProcessStat | None:
    return parse_stat(process_file(pid, "stat", procfs, 2048))
