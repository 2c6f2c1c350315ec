"""The kernel driver's own list of GPUs, which names one that NVML can no longer open."""

import os
from collections.abc import Mapping
from contextlib import suppress

from gpuvitals.devices.nvml.messages import GpuIdentity
from gpuvitals.util.text import printable


def identify_by_elimination(procfs: str, known: Mapping[int, GpuIdentity]) -> GpuIdentity | None:
    """Returns the GPU that the kernel lists and NVML has not named, if there is just one.

    Only folder names are read: the files in them call into the driver, and can hang with it.
    """
    with suppress(OSError, ValueError):
        listed = {_nvml_spelling(name) for name in os.listdir(f"{procfs}/driver/nvidia/gpus")}
        (bus_id,) = listed - {identity.get("pci_bus_id") for identity in known.values()}
        return GpuIdentity(uuid="", pci_bus_id=bus_id)
    return None


def _nvml_spelling(bus_id: str) -> str:
    domain, rest = bus_id.split(":", 1)
    return printable(f"{int(domain, 16):08X}:{rest.upper()}")
