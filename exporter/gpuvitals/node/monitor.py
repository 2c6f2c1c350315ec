"""Puts the node's one health state together, once per sample."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from gpuvitals.devices import reasons
from gpuvitals.devices.health.model import Health, HealthReason
from gpuvitals.devices.model import Device, Driver
from gpuvitals.host.hardware_log import HardwareLog
from gpuvitals.host.scanner import HostScan, HostScanner, HostSource
from gpuvitals.node.memory import NodeMemory
from gpuvitals.node.missing_gpus import count_gpus, kernel_gpus
from gpuvitals.node.model import FAILED, LinkEvent, Node, NodeFault, Port
from gpuvitals.node.nvlinks import NvLinkWatch
from gpuvitals.node.pcie import PcieFinding, PcieWatch
from gpuvitals.node.ports import PortWatch
from gpuvitals.node.switches import switch_events, switch_faults
from gpuvitals.node.topology import served_gpus
from gpuvitals.settings import Settings

_log = logging.getLogger(__name__)

_SCAN_SAMPLES = 5
_PATIENCE_SAMPLES = 15  # NVML is asked for a GPU's link and P-state every ten.
# With these no job can use a GPU either. The others, such as no permission, may be only our own.
_BROKEN_DRIVER = ("version_mismatch", "driver_error", "hung", "crashed", "lost", "reset_required")


def live_node_monitor(settings: Settings, log: HardwareLog) -> "NodeMonitor":
    return NodeMonitor(settings, host_scanner(settings), log, NodeMemory(settings))


def host_scanner(settings: Settings) -> HostScanner:
    period = _SCAN_SAMPLES * min(settings.sample_interval, 1.0)
    lifetime = settings.sample_timeout + settings.sample_interval
    return HostScanner(settings.sysfs, settings.procfs, settings.rdma_exclude, period, lifetime)


class NodeMonitor:
    def __init__(
        self,
        settings: Settings,
        host: HostSource,
        log: HardwareLog,
        memory: NodeMemory | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._settings, self._host, self._log, self._clock = settings, host, log, clock
        self._memory = memory or NodeMemory()
        self._ports = PortWatch(self._memory, settings.rdma_exclude)
        self._pcie = PcieWatch(_PATIENCE_SAMPLES * min(settings.sample_interval, 1.0))
        self._nvlinks = NvLinkWatch()
        self._first_scan_due: float | None = None
        self._logged: set[tuple[str, str]] = set()

    def assess(self, driver: Driver, devices: Sequence[Device]) -> tuple[Node, tuple[Device, ...]]:
        """Returns the node, and the GPUs with what their PCIe links add to their own health."""
        now, scanned = self._clock(), self._host.scan()
        if self._first_scan_due is None or scanned is not None:
            self._first_scan_due = now + (self._settings.sample_timeout if scanned is None else 0)
        scan = scanned or HostScan()
        if scanned is not None:
            self._ports.update(scan, now)
        devices = [_in_its_slot(device, scan) for device in devices]
        names = {port.pci_bus_id: port.device for port in scan.ports}
        names |= {device.pci_bus_id: f"GPU {device.index}" for device in devices}
        links = self._pcie.update(scan.pci, devices, names, now)
        node = self._gpus(driver, devices, scan)
        faults = [
            *node.faults,
            *_of_gpus(devices, links),
            *switch_faults(self._log, self._memory),
            *(self._ports.faults if scanned else ()),
            *(link.fault for link in links if link.fault),
        ]
        faults.sort(key=lambda fault: fault.state != FAILED)
        self._memory.sync()
        self._log_new(faults)
        state = faults[0].state if faults else "ok"
        ports = self._cabled_ports(devices, scan) if scanned else ()
        unread = _unread_port(ports) if scanned else "sysfs has not answered in time"
        unknown = node.unknown_because or unread
        events = (*self._ports.events, *_link_events(links, devices))
        node = replace(
            node,
            state=state if state == FAILED or not unknown else None,
            unknown_because="" if state == FAILED else unknown,
            faults=tuple(faults),
            pci=scan.pci,
            ports=ports,
            switch_errors=tuple(self._log.switch_errors.values()),
            events=(*events, *self._nvlinks.events(devices, now), *switch_events(self._log, now)),
            pending=scanned is None and now < self._first_scan_due,
            suspect=self._pcie.suspect,
        )
        return node, tuple(_with_links(device, links) for device in devices)

    def close(self) -> None:
        self._host.close()
        self._memory.close()

    def _gpus(self, driver: Driver, devices: Sequence[Device], scan: HostScan) -> Node:
        """The part of the node that says whether its GPUs are all there, and in sight."""
        expected, state = self._settings.expect_gpus, driver.state
        if not state.available:
            due = len({*kernel_gpus(scan), *self._log.dead_gpus}) if expected is None else expected
            if expected == 0 and not devices and state is not reasons.PENDING:
                return Node(unknown_because="", expected_gpus=0, found_gpus=0)
            node = Node(
                unknown_because=f"no GPU readings: {state.detail}", expected_gpus=due or None
            )
            if not _driver_is_broken(state.reason, bool(due or devices), scan):
                return node
            dead = "".join(f" {g.pci_bus_id} {g.what}." for g in self._log.dead_gpus.values())
            detail = f"No GPU can be used: {state.detail}.{dead}"
            return replace(node, faults=(NodeFault("driver_unavailable", FAILED, "", detail),))
        count = count_gpus(driver, devices, scan, self._log.dead_gpus, expected)
        unseen = (f"GPU {d.index}: {d.nvml.detail}" for d in devices if d.health is None)
        unknown = next(unseen, "" if devices or expected == 0 else "the driver lists no GPU")
        return Node(None, unknown, tuple(count.faults), count.expected, count.found)

    def _cabled_ports(self, devices: Sequence[Device], scan: HostScan) -> tuple[Port, ...]:
        ports = self._ports.ports
        served = served_gpus({port.pci_bus_id for port, _ in ports}, devices, scan.pci)
        return tuple(Port(port, drops, served.get(port.pci_bus_id, ())) for port, drops in ports)

    def _log_new(self, faults: Sequence[NodeFault]) -> None:
        for fault in faults:
            if (fault.code, fault.component) not in self._logged:
                _log.warning("the node is %s: %s", fault.state, fault.detail)
        self._logged = {(fault.code, fault.component) for fault in faults}


def _driver_is_broken(reason: str | None, has_gpus: bool, scan: HostScan) -> bool:
    if reason == "library_not_found":  # If the module is loaded, only our container may lack it.
        bound = any(device.driver == "nvidia" for device in scan.pci.values())
        return has_gpus and not (bound or scan.driver_gpus)
    return has_gpus if reason == "driver_not_loaded" else reason in _BROKEN_DRIVER


def _unread_port(ports: Sequence[Port]) -> str:
    names = [port.reading.name for port in ports if port.reading.up is None]
    return f"the state of {names[0]} cannot be read" if names else ""


def _of_gpus(devices: Sequence[Device], links: Sequence[PcieFinding]) -> Iterator[NodeFault]:
    told = {(link.fault.code, link.fault.component) for link in links if link.fault}
    for device in devices:
        name = f"GPU {device.index}"
        place = f"{name} ({device.pci_bus_id})" if device.pci_bus_id else name
        for reason in device.health.reasons if device.health else ():
            if (reason.code, name) not in told:
                yield NodeFault(reason.code, reason.state, name, f"{place}: {reason.detail}")


def _link_events(links: Sequence[PcieFinding], devices: Sequence[Device]) -> Iterator[LinkEvent]:
    uuids = {device.pci_bus_id: device.uuid for device in devices}
    for link in links:
        if link.event and link.gpus:
            yield link.event._replace(gpus=tuple(uuids[address] for address in link.gpus))
        elif link.event and link.serves_network:
            yield link.event._replace(between_nodes=True)


def _in_its_slot(device: Device, scan: HostScan) -> Device:
    """By NVML alone, a GPU with fewer lanes than its peers is narrow. Its slot may explain it."""
    place = scan.pci.get(device.pci_bus_id)
    best = place.link.best_width if place else None
    if not (device.health and device.health.reasons and best):
        return device
    if device.readings.get("pcie_link_width", 0) < best:
        return device
    return _with_reasons(device, [r for r in device.health.reasons if r.code != "pcie_narrow"])


def _with_links(device: Device, links: Sequence[PcieFinding]) -> Device:
    faults = [link.fault for link in links if link.fault and device.pci_bus_id in link.gpus]
    if not faults or device.health is None:
        return device
    added = (HealthReason(fault.code, fault.state, fault.detail) for fault in faults)
    return _with_reasons(device, [*device.health.reasons, *added])


def _with_reasons(device: Device, found: Sequence[HealthReason]) -> Device:
    first_of_each: dict[str, HealthReason] = {}
    for reason in sorted(found, key=lambda reason: reason.state != FAILED):
        first_of_each.setdefault(reason.code, reason)
    kept = tuple(first_of_each.values())
    return replace(device, health=Health(kept[0].state, kept) if kept else Health())
