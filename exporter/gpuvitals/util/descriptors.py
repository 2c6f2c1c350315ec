"""Divides the process's file descriptors, so that neither clients nor jobs can take them all."""

import resource

_RESERVED = 64  # For the driver's children, the kernel log, reports and short reads.
_ENOUGH = 16384


def raise_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _ENOUGH)), hard))


def affordable(wanted: int, descriptors_each: int) -> int:
    """How many of something fit into half of the descriptors that are not reserved."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(wanted, max((soft - _RESERVED) // 2 // descriptors_each, 1))
