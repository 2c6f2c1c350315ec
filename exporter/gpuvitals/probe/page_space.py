"""Limits the space that pages take, and clears this user's ended ones.

Pages share /dev/shm with the job's DataLoader, and Docker gives it only 64 MB. An exporter may
be absent, or not allowed to delete another user's files, so each new probe clears up after
earlier ones. It never reads a page, and so treats every page version alike.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import time
from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from .formats import layout
from .formats.proc_stat import parse_stat

DRAFT_SUFFIX = ".new"

_FREE_PER_PAGE_BYTE = 3  # So pages take at most a quarter of what would be free without them.
_PLENTY_BYTES = 1 << 30
_KEEP_ENDED_SECONDS = 900.0
_MAX_ENDED_PAGES = 256
_MAX_ENDED_BYTES = 32 << 20
_MAX_ENDED_SHARE = 1 / 8
_TEMPORARY_SECONDS = 60.0  # A younger temporary file may belong to a rank that has yet to lock it.
_MAX_ENTRIES = 1024  # This bounds a job's start-up. The next job clears the rest.
_ENDED_MODE = 0o444
_NAME = re.compile(r"([0-9]+)-([0-9]+)-([0-9]+)\.page(\.new)?")


class _EndedPage(NamedTuple):
    noticed_at: float
    written_at: float
    size: int
    path: str


def shortfall(descriptor: int, folder: str, wanted: int) -> int:
    """How many bytes of pages must go before the file behind `descriptor` may take `wanted`."""
    space = os.fstatvfs(descriptor)
    total, free = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize - wanted
    is_unlimited = total == 0
    if is_unlimited or free >= min(_PLENTY_BYTES, _FREE_PER_PAGE_BYTE * (total - free)):
        return 0
    folders = _page_folders(folder)
    taken = wanted + sum(_size(status) for each in folders for _, status in _pages_in(each))
    # Clearing a byte helps on both sides: it is no longer taken, and it is free.
    return max(-((free - _FREE_PER_PAGE_BYTE * taken) // (_FREE_PER_PAGE_BYTE + 1)), 0)


def clear_ended(folder: str, own: Collection[tuple[int, int]], at_least: int = 0) -> None:
    """Removes the ended pages that are old or too many, and then more up to `at_least` bytes.

    `own` has the device and inode of this process's pages. They must not be opened, because
    closing any descriptor of a file releases the process's POSIX lock on it.
    """
    with contextlib.suppress(OSError):
        space = os.statvfs(folder)
        share = space.f_blocks * space.f_frsize * _MAX_ENDED_SHARE
        ended = sorted(_ended_pages(folder, own))
        excess = sum(page.size for page in ended) - min(share or _MAX_ENDED_BYTES, _MAX_ENDED_BYTES)
        excess, too_many = max(excess, at_least), len(ended) - _MAX_ENDED_PAGES
        expiry = time.time() - _KEEP_ENDED_SECONDS
        for page in ended:
            if excess <= 0 and too_many <= 0 and page.noticed_at > expiry:
                break
            with contextlib.suppress(OSError):  # Another rank was quicker.
                if _has_ended(page.path):
                    os.unlink(page.path)
            excess, too_many = excess - page.size, too_many - 1


def _ended_pages(folder: str, own: Collection[tuple[int, int]]) -> Iterator[_EndedPage]:
    """Stores through a mapping need not move a file's times, so these do not date a job's end.

    The first probe to find a page ended makes it read-only and sets its time instead.
    """
    now, user = time.time(), os.geteuid()
    for path, status in _pages_in(folder):
        if status.st_uid != user or (status.st_dev, status.st_ino) in own:
            continue
        noticed_at = status.st_mtime
        try:
            if path.endswith(DRAFT_SUFFIX):
                if now - status.st_mtime < _TEMPORARY_SECONDS or not _has_ended(path):
                    continue
                noticed_at = 0.0  # It is evidence of nothing.
            elif stat.S_IMODE(status.st_mode) != _ENDED_MODE:
                if not _has_ended(path):
                    continue
                _mark_ended(path)
                noticed_at = now
        except OSError:  # It went, or cannot be told from a live one.
            continue
        yield _EndedPage(noticed_at, status.st_mtime, _size(status), path)


def _has_ended(path: str) -> bool:
    """Raises OSError where that cannot be told, as on a file system without locks."""
    if _writer_runs_here(os.path.basename(path)):
        return False
    with _opened(path) as descriptor:
        try:
            # Shared locks, so that ranks which ask at the same time do not see each other.
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return False
    return True


def _writer_runs_here(name: str) -> bool:
    """Whether the process in a page's name lives in our pid namespace, with or without a lock."""
    namespace, pid, start_ticks = name.partition(".")[0].split("-")
    with contextlib.suppress(OSError):
        if int(namespace) == os.stat("/proc/self/ns/pid").st_ino:
            with open(f"/proc/{pid}/stat", "rb", 0) as file:
                process = parse_stat(file.read())
            if process is not None:
                return str(process.start_ticks) == start_ticks and not process.has_ended
    return False


def _mark_ended(path: str) -> None:
    with _opened(path) as descriptor:
        os.utime(descriptor)  # This comes first, or another rank could take it for long ended.
        os.fchmod(descriptor, _ENDED_MODE)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _page_folders(folder: str) -> set[str]:
    """This folder and, if it is a default one, those of the other users."""
    parent, name = os.path.split(folder)
    prefix = layout.DEFAULT_FOLDER_PREFIX
    siblings = _entries(parent) if name.startswith(prefix) else []
    return {folder} | {e.path for e in siblings if e.name.startswith(prefix) and not e.is_symlink()}


def _pages_in(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    for entry in _entries(folder):
        if _NAME.fullmatch(entry.name):
            with contextlib.suppress(OSError):
                status = entry.stat(follow_symlinks=False)
                if stat.S_ISREG(status.st_mode):
                    yield entry.path, status


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(islice(entries, _MAX_ENTRIES))
    except OSError:
        return []


def _size(status: os.stat_result) -> int:
    return status.st_blocks * 512
