"""Judges PCIe links: errors, and fewer lanes or a lower speed than both ends can do."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple

from gpuvitals.devices.model import Device
from gpuvitals.host.pci import BRIDGE, GPU, NIC, PciDevice, PciLink
from gpuvitals.node.model import DEGRADED, FAILED, RECENT_SECONDS, LinkEvent, NodeFault
from gpuvitals.node.rises import Rises

_BUSY_PERCENT = 10
_AWAKE_STATE = 2  # In a higher P-state the GPU saves power, and may slow or narrow its link.
_CORRECTED_PER_MINUTE = 60
_REPLAYS = "replays"  # NVML counts these even where the kernel has no AER.
_LINK_KEYS = (
    *("pcie_replays", "pcie_link_width", "pcie_link_generation", "pcie_link_max_generation"),
    "performance_state",
)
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
        self._noisy_at: dict[tuple[str, str], float] = {}
        self.suspect = False
        self._sound: object = None  # What was last seen, if nothing was wrong with it.

    def update(
        self,
        pci: Mapping[str, PciDevice],
        devices: Sequence[Device],
        names: Mapping[str, str],
        now: float,
    ) -> list[PcieFinding]:
        """`names` has what users call the device at a PCI bus id, such as "GPU 3" or "mlx5_0"."""
        seen = pci, [_link_readings(device) for device in devices]
        if seen == self._sound:  # Links are read less often than GPUs are sampled.
            return []
        self.suspect = False
        gpus = {device.pci_bus_id: device for device in devices if device.pci_bus_id}
        found = []
        for address in dict.fromkeys((*gpus, *pci)):
            place = pci.get(address) or PciDevice(address, GPU)
            if "vfio" in place.driver or not (address in gpus or place.model):
                continue
            name = names.get(address) or f"{_KINDS.get(place.kind, 'the NVSwitch')} at {address}"
            gpu, counts = gpus.get(address), place.errors
            if gpu and "pcie_replays" in gpu.readings:
                counts = {**counts, _REPLAYS: int(gpu.readings["pcie_replays"])}
            self._observe_link(place, gpu, now)
            pairs = [
                *self._from_link(address, name),
                *self._from_errors(address, counts, name, now),
            ]
            if pairs:
                behind = [place, *(each for each in pci.values() if address in each.bridges)]
                concerned = tuple(each.pci_bus_id for each in behind if each.pci_bus_id in gpus)
                network = any(each.kind == NIC for each in behind)
                found += [PcieFinding(*pair, concerned, network) for pair in pairs]
        self._sound = None if found or self.suspect else seen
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
        self, address: str, counts: Mapping[str, int], name: str, now: float
    ) -> Iterator[tuple[NodeFault | None, LinkEvent | None]]:
        for kind, count in counts.items():
            rises = self._errors[address, kind]
            if rises.observe(count, now) and rises.within(60, now) > _CORRECTED_PER_MINUTE:
                self._noisy_at[address, kind] = now
            noun = kind if kind == _REPLAYS else f"{kind} errors"
            recent = rises.within(RECENT_SECONDS, now)
            noisy = recent and now - self._noisy_at.get((address, kind), -inf) < RECENT_SECONDS
            fault = event = None
            # Many sound machines count a few nonfatal errors while they boot.
            if noisy or (kind == "nonfatal" and recent) or (kind == "fatal" and count):
                state = FAILED if kind == "fatal" and recent else DEGRADED
                text = f"{recent} {noun} in 15 minutes" if recent else f"{count} {noun} since boot"
                detail = f"The PCIe link of {name} had {text}. {_REMEDY}"
                fault = NodeFault("pcie_errors", state, name, detail)
            if rises.total:
                link, what = f"the PCIe link of {name}", f"counted {rises.burst} {noun}"
                trouble = "down" if kind == "fatal" else "errors"
                event = LinkEvent(trouble, link, what, *rises.span, rises.burst)
            if fault or event:
                yield fault, event


def _is_busy(gpu: Device) -> bool:
    utilization = gpu.readings.get("gpu_utilization_pct")  # In MIG mode there is none.
    return bool(gpu.processes) if utilization is None else utilization >= _BUSY_PERCENT


def _link_readings(gpu: Device) -> object:
    return gpu.pci_bus_id, bool(gpu.readings), _is_busy(gpu), *map(gpu.readings.get, _LINK_KEYS)


def _gpu_link(gpu: Device, link: PciLink) -> dict[str, tuple[float | None, float | None, bool]]:
    """For each size: its value, its best, and whether the GPU's state lets a shortfall count."""
    readings = gpu.readings
    awake = bool(readings) and readings.get("performance_state", 0) <= _AWAKE_STATE
    busy = _is_busy(gpu)
    # NVML's highest generation takes the slot into account, and its highest width does not.
    generations = (readings.get("pcie_link_max_generation"), link.best_generation)
    best = min(filter(None, generations), default=None)
    return {
        "width": (readings.get("pcie_link_width", link.width), link.best_width, awake),
        "generation": (readings.get("pcie_link_generation", link.generation), best, awake and busy),
    }
