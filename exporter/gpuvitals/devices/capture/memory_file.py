"""A file in memory that every worker can open: it needs no writable folder and leaves no trace."""

import os

from gpuvitals.util.syscalls import memfd_create

_VARIABLE = "_GPUVITALS_CAPTURE_FILE"


class MemoryFile:
    def __init__(self, content: bytes = b"") -> None:
        self._file = os.fdopen(memfd_create("gpuvitals-capture"), "r+b")
        self._file.write(content)
        self._file.flush()
        self.path = f"/proc/{os.readlink('/proc/self')}/fd/{self._file.fileno()}"
        self.worker_env = {_VARIABLE: self.path}

    def read(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    def close(self) -> None:
        self._file.close()


def open_memory_file(flags: int) -> int:
    """Opens, in a worker, the file that `worker_env` names."""
    return os.open(os.environ[_VARIABLE], flags)
