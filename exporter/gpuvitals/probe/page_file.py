"""The file behind a page: creates it, reserves its space and maps it."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os

from . import layout


class PageFile:
    """A mapped file that appears under its name only once `publish` is called.

    The process holds a POSIX lock on it, so the kernel can tell a reader who writes it and
    whether they still live.
    """

    def __init__(self, folder: str, name: str, size: int, reserved: int) -> None:
        """Only the first `reserved` bytes may be written at once. The rest need `reserve`."""
        self.path = os.path.join(folder, name)
        self._temporary_path = self.path + ".new"
        self._descriptor = _create(folder, self._temporary_path)
        try:
            os.ftruncate(self._descriptor, size)
            # A store to a sparse file on a full tmpfs would kill the job with SIGBUS.
            os.posix_fallocate(self._descriptor, 0, reserved)
            self.memory = mmap.mmap(self._descriptor, size)
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BaseException:
            self.discard()
            raise

    def reserve(self, start: int, length: int) -> bool:
        """Makes a range of bytes safe to write, and says whether there was room for it."""
        try:
            os.posix_fallocate(self._descriptor, start, length)
        except OSError:
            return False
        return True

    def publish(self) -> None:
        os.rename(self._temporary_path, self.path)

    def discard(self) -> None:
        """Removes a file that was never published."""
        os.close(self._descriptor)
        os.unlink(self._temporary_path)

    def close(self) -> None:
        """Releases the lock, as the process's death would. The file stays for the reader."""
        os.close(self._descriptor)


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
