"""Reads the node's PCI bus and RDMA ports in the background, so that no sample waits for them."""

import logging
import os
import queue
import re
import threading
import time
from collections.abc import Collection, Mapping
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from gpuvitals.host.pci import PciBus, PciDevice
from gpuvitals.host.pci_address import is_address, nvml_spelling
from gpuvitals.host.rdma import RdmaAdapters, RdmaPort
from gpuvitals.host.sysfs import AttributeReader
from gpuvitals.util.files import listing

_log = logging.getLogger(__name__)

_GPU_FILE = re.compile(r"nvidia\d+")
_SECONDS_TO_WAIT = 0.05  # Most scans end sooner, and are then in the sample that asked for them.


class HostScan(Struct, frozen=True):
    pci: Mapping[str, PciDevice] = {}  # By PCI bus id.
    ports: tuple[RdmaPort, ...] = ()
    driver_gpus: tuple[str, ...] = ()  # The PCI bus ids that the NVIDIA module lists in procfs.
    usable_gpus: int | None = None  # The /dev/nvidiaN that we may open, where the driver has any.


class HostSource(Protocol):
    """The real host, a simulated one or a replayed one."""

    def scan(self) -> HostScan | None:
        """Returns at once, with None if no recent scan has ended."""

    def close(self) -> None: ...


class HostScanner:
    """Ports' states are read for every sample, and everything else every `period` seconds."""

    def __init__(
        self,
        sysfs: str,
        procfs: str,
        exclude: Collection[str],
        period: float,
        lifetime: float,
        devfs: str = "/dev",
    ) -> None:
        self._procfs, self._period, self._lifetime = procfs, period, lifetime
        self._devfs = devfs
        self._reader = AttributeReader()
        self._bus = PciBus(sysfs, self._reader)
        self._adapters = RdmaAdapters(sysfs, self._reader, exclude)
        self._requests: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._idle = threading.Event()
        self._idle.set()
        self._thread = threading.Thread(target=self._run, name="gpuvitals-host", daemon=True)
        self._latest: tuple[HostScan | None, float] = None, 0.0
        self._due = 0.0

    def scan(self) -> HostScan | None:
        if self._thread.ident is None:
            self._thread.start()
        last = self._latest[0]
        nothing_to_read = last is not None and not last.ports and time.monotonic() < self._due
        if self._idle.is_set() and not nothing_to_read:
            self._idle.clear()
            self._requests.put(True)
            self._idle.wait(_SECONDS_TO_WAIT)
        scan, ended_at = self._latest
        return scan if time.monotonic() - ended_at <= self._period + self._lifetime else None

    def close(self) -> None:
        self._requests.put(False)

    def _run(self) -> None:
        logged = False
        while self._requests.get():
            try:
                self._latest = self._read(self._latest[0]), time.monotonic()
            except Exception:
                if not logged:
                    _log.exception("reading sysfs failed; further failures are not logged")
                logged = True
            self._idle.set()
        self._reader.close()

    def _read(self, last: HostScan | None) -> HostScan:
        if last is not None and time.monotonic() < self._due:
            return replace(last, ports=self._adapters.read())
        self._due = time.monotonic() + self._period
        self._adapters.discover()
        ports = self._adapters.read()
        # Only the folders' names are read: the files in them call into the driver.
        listed = filter(is_address, listing(f"{self._procfs}/driver/nvidia/gpus"))
        pci = self._bus.read({port.pci_bus_id for port in ports})
        return HostScan(pci, ports, tuple(sorted(map(nvml_spelling, listed))), self._usable_gpus())

    def _usable_gpus(self) -> int | None:
        if not os.path.exists(f"{self._devfs}/nvidiactl"):
            return None
        # This asks the device cgroup too, and unlike opening the file does not start the GPU.
        names = filter(_GPU_FILE.fullmatch, listing(self._devfs))
        return sum(os.access(f"{self._devfs}/{name}", os.R_OK | os.W_OK) for name in names)
