"""Reads the files of a process, which may end or turn private at any moment."""

import os
import stat

from gpuvitals.probe.formats.proc_stat import ProcessStat, parse_stat

__all__ = ["ProcessStat", "process_file", "process_stat", "read_file"]


def read_file(path: str, limit: int) -> bytes:
    """The first `limit` bytes of a regular file. Raises OSError for anything else."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError(f"{path} is not a regular file")
        data = b""
        while len(data) < limit and (more := os.read(descriptor, limit - len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


def process_file(pid: int | None, name: str, procfs: str = "/proc", limit: int = 16_384) -> bytes:
    """A file in the process's folder. It is empty if the process is unknown, gone or private."""
    try:
        return b"" if pid is None else read_file(f"{procfs}/{pid}/{name}", limit)
    except OSError:
        return b""


def process_stat(pid: int | None, procfs: str = "/proc") -> ProcessStat | None:
    return parse_stat(process_file(pid, "stat", procfs, 2048))
