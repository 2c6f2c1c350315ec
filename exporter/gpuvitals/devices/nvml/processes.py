"""Reads the processes on one GPU."""

from collections.abc import Sequence
from typing import Any

from gpuvitals.devices.nvml.calls import INSUFFICIENT_SIZE, CallError, Nvml

_PID_LIMIT = 2**22
_MEMORY_LIMIT = 2**44
_ATTEMPTS = 3
_NO_INSTANCE = 0xFFFFFFFF


class ScrambledListError(Exception):
    """The records make no sense: the driver and the bindings disagree about their size."""


def read_processes(
    nvml: Nvml, handles: Sequence[object]
) -> tuple[dict[int, int | None], dict[int, int]]:
    """Returns memory and MIG instance by pid. Raises CallError or ScrambledListError."""
    records = [record for handle in handles for record in _all_listings(nvml, handle)]
    # A process that both computes and draws is in two lists with the same memory, whereas a
    # process in two MIG instances has memory in each.
    distinct = {(r.pid, r.gpuInstanceId, r.computeInstanceId): r.usedGpuMemory for r in records}
    memory: dict[int, int | None] = {}
    for (pid, _, _), used in distinct.items():
        if not 0 < pid <= _PID_LIMIT or (used or 0) > _MEMORY_LIMIT:
            raise ScrambledListError
        memory[pid] = memory.get(pid) if used is None else used + (memory.get(pid) or 0)
    return memory, {pid: instance for pid, instance, _ in distinct if instance != _NO_INSTANCE}


def _all_listings(nvml: Nvml, handle: object) -> list[Any]:
    records = _listing(nvml, handle, "Compute")
    for kind in ("Graphics", "MPSCompute"):
        try:
            records += _listing(nvml, handle, kind)
        except CallError as error:
            if not error.lasting:
                raise
    return records


def _listing(nvml: Nvml, handle: object, kind: str) -> list[Any]:
    try:
        return _whole(nvml, f"nvmlDeviceGet{kind}RunningProcesses_v3", handle)
    except CallError as error:
        if not error.lasting:
            raise
    return _whole(nvml, f"nvmlDeviceGet{kind}RunningProcesses_v2", handle)


def _whole(nvml: Nvml, function: str, handle: object) -> list[Any]:
    """Asks again when the list grew between the bindings' two calls."""
    for _ in range(_ATTEMPTS):
        try:
            return list(nvml.call(function, handle))
        except CallError as error:
            if error.code != INSUFFICIENT_SIZE:
                raise
    raise CallError(INSUFFICIENT_SIZE)
