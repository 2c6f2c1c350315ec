import pytest
from msgspec.structs import replace

from gpuvitals.collectors import NodeCollector, PcieCollector, RdmaCollector
from gpuvitals.collectors.scrape import Scraper
from gpuvitals.devices.health.model import Health
from gpuvitals.devices.model import AVAILABLE, Device, Driver
from gpuvitals.host.hardware_log import HardwareLog
from gpuvitals.host.kernel_log import KernelLog
from gpuvitals.host.scanner import HostScanner
from gpuvitals.node.memory import NodeMemory
from gpuvitals.node.monitor import NodeMonitor
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.settings import Settings
from tests.support.exporter import Metrics
from tests.support.sysfs import Machine

ADDRESSES = [f"00000000:{bus}:00.0" for bus in ("18", "3B", "9A", "DB")]
BUSY = {
    "gpu_utilization_pct": 99,
    "performance_state": 0,
    "pcie_link_generation": 5,
    "pcie_link_max_generation": 5,
    "pcie_link_width": 16,
    "pcie_link_max_width": 16,
}


class _WaitingScanner(HostScanner):
    """Gives each sample a scan that began after it did."""

    def scan(self):
        self._idle.wait()
        super().scan()
        self._idle.wait()
        return self._latest[0]


class Rig:
    """The node's monitor over a machine of four GPUs and four ports, on a clock of its own."""

    def __init__(self, folder):
        self.machine = Machine(folder)
        self.gpus, self.ports = self.machine.like_hgx(ADDRESSES)
        self.devices = [
            Device(index, f"GPU-{index}", pci_bus_id=address, readings=BUSY, health=Health())
            for index, address in enumerate(ADDRESSES)
        ]
        self.driver = Driver(AVAILABLE)
        self.device_files = folder / "dev"
        self.now = 1e6
        self._monitor = None
        self.restart()

    def restart(self, **options):
        self.close()
        machine = self.machine
        paths = {"procfs": str(machine.procfs), "state_dir": str(machine.state_dir)}
        self.settings = settings = Settings(**{**paths, "keeps_state": True, **options})
        log = HardwareLog()
        self._kernel_log = KernelLog(str(machine.kmsg), log)
        folders = str(machine.sysfs), settings.procfs
        scanner = _WaitingScanner(*folders, settings.rdma_exclude, 0, 99, str(self.device_files))
        self._monitor = NodeMonitor(settings, scanner, log, NodeMemory(settings), lambda: self.now)

    def close(self):
        if self._monitor:
            self._monitor.close()
            self._kernel_log.close()
            self._monitor = None

    def set(self, gpu, **readings):
        device = self.devices[gpu]
        self.devices[gpu] = replace(device, readings={**device.readings, **readings})

    def sample(self, after=1):
        self.now += after
        self._kernel_log.poll()
        self.node, self.assessed = self._monitor.assess(self.driver, self.devices)
        return self.node

    def says(self, after=1):
        """The node's state, then each reason with its component."""
        node = self.sample(after)
        return node.state, *((fault.code, fault.component) for fault in node.faults)

    def metrics(self):
        snapshot = Snapshot(0, False, self.driver, tuple(self.devices), node=self.sample())
        scraper = Scraper(self.settings, [NodeCollector, PcieCollector, RdmaCollector])
        return Metrics(scraper.render(snapshot, openmetrics=False).decode())


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.close()
