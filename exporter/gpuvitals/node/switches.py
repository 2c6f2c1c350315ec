"""Judges NVSwitches by the errors (SXids) that their driver logs."""

import time
from collections.abc import Iterator

from gpuvitals.host.hardware_log import HardwareLog
from gpuvitals.node.memory import NodeMemory
from gpuvitals.node.model import FAILED, LinkEvent, NodeFault

_REMEDY = "Reset all GPUs and NVSwitches and reload the driver, or reboot the node."


def switch_faults(log: HardwareLog, memory: NodeMemory) -> Iterator[NodeFault]:
    """A fatal error holds until the driver has started the switch afresh, or the node reboots.

    Others are only counted: NVIDIA calls them informational, and a job's stray access raises some.
    """
    fatal = memory.switch_errors
    fatal.update({(e.pci_bus_id, e.code): e for e in log.switch_errors.values() if e.fatal})
    for key, error in list(fatal.items()):
        if log.switch_started_at.get(error.pci_bus_id, 0.0) > error.seen_at:
            del fatal[key]
    first_of_each = {error.pci_bus_id: error for error in reversed(fatal.values())}
    for address, error in sorted(first_of_each.items()):
        detail = f"The NVSwitch at {address} had fatal SXid {error.code}. {_REMEDY}"
        yield NodeFault("nvswitch_fatal", FAILED, address, detail)


def switch_events(log: HardwareLog, now: float) -> Iterator[LinkEvent]:
    for error in log.switch_errors.values():
        at = now - max(time.time() - error.seen_at, 0.0)
        kind, what = ("down", "had fatal") if error.fatal else ("retries", "logged")
        name = f"the NVSwitch at {error.pci_bus_id}"
        yield LinkEvent(kind, name, f"{what} SXid {error.code}", at, at, error.count)
