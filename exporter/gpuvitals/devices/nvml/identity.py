"""Reads the identity of a board."""

import re
from collections.abc import Iterator

from gpuvitals.devices.nvml.calls import Nvml
from gpuvitals.devices.nvml.messages import GpuIdentity
from gpuvitals.util.text import printable

# By their number in NVML's nvmlBrandType_t.
_BRANDS = dict(
    enumerate(
        [
            "Unknown",
            "Quadro",
            "Tesla",
            "NVS",
            "Grid",
            "GeForce",
            "Titan",
            "NVIDIA Virtual Applications",
            "NVIDIA Virtual PC",
            "NVIDIA Virtual Compute Server",
            "NVIDIA RTX Virtual Workstation",
            "NVIDIA Cloud Gaming",
            "Quadro RTX",
            "NVIDIA RTX",
            "NVIDIA",
            "GeForce RTX",
            "Titan RTX",
        ]
    )
)
_BARE_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def read_uuid(nvml: Nvml, handle: object) -> str:
    """Jetson's driver leaves out the `GPU-` under which CUDA and the jobs name the same GPU."""
    uuid = printable(nvml.call("nvmlDeviceGetUUID", handle))
    return f"GPU-{uuid}" if _BARE_UUID.fullmatch(uuid) else uuid


def describe_board(nvml: Nvml, handle: object) -> Iterator[GpuIdentity]:
    """Yields the labels first, and then the details, whose calls are likelier to hang."""
    labels = GpuIdentity()
    if (name := nvml.optional("nvmlDeviceGetName", handle)) is not None:
        labels["name"] = printable(name)
    if (pci := nvml.optional("nvmlDeviceGetPciInfo", handle)) is not None:
        labels["pci_bus_id"] = f"{pci.domain:08X}:{pci.bus:02X}:{pci.device:02X}.0"
    if (minor := nvml.optional("nvmlDeviceGetMinorNumber", handle)) is not None:
        labels["minor"] = minor
    yield labels
    yield GpuIdentity(
        serial=printable(nvml.optional("nvmlDeviceGetSerial", handle) or ""),
        vbios=printable(nvml.optional("nvmlDeviceGetVbiosVersion", handle) or ""),
        brand=_BRANDS.get(nvml.optional("nvmlDeviceGetBrand", handle), ""),
    )
