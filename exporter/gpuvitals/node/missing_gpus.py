"""Finds GPUs that the node should have and NVML does not list."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuvitals.devices.model import Device, Driver
from gpuvitals.host.hardware_log import FELL_OFF_BUS, DeadGpu
from gpuvitals.host.pci import GPU
from gpuvitals.host.scanner import HostScan
from gpuvitals.node.model import FAILED, RECENT_SECONDS, NodeFault

_OFF_THE_BUS_XID = 79
_REMEDY = "Reboot the node, and reseat or replace the GPU if it stays away."


class GpuCount(NamedTuple):
    expected: int
    found: int
    faults: list[NodeFault]


def kernel_gpus(scan: HostScan) -> set[str]:
    """The GPUs that are meant for the NVIDIA driver, and not for a guest or another driver.

    One with no driver at all counts if it is of the same model as one that has it, or if none has.
    Otherwise it is likely an old card for the console, which the driver does not support.
    """
    gpus = [device for device in scan.pci.values() if device.kind == GPU]
    models = {gpu.model for gpu in gpus if gpu.driver == "nvidia"}
    unbound = (g for g in gpus if not g.driver and (g.model in models or not models))
    bound = (gpu for gpu in gpus if gpu.driver == "nvidia")
    return {*scan.driver_gpus, *(gpu.pci_bus_id for gpu in (*bound, *unbound))}


def count_gpus(
    driver: Driver,
    devices: Sequence[Device],
    scan: HostScan,
    logged: Mapping[str, DeadGpu],
    expected: int | None,
) -> GpuCount:
    """Call it only while NVML works. A GPU that it listed once is among `devices`, down or not."""
    listed = kernel_gpus(scan)
    named = {device.pci_bus_id for device in devices}
    dead = {address: entry.what for address, entry in logged.items()}
    for address, xids in driver.stray_xids.items():
        if address and any(xid.code == _OFF_THE_BUS_XID for xid in xids):
            dead[address] = FELL_OFF_BUS
    given_away = {a for a, each in scan.pci.items() if each.driver not in ("", "nvidia")}
    absent = (listed | dead.keys()) - named - given_away
    if absent and _some_are_hidden(driver, devices, scan):
        # Those that we may not open are someone else's, and only the kernel can call them dead.
        absent = {address for address in absent if _known_dead(address, scan, dead, logged)}
    # A GPU that has never answered has no address. It is one of these, and is already failed.
    missing = max(len(absent) - sum(not device.pci_bus_id for device in devices), 0)
    found = len(devices)
    expected = found + missing if expected is None else expected
    if found >= expected:
        return GpuCount(expected, found, [])
    tally = f"{found} of {expected} GPUs found"
    faults = [
        NodeFault("gpu_missing", FAILED, address, f"{tally}: {address} {what}. {_REMEDY}")
        for address in sorted(absent)
        for what in [dead.get(address, "is on the PCI bus, but the driver cannot use it")]
    ]
    return GpuCount(expected, found, faults or [too_few(found, expected)])


def too_few(found: int, expected: int) -> NodeFault:
    return NodeFault("gpu_missing", FAILED, "", f"{found} of {expected} GPUs found. {_REMEDY}")


def _some_are_hidden(driver: Driver, devices: Sequence[Device], scan: HostScan) -> bool:
    """Whether a container or a job's cgroup keeps some of the driver's GPUs from this process."""
    bound = {address for address, each in scan.pci.items() if each.driver == "nvidia"}
    confined = scan.usable_gpus is not None and scan.usable_gpus < len({*bound, *scan.driver_gpus})
    return confined or driver.gpu_count > len(devices)


def _known_dead(
    address: str, scan: HostScan, dead: Mapping[str, str], logged: Mapping[str, DeadGpu]
) -> bool:
    if dead.get(address) == FELL_OFF_BUS or (address in scan.pci and not scan.pci[address].driver):
        return True
    # A start that failed may have worked at the next try, which leaves no line in the log.
    return address in logged and time.time() - logged[address].seen_at < RECENT_SECONDS
