"""When the driver last started a GPU, which the kernel log does not say.

The driver requests a GPU's interrupts each time that it starts the GPU, as after a reset, and the
kernel makes a new thread for each of them. That thread's age is thus the age of the start.
"""

import os
import time

from gpuvitals.util.files import listing
from gpuvitals.util.procfs import process_file, process_stat


def seconds_since_start(pci_bus_id: str, sysfs: str, procfs: str) -> float | None:
    """Returns None if the GPU is stopped, or kernel threads are hidden, as in most containers."""
    domain, _, rest = pci_bus_id.lower().partition(":")
    folder = f"{sysfs}/bus/pci/devices/{domain.lstrip('0').zfill(4)}:{rest}/msi_irqs"
    names = tuple(os.fsencode(f"irq/{number}-") for number in listing(folder))
    pids = [int(name) for name in listing(procfs) if name.isdecimal()] if names else []
    stats = (
        process_stat(pid, procfs)
        for pid in pids
        if process_file(pid, "comm", procfs, 64).startswith(names)
    )
    # Any process can take such a name, but only the kernel's own have this flag.
    starts = [stat.start_ticks for stat in stats if stat and stat.kernel_thread]
    if not starts:
        return None
    return time.clock_gettime(time.CLOCK_BOOTTIME) - min(starts) / os.sysconf("SC_CLK_TCK")
