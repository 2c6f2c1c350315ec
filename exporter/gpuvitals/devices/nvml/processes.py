"""Reads the processes on one GPU."""

from collections.abc import Sequence
from typing import Any

from gpuvitals.devices.nvml.calls import CallError, Nvml
from gpuvitals.devices.nvml.schedule import Cadence

_PID_LIMIT = 2**22
_MEMORY_LIMIT = 2**44
_OTHER_LISTS_EVERY = 10  # Samples, or seconds if that is sooner.
_NO_INSTANCE = 0xFFFFFFFF


class ScrambledListError(Exception):
    """The records make no sense: the driver and the bindings disagree about their size."""


Listing = tuple[dict[int, int | None], dict[int, int]]  # Memory and MIG instance, by pid.


class ProcessLister:
    """Lists compute processes in every sample, and graphics and MPS ones only when it may pay.

    Those two lists are empty on most GPUs. A process takes memory as it starts, so they are read
    again as soon as the memory changes that the compute processes do not account for.
    Both methods raise CallError or ScrambledListError.
    """

    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._cadence = Cadence(_OTHER_LISTS_EVERY)
        self._unaccounted: float | None = None  # As of when the other lists were last empty.

    def of_board(self, handle: object, used_bytes: float | None) -> Listing:
        records = _listing(self._nvml, handle, "Compute")
        listed = sum(record.usedGpuMemory or 0 for record in records)
        unaccounted = None if used_bytes is None else used_bytes - listed
        if self._cadence.due() or unaccounted is None or unaccounted != self._unaccounted:
            self._unaccounted = None
            others = _other_listings(self._nvml, handle)
            records += others
            self._unaccounted = None if others else unaccounted
        return _by_pid(records)

    def of_instances(self, handles: Sequence[object]) -> Listing:
        records = []
        for handle in handles:
            records += _listing(self._nvml, handle, "Compute") + _other_listings(self._nvml, handle)
        return _by_pid(records)


def _by_pid(records: Sequence[Any]) -> Listing:
    # A process that both computes and draws is in two lists with the same memory, whereas a
    # process in two MIG instances has memory in each.
    distinct = {(r.pid, r.gpuInstanceId, r.computeInstanceId): r.usedGpuMemory for r in records}
    memory: dict[int, int | None] = {}
    instances = {}
    for (pid, instance, _), used in distinct.items():
        if not 0 < pid <= _PID_LIMIT or (used or 0) > _MEMORY_LIMIT:
            raise ScrambledListError
        memory[pid] = memory.get(pid) if used is None else used + (memory.get(pid) or 0)
        if instance != _NO_INSTANCE:
            instances[pid] = instance
    return memory, instances


def _other_listings(nvml: Nvml, handle: object) -> list[Any]:
    records = []
    for kind in ("Graphics", "MPSCompute"):
        try:
            records += _listing(nvml, handle, kind)
        except CallError as error:
            if not error.lasting:
                raise
    return records


def _listing(nvml: Nvml, handle: object, kind: str) -> list[Any]:
    try:
        return list(nvml.call(f"nvmlDeviceGet{kind}RunningProcesses_v3", handle))
    except CallError as error:
        if not error.lasting:
            raise
    return list(nvml.call(f"nvmlDeviceGet{kind}RunningProcesses_v2", handle))
