"""Keeps the C library from holding on to the memory of large scrapes."""

from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BYTES = 256 << 10


@cache
def return_large_blocks() -> None:
    """Once glibc has freed a block of megabytes, it keeps such blocks, in each thread's own heap.

    Setting its thresholds stops that. Another C library may lack the call, and the habit.
    """
    import ctypes  # It is large, and only a node with many ranks comes here.

    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, _LARGE_BYTES)
        set_option(_M_TRIM_THRESHOLD, 2 * _LARGE_BYTES)
