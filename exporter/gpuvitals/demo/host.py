"""The simulated node's PCI bus, and an InfiniBand port beside each GPU. One has a bad cable."""

import time

from gpuvitals.demo.node import GPUS, IDLE_GPU, MIG_GPU, simulated_bus_id
from gpuvitals.host.hardware_log import HardwareLog
from gpuvitals.host.pci import GPU, NIC, SEVERITIES, PciDevice, PciLink
from gpuvitals.host.rdma import RdmaCounts, RdmaPort
from gpuvitals.host.rdma_counters import COUNTERS, ERROR
from gpuvitals.host.scanner import HostScan

BAD_PORT = IDLE_GPU  # No job uses it, so it does not change the simulated job's verdict.

_LINK = PciLink(16, 5, 16, 5)
_RATE = 50e9
_LINK_ERRORS = [each.name for each in COUNTERS if (each.folder, each.role) == ("counters", ERROR)]


class SimulatedHost:
    def __init__(self) -> None:
        self._started = time.monotonic()

    def scan(self) -> HostScan:
        age = time.monotonic() - self._started
        places = [_place(index, kind) for index in range(GPUS) for kind in (GPU, NIC)]
        ports = tuple(_port(index, age) for index in range(GPUS))
        return HostScan({place.pci_bus_id: place for place in places}, ports)

    def close(self) -> None:
        pass


def simulated_log() -> HardwareLog:
    """A kernel log with one harmless NVSwitch error."""
    log = HardwareLog()
    log.take([b"nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal, simulated"], False)
    return log


def _place(index: int, kind: str) -> PciDevice:
    return PciDevice(
        simulated_bus_id(index, 1 if kind == NIC else 0),
        kind,
        "simulated",
        "nvidia" if kind == GPU else "mlx5_core",
        bridges=(simulated_bus_id(index, -2),),
        numa_node=index * 2 // GPUS,
        link=_LINK,
        errors=dict.fromkeys(SEVERITIES, 0),
    )


def _port(index: int, age: float) -> RdmaPort:
    sent = 0 if index in (MIG_GPU, IDLE_GPU) else int(age * _RATE * (0.2 + 0.004 * index))
    counts = dict.fromkeys(_LINK_ERRORS, 0) | {
        "port_xmit_data": sent,
        "port_rcv_data": sent,
        "port_xmit_wait": sent // 2**20,
    }
    if index == BAD_PORT:
        counts["symbol_error"] = int(age * 9)
    return RdmaPort(
        f"mlx5_{index}",
        1,
        pci_bus_id=simulated_bus_id(index, 1),
        state="active",
        physical_state="linkup",
        bytes_per_second=_RATE,
        counts=RdmaCounts(counts),
    )
