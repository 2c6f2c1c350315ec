"""Reads the files of a process, which may end or turn private at any moment."""

from gpuvitals.probe.formats.proc_stat import ProcessStat, parse_stat
from gpuvitals.util.files import read_file

__all__ = ["ProcessStat", "process_file", "process_stat"]


def process_file(pid: int | None, name: str, procfs: str = "/proc", limit: int = 16_384) -> bytes:
    """A file in the process's folder. It is empty if the process is unknown, gone or private."""
    try:
        return b"" if pid is None else read_file(f"{procfs}/{pid}/{name}", limit)
    except OSError:
        return b""


def process_stat(pid: int | None, procfs: str = "/proc") -> ProcessStat | None:
    return parse_stat(process_file(pid, "stat", procfs, 2048))
