"""Decides whose word on a GPU's free memory counts. Any user can write a page that names a GPU."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuvitals.devices.model import CudaMemory, Device


class Claim(NamedTuple):
    uuid: str
    memory: CudaMemory
    pid: int | None  # From the kernel.
    uid: int


def newest_trusted(
    claims: Iterable[Claim], devices: Sequence[Device], procfs: str
) -> dict[str, CudaMemory]:
    """The newest reading of each GPU, by UUID, from a process that is known to be on it."""
    by_uuid = {device.uuid: device for device in devices}
    return {
        claim.uuid: claim.memory
        for claim in sorted(claims, key=lambda claim: claim.memory.read_at)
        if claim.uuid in by_uuid and _is_trusted(claim, by_uuid[claim.uuid], procfs)
    }


def _is_trusted(claim: Claim, device: Device, procfs: str) -> bool:
    total = device.readings.get("nvml_total_bytes")
    if total is not None and claim.memory.total_bytes > total:
        return False
    if any(process.pid == claim.pid for process in device.processes or ()):
        return True
    return claim.uid == os.geteuid() and not _pids_can_be_matched(device, procfs)


def _pids_can_be_matched(device: Device, procfs: str) -> bool:
    """In some containers the driver lists no processes, or lists them by the host's pids."""
    if device.processes is None:
        return False
    return not device.processes or any(
        os.path.exists(f"{procfs}/{process.pid}") for process in device.processes
    )
