"""GPUs, NVSwitches and network adapters on the PCI bus: their places, links and errors."""

import os
import re
from collections.abc import Mapping

from msgspec import Struct

from gpuvitals.host.pci_address import is_address, nvml_spelling
from gpuvitals.host.sysfs import AttributeReader, cached_attribute, parse_count
from gpuvitals.util.files import link_target, listing
from gpuvitals.util.text import printable

GPU, NVSWITCH, NIC, BRIDGE = "gpu", "nvswitch", "nic", "bridge"
SEVERITIES = ("correctable", "nonfatal", "fatal")

_NVIDIA = "0x10de"
# The ports that QEMU and VMware emulate claim sizes that say nothing about the real slot.
_EMULATED_VENDORS = ("0x1b36", "0x15ad", "0x1af4")
_GENERATIONS = {"2.5": 1, "5": 2, "8": 3, "16": 4, "32": 5, "64": 6, "128": 7}
_SPEED = re.compile(r"(2\.5|\d+)(?:\.0)? GT/s")
_AER_TOTAL = re.compile(r"^TOTAL_ERR_[A-Z]+ ([0-9]{1,19})$", re.MULTILINE)
_LANES = (1, 2, 4, 8, 12, 16, 32)  # A device that is off the bus reads as 63 or 255.


class PciLink(Struct, frozen=True):
    """The link above a device. Each best value is the lower of what its two ends can do."""

    width: int | None = None
    generation: int | None = None
    best_width: int | None = None
    best_generation: int | None = None


class PciDevice(Struct, frozen=True):
    pci_bus_id: str
    kind: str
    model: str = ""  # The vendor's and the device's id.
    driver: str = ""
    root: str = ""  # The host bridge, such as pci0000:00.
    bridges: tuple[str, ...] = ()  # From the root port down to the device's own port.
    numa_node: int | None = None
    local_cpus: str = ""  # As in 0-31,64-95.
    link: PciLink = PciLink()
    errors: Mapping[str, int] = {}  # Since boot, by severity. Empty where AER is off.


def parse_generation(speed: str) -> int | None:
    """Reads a speed such as "16.0 GT/s PCIe", or "8 GT/s" from an older kernel."""
    found = _SPEED.match(speed)
    return _GENERATIONS.get(found[1]) if found else None


def parse_width(text: str) -> int | None:
    lanes = parse_count(text)
    return lanes if lanes in _LANES else None


def parse_error_total(text: str) -> int | None:
    found = _AER_TOTAL.search(text)
    return int(found[1]) if found else None


def driver_of(folder: str) -> str:
    return printable(os.path.basename(link_target(f"{folder}/driver")), 64)


class PciBus:
    def __init__(self, sysfs: str, reader: AttributeReader) -> None:
        self._folder = f"{sysfs}/bus/pci/devices"
        self._reader = reader
        self._kinds: dict[str, str | None] = {}

    def read(self, rdma_adapters: set[str]) -> dict[str, PciDevice]:
        """Links and errors are read only for GPUs, switches, these adapters and their bridges."""
        names = sorted(filter(is_address, listing(self._folder)))
        self._kinds = {
            name: self._kinds[name] if name in self._kinds else self._kind(name) for name in names
        }
        devices: dict[str, PciDevice] = {}
        for name, kind in self._kinds.items():
            address, folder = nvml_spelling(name), f"{self._folder}/{name}"
            if kind == NIC and address not in rdma_adapters:
                devices[address] = PciDevice(address, NIC, driver=driver_of(folder))
            elif kind:
                self._add_with_bridges(devices, os.path.realpath(folder), kind)
        return devices

    def _kind(self, name: str) -> str | None:
        folder = f"{self._folder}/{name}"
        if os.path.lexists(f"{folder}/physfn"):  # It is a virtual function of another device.
            return None
        code = cached_attribute(f"{folder}/class")
        if code.startswith(("0x02", "0x0c06")):
            return NIC
        if cached_attribute(f"{folder}/vendor") != _NVIDIA:
            return None
        return GPU if code.startswith("0x03") else NVSWITCH if code.startswith("0x0680") else None

    def _add_with_bridges(self, devices: dict[str, PciDevice], folder: str, kind: str) -> None:
        # Going up, ports alternate: one faces a device below it, and the next is the same
        # switch's own way up. Only the device and those upward ports have a link above them.
        has_link = True
        while is_address(name := os.path.basename(folder)):
            if nvml_spelling(name) in devices:
                return
            devices[nvml_spelling(name)] = self._device(folder, kind, has_link)
            folder, kind, has_link = os.path.dirname(folder), BRIDGE, not has_link

    def _device(self, folder: str, kind: str, has_link: bool) -> PciDevice:
        *above, name = folder.split("/")
        model = (cached_attribute(f"{folder}/{part}") for part in ("vendor", "device"))
        errors = {
            severity: parse_error_total(cached_attribute(f"{folder}/aer_dev_{severity}"))
            for severity in SEVERITIES
        }
        driver = driver_of(folder)
        # Reading a link wakes the device, so one that a virtual machine owns is left alone.
        ours = kind != NVSWITCH and "vfio" not in driver and (kind == BRIDGE or bool(driver))
        return PciDevice(
            nvml_spelling(name),
            kind,
            printable(":".join(model), 16),
            driver,
            printable(next((part for part in above if re.match("pci[0-9a-f]{4}", part)), ""), 32),
            tuple(nvml_spelling(part) for part in above if is_address(part)),
            parse_count(cached_attribute(f"{folder}/numa_node")),
            printable(cached_attribute(f"{folder}/local_cpulist")),
            self._link(folder) if has_link and ours else PciLink(),
            {severity: count for severity, count in errors.items() if count is not None},
        )

    def _link(self, folder: str) -> PciLink:
        text, port = self._reader.text, os.path.dirname(folder)
        width = parse_width(text(f"{folder}/current_link_width"))
        generation = parse_generation(text(f"{folder}/current_link_speed"))
        if cached_attribute(f"{port}/vendor") in ("", *_EMULATED_VENDORS):
            return PciLink(width, generation)
        widths = [parse_width(text(f"{end}/max_link_width")) for end in (folder, port)]
        speeds = [parse_generation(text(f"{end}/max_link_speed")) for end in (folder, port)]
        return PciLink(width, generation, _lower(*widths), _lower(*speeds))


def _lower(first: int | None, second: int | None) -> int | None:
    return min(first, second) if first and second else None
