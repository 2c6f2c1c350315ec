"""The file behind a page: creates it, reserves its space and maps it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import mmap
import os

from . import page_space
from .descriptors import above_standard_streams
from .formats import layout

own_files: set[tuple[int, int]] = set()  # The device and inode of this process's open pages.
os.register_at_fork(after_in_child=own_files.clear)


class PageFile:
    """A mapped file that appears under its name only once `publish` is called.

    The process holds a POSIX lock on it, so the kernel can tell a reader who writes it and
    whether they still live. A process loses that lock when it closes any descriptor of the file.
    So it also holds a BSD lock, which lasts as long as the mapping and keeps other probes from
    clearing the page.
    """

    def __init__(self, folder: str, name: str, size: int, reserved: int) -> None:
        """Only the first `reserved` bytes may be written at once. The rest need `reserve`."""
        self.path = os.path.join(folder, name)
        self._folder = os.path.abspath(folder)
        self._temporary_path = self.path + page_space.DRAFT_SUFFIX
        with above_standard_streams:  # mmap opens a descriptor too.
            # This comes first, since a full file system may have no inode left.
            page_space.clear_ended(self._folder, own_files)
            self._descriptor = _create(folder, self._temporary_path)
            self._file_id = _file_id(self._descriptor)
            own_files.add(self._file_id)
            try:
                for lock in (fcntl.lockf, fcntl.flock):
                    with contextlib.suppress(OSError):  # Some network file systems have no locks.
                        lock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.ftruncate(self._descriptor, size)
                self._allocate(0, reserved)
                self._require_room(0)  # Ranks that start together have all seen the same room.
                self.memory = mmap.mmap(self._descriptor, size)
            except BaseException:
                self.discard()
                raise

    def reserve(self, start: int, length: int) -> bool:
        """Makes a range of bytes safe to write, and says whether there was room for it."""
        try:
            with above_standard_streams:
                self._allocate(start, length)
        except OSError:
            return False
        return True

    def descriptor_at_end(self) -> int:
        os.lseek(self._descriptor, 0, os.SEEK_END)
        return self._descriptor

    def publish(self) -> None:
        os.rename(self._temporary_path, self.path)

    def discard(self) -> None:
        """Removes a file that was never published."""
        os.unlink(self._temporary_path)
        self.close()

    def close(self) -> None:
        """Releases the locks, as the process's death would. The file stays for the reader."""
        if self.has_descriptor():
            if self._file_id in own_files:  # A forked child shares its parent's BSD lock.
                with contextlib.suppress(OSError):
                    fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)
        self._descriptor = -1
        own_files.discard(self._file_id)

    def _allocate(self, start: int, length: int) -> None:
        """A store to a hole in a full tmpfs would kill the job with SIGBUS."""
        if self.has_descriptor():
            self._require_room(length)
        if not self.has_descriptor():  # Making room takes time, so this is asked again.
            raise OSError(errno.EBADF, "the job has closed the page's descriptor")
        os.posix_fallocate(self._descriptor, start, length)

    def _require_room(self, wanted: int) -> None:
        if missing := page_space.shortfall(self._descriptor, self._folder, wanted):
            page_space.clear_ended(self._folder, own_files, at_least=missing)
            if page_space.shortfall(self._descriptor, self._folder, wanted):
                raise OSError(errno.ENOSPC, f"No space left to spare in {self._folder}")

    def has_descriptor(self) -> bool:
        """The job may have closed it, and been given the same number for a file of its own."""
        try:
            return _file_id(self._descriptor) == self._file_id
        except OSError:
            return False


def _file_id(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def _create(folder: str, path: str) -> int:
    if not os.path.isdir(folder):
        os.makedirs(folder, exist_ok=True)
        with contextlib.suppress(OSError):  # An exporter that is not root must get in.
            os.chmod(folder, os.stat(folder).st_mode & 0o777 | 0o055)
    is_default = folder == layout.page_folder({})
    if is_default and (os.path.islink(folder) or os.stat(folder).st_uid != os.geteuid()):
        raise PermissionError(f"{folder} belongs to another user")
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW, 0o644)
    os.fchmod(descriptor, 0o644)  # Whatever the umask.
    return descriptor
