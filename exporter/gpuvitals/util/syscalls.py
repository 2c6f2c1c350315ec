"""System calls that `os` lacks in a Python built for an old C library, as conda's is."""

import errno
import os

_MFD_CLOEXEC = 1
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279, "ppc64le": 360}
_SYS_PIDFD_OPEN = 434  # The same on all three.


def memfd_create(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    if not (number := _SYS_MEMFD_CREATE.get(os.uname().machine)):
        raise OSError(errno.ENOSYS, "this Python lacks memfd_create")
    return _syscall(number, name.encode(), _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    if hasattr(os, "pidfd_open"):
        return os.pidfd_open(pid)
    return _syscall(_SYS_PIDFD_OPEN, pid, 0)


def _syscall(*args: int | bytes) -> int:
    import ctypes

    result = int(ctypes.CDLL(None, use_errno=True).syscall(*args))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
