"""Judges PCIe links: errors, and fewer lanes or a lower speed than both ends can do."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuvitals.devices.model import Device
from gpuvitals.host.pci import BRIDGE, GPU, NIC, PciDevice, PciLink
from gpuvitals.node.model import DEGRADED, FAILED, RECENT_SECONDS, LinkEvent, NodeFault
from gpuvitals.node.rises import Rises

_BUSY_PERCENT = 10
_AWAKE_STATE = 2  # In a higher P-state the GPU saves power, and may slow or narrow its link.
_CORRECTABLE_PER_MINUTE = 60
_REMEDY = "Check the slot and riser."
_KINDS = {NIC: "the network adapter", BRIDGE: "the PCIe bridge", GPU: "the GPU"}


class PcieFinding(NamedTuple):
    fault: NodeFault | None
    event: LinkEvent | None
    gpus: tuple[str, ...]  # The PCI bus ids of the GPUs behind the link.
    serves_network: bool  # Whether an RDMA adapter is behind it.


class _Shortfall:
    """A link's size against its best. A shortfall counts once it has lasted for `patience`.

    It then holds until the link is seen at its best, since an idle GPU proves nothing either way.
    """

    def __init__(self) -> None:
        self.since: float | None = None
        self.confirmed: tuple[int, int] | None = None
        self.was_whole = False

    def observe(
        self, value: float | None, best: float | None, counts: bool, now: float, patience: float
    ) -> None:
        if value and best and value >= best:
            self.since, self.confirmed, self.was_whole = None, None, True
        elif value and best and counts:
            self.since = now if self.since is None else self.since
            if now - self.since >= patience:
                self.confirmed = int(value), int(best)
        elif not self.confirmed:
            self.since = None


class PcieWatch:
    """`patience` must outlast the time between two readings of a GPU's link."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._shortfalls: defaultdict[tuple[str, str], _Shortfall] = defaultdict(_Shortfall)
        self._errors: defaultdict[tuple[str, str], Rises] = defaultdict(Rises)
        self._noisy_at: dict[str, float] = {}
        self.suspect = False

    def update(
        self,
        pci: Mapping[str, PciDevice],
        devices: Sequence[Device],
        names: Mapping[str, str],
        now: float,
    ) -> list[PcieFinding]:
        """`names` has what users call the device at a PCI bus id, such as "GPU 3" or "mlx5_0"."""
        self.suspect = False
        gpus = {device.pci_bus_id: device for device in devices if device.pci_bus_id}
        found = []
        for address in dict.fromkeys((*gpus, *pci)):
            place = pci.get(address) or PciDevice(address, GPU)
            if "vfio" in place.driver or not (address in gpus or place.model):
                continue
            name = names.get(address) or f"{_KINDS.get(place.kind, 'the NVSwitch')} at {address}"
            self._observe_link(place, gpus.get(address), now)
            pairs = [*self._from_link(address, name), *self._from_errors(place, name, now)]
            if pairs:
                behind = [place, *(each for each in pci.values() if address in each.bridges)]
                concerned = tuple(each.pci_bus_id for each in behind if each.pci_bus_id in gpus)
                network = any(each.kind == NIC for each in behind)
                found += [PcieFinding(*pair, concerned, network) for pair in pairs]
        return found

    def _observe_link(self, place: PciDevice, gpu: Device | None, now: float) -> None:
        link = place.link
        if gpu:
            sizes = _gpu_link(gpu, link)
        elif place.kind == GPU or link == PciLink():
            return  # Without NVML nobody knows whether the GPU is idle.
        else:  # A switch on a GPU's own board slows its link when the GPU rests.
            sizes = {
                "width": (link.width, link.best_width, True),
                "generation": (link.generation, link.best_generation, place.kind == NIC),
            }
        for size, (value, best, counts) in sizes.items():
            shortfall = self._shortfalls[place.pci_bus_id, size]
            shortfall.observe(value, best, counts, now, self._patience)
            self.suspect |= shortfall.since is not None and not shortfall.confirmed

    def _from_link(self, address: str, name: str) -> Iterator[tuple[NodeFault, LinkEvent]]:
        for size, code, text in (
            ("width", "pcie_narrow", "runs on {} of {} lanes"),
            ("generation", "pcie_slow", "runs at Gen{}, where both ends can do Gen{}"),
        ):
            shortfall = self._shortfalls.get((address, size))
            if shortfall and shortfall.confirmed:
                what = text.format(*shortfall.confirmed)
                began_at = shortfall.since if shortfall.was_whole else None
                yield (
                    NodeFault(code, DEGRADED, name, f"The PCIe link of {name} {what}. {_REMEDY}"),
                    LinkEvent("slow", f"the PCIe link of {name}", what, began_at),
                )

    def _from_errors(
        self, place: PciDevice, name: str, now: float
    ) -> Iterator[tuple[NodeFault | None, LinkEvent | None]]:
        address, link = place.pci_bus_id, f"the PCIe link of {name}"
        for severity, count in place.errors.items():
            rises = self._errors[address, severity]
            rose = rises.observe(count, now)
            if not count and not rises.total:
                continue
            state, recent = None, rises.within(RECENT_SECONDS, now)
            text = f"{recent} {severity} errors in 15 minutes"
            if severity == "fatal":
                state = FAILED if recent else DEGRADED
                text = text if recent else f"{count} fatal errors since boot"
            elif severity == "nonfatal":  # Many sound machines count a few while they boot.
                state = DEGRADED if recent else None
            else:
                if rose and rises.within(60, now) > _CORRECTABLE_PER_MINUTE:
                    self._noisy_at[address] = now
                noisy = now - self._noisy_at.get(address, now - RECENT_SECONDS) < RECENT_SECONDS
                state = DEGRADED if noisy else None
            detail = f"The PCIe link of {name} had {text}. {_REMEDY}"
            what = f"counted {rises.burst} {severity} errors"
            kind = "down" if severity == "fatal" else "errors"
            event = LinkEvent(kind, link, what, rises.burst_began_at, rises.last_at, rises.burst)
            yield (
                NodeFault("pcie_errors", state, name, detail) if state else None,
                event if rises.total else None,
            )


def _gpu_link(gpu: Device, link: PciLink) -> dict[str, tuple[float | None, float | None, bool]]:
    """For each size: its value, its best, and whether the GPU's state lets a shortfall count."""
    readings = gpu.readings
    awake = bool(readings) and readings.get("performance_state", 0) <= _AWAKE_STATE
    utilization = readings.get("gpu_utilization_pct")  # In MIG mode there is none.
    busy = bool(gpu.processes) if utilization is None else utilization >= _BUSY_PERCENT
    # NVML's highest generation takes the slot into account, and its highest width does not.
    generations = (readings.get("pcie_link_max_generation"), link.best_generation)
    best = min(filter(None, generations), default=None)
    return {
        "width": (readings.get("pcie_link_width", link.width), link.best_width, awake),
        "generation": (readings.get("pcie_link_generation", link.generation), best, awake and busy),
    }
