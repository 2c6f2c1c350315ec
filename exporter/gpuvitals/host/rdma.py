"""InfiniBand, RoCE and EFA ports, from /sys/class/infiniband."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import replace

from gpuvitals.host.pci import driver_of
from gpuvitals.host.pci_address import is_address, nvml_spelling
from gpuvitals.host.rdma_counters import BY_NAME, COUNTERS
from gpuvitals.host.sysfs import (
    UNREADABLE,
    AttributeReader,
    AttributeUnavailableError,
    cached_attribute,
    parse_count,
)
from gpuvitals.util.files import listing
from gpuvitals.util.text import printable

INFINIBAND, ROCE, EFA = "infiniband", "roce", "efa"
SATURATED = "saturated"
MAX_PORTS = 64

_STATE = re.compile(r"\d{1,2}: ?([A-Za-z_ ]{1,32})")
_RATE = re.compile(r"([0-9]{1,5}(?:\.[0-9])?) Gb/sec")
_PORT_NUMBER = re.compile(r"[1-9][0-9]{0,2}")


class RdmaCounts(Struct, frozen=True):
    values: Mapping[str, int] = {}  # By the kernel's name. Traffic is in bytes.
    absent: Mapping[str, str] = {}  # Why a counter that the port has gave no value.
    carrier_losses: int | None = None  # Of its Ethernet interface, since boot.

    def of_role(self, role: str) -> dict[str, int]:
        known = (name for name in self.values if name in BY_NAME)
        return {name: self.values[name] for name in known if BY_NAME[name].role == role}

    def traffic(self, role: str) -> int | None:
        """Bytes from the first counter that the port has. Another's would make the total jump."""
        names = (each.name for each in COUNTERS if each.role == role)
        offered = (name for name in names if name in self.values or name in self.absent)
        return self.values.get(next(offered, ""))


class RdmaPort(Struct, frozen=True):
    device: str
    port: int
    fabric: str = INFINIBAND
    pci_bus_id: str = ""
    board: str = ""  # The maker's id for the model of card.
    state: str = ""  # Such as active, init or down. Empty if it could not be read.
    physical_state: str = ""  # Such as linkup, polling or disabled.
    bytes_per_second: float | None = None
    counts: RdmaCounts = RdmaCounts()

    @property
    def name(self) -> str:
        return f"{self.device} port {self.port}"

    @property
    def up(self) -> bool | None:
        return self.state.startswith("active") if self.state else None


def parse_state(text: str) -> str:
    """Turns "4: ACTIVE" into "active"."""
    found = _STATE.fullmatch(text)
    return found[1].lower() if found else ""


def parse_rate(text: str) -> float | None:
    """Turns "400 Gb/sec (4X NDR)" into bytes per second."""
    found = _RATE.match(text)
    return float(found[1]) * 1e9 / 8 or None if found else None


def is_excluded(device: str, port: int, patterns: Collection[str]) -> bool:
    return any(
        fnmatchcase(name, glob) for name in (device, f"{device}:{port}") for glob in patterns
    )


class RdmaAdapters:
    def __init__(self, sysfs: str, reader: AttributeReader, exclude: Collection[str] = ()) -> None:
        self._folder = f"{sysfs}/class/infiniband"
        self._reader, self._exclude = reader, exclude
        self._ports: dict[str, RdmaPort] = {}  # By folder.
        self._interfaces: dict[str, str] = {}  # The folder of each port's Ethernet interface.

    def discover(self) -> None:
        """Finds the ports and reads their counters, each of which is a command to the firmware."""
        self._ports, self._interfaces = {}, {}
        for device, number in self._listed():
            if len(self._ports) < MAX_PORTS:
                self._add(device, number)

    def read(self) -> tuple[RdmaPort, ...]:
        """The state of each port now, with the counters of the last `discover`."""
        return tuple(self._with_state(folder, port) for folder, port in self._ports.items())

    def _listed(self) -> Iterator[tuple[str, int]]:
        for device in sorted(listing(self._folder), key=lambda name: (len(name), name)):
            # A virtual function is down until a pod takes it. Inside a virtual machine it has no
            # such link, and counts as the adapter that it is there.
            if not os.path.lexists(f"{self._folder}/{device}/device/physfn"):
                numbers = filter(_PORT_NUMBER.fullmatch, listing(f"{self._folder}/{device}/ports"))
                for number in sorted(map(int, numbers)):
                    if not is_excluded(device, number, self._exclude):
                        yield device, number

    def _add(self, device: str, number: int) -> None:
        adapter = f"{self._folder}/{device}"
        folder = f"{adapter}/ports/{number}"
        if driver_of(f"{adapter}/device") == EFA or device.startswith(EFA):
            fabric = EFA
        else:
            fabric = ROCE if cached_attribute(f"{folder}/link_layer") == "Ethernet" else INFINIBAND
        if fabric != INFINIBAND and (interface := _interface(adapter, number)):
            self._interfaces[folder] = interface
        address = os.path.basename(os.path.realpath(f"{adapter}/device"))
        self._ports[folder] = RdmaPort(
            printable(os.fsencode(device), 64),
            number,
            fabric,
            nvml_spelling(address) if is_address(address) else "",
            printable(cached_attribute(f"{adapter}/board_id"), 64),
            counts=self._counts(folder),
        )

    def _counts(self, folder: str) -> RdmaCounts:
        offered = {name: set(listing(f"{folder}/{name}")) for name in ("counters", "hw_counters")}
        values, absent = {}, {}
        for counter in COUNTERS:
            if counter.name not in offered[counter.folder]:
                continue
            try:
                count = parse_count(self._reader.read(f"{folder}/{counter.folder}/{counter.name}"))
            except AttributeUnavailableError as error:
                absent[counter.name] = error.reason
                continue
            if count is None:  # A port with no performance agent answers "N/A (no PMA)".
                absent[counter.name] = UNREADABLE
            elif count in (2**counter.bits - 1, 2**64 - 1):
                absent[counter.name] = SATURATED
            else:
                values[counter.name] = count * counter.scale
        interface = self._interfaces.get(folder)
        losses = cached_attribute(f"{interface}/carrier_down_count") if interface else ""
        return RdmaCounts(values, absent, parse_count(losses))

    def _with_state(self, folder: str, port: RdmaPort) -> RdmaPort:
        text = self._reader.text
        state, physical = (
            parse_state(text(f"{folder}/{name}")) for name in ("state", "phys_state")
        )
        # EFA's driver always says that the port is active.
        if port.fabric == EFA and (interface := self._interfaces.get(folder)):
            no_carrier = text(f"{interface}/carrier") == "0"
            if no_carrier or text(f"{interface}/operstate") in ("down", "lowerlayerdown"):
                state, physical = "down", "no carrier"
        port = replace(port, state=state, physical_state=physical)
        # A port that is down reports a made-up rate.
        rate = parse_rate(text(f"{folder}/rate")) if port.up else None
        return replace(port, bytes_per_second=rate)


def _interface(adapter: str, number: int) -> str | None:
    folders = [f"{adapter}/device/net/{name}" for name in sorted(listing(f"{adapter}/device/net"))]
    own = (
        each for each in folders if cached_attribute(f"{each}/dev_port") in ("", str(number - 1))
    )
    return next(own, None)
