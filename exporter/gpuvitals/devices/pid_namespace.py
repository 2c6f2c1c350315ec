"""Outside the host's pid namespace, the open kernel module leaves out the others' processes."""

from msgspec.structs import replace

from gpuvitals.devices.model import Device
from gpuvitals.devices.nvml.messages import PID_NAMESPACE, PROCESSES

_IDLE_BYTES = 64 * 2**20  # No CUDA context is smaller.


def without_blind_listing(device: Device) -> Device:
    """Takes an empty list of processes away from a GPU that is plainly in use."""
    if device.processes != ():
        return device
    idle_bytes: float = _IDLE_BYTES
    parts = [instance.readings for instance in device.instances] or [device.readings]
    if not device.instances and "nvml_reserved_bytes" not in device.readings:
        # The old call counts the driver's share as used.
        idle_bytes += device.readings.get("nvml_total_bytes", 0) / 100
    holds_memory = any(part.get("nvml_used_bytes", 0) > idle_bytes for part in parts)
    if not (holds_memory or device.readings.get("gpu_utilization_pct")):
        return device
    return replace(device, processes=None, absent={**device.absent, PROCESSES: PID_NAMESPACE})
