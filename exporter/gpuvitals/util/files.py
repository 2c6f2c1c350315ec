"""Reads files that others write, replace or remove at any moment."""

import os
import stat
from pathlib import Path

_CHUNK = 1 << 16  # A much larger buffer is mapped anew for each read, which takes longer.


def read_file(path: str, limit: int) -> bytes:
    """The first `limit` bytes of a regular file. Raises OSError for anything else."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY)
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"{path} is not a regular file")
        data, chunk = b"", max(status.st_size, _CHUNK)
        while len(data) < limit and (more := os.read(descriptor, min(limit - len(data), chunk))):
            data += more
        return data
    finally:
        os.close(descriptor)


def listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def link_target(link: str) -> str:
    try:
        return os.readlink(link)
    except OSError:
        return ""


class FileWatch:
    """Notices a change to a file or to those that it names. Start it before reading them."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._seen = {self.path: _fingerprint(self.path)}

    def follow(self, named: list[Path]) -> None:
        self._seen = {each: _fingerprint(each) for each in named} | {
            self.path: self._seen[self.path]
        }

    def changed(self) -> bool:
        before = self._seen
        now = {each: _fingerprint(each) for each in before}
        if now != before:
            self._seen = now
        return now != before


def _fingerprint(path: Path) -> object:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
