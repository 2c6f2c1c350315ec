"""The GPUs of this machine, as NVML sees them."""

import logging
import os

from msgspec.structs import replace

from gpuvitals.devices import reasons
from gpuvitals.devices.health.assessor import HealthAssessor
from gpuvitals.devices.health.lasting import LastingFaults
from gpuvitals.devices.model import Device, Driver
from gpuvitals.devices.nvml.client import WorkerSpec
from gpuvitals.devices.nvml.inventory import GpuInventory
from gpuvitals.devices.nvml.procfs import identify_by_elimination
from gpuvitals.devices.nvml.supervisor import NvmlSupervisor
from gpuvitals.devices.pid_namespace import without_blind_listing
from gpuvitals.host.hardware_log import HardwareLog
from gpuvitals.host.kernel_log import KernelLog
from gpuvitals.settings import Settings
from gpuvitals.util.procfs import INITIAL_PID_NAMESPACE, own_pid_namespace

_log = logging.getLogger(__name__)


class LocalNode:
    def __init__(self, settings: Settings, spec: WorkerSpec | None = None) -> None:
        self._settings = settings
        self._supervisor = NvmlSupervisor(settings, spec or WorkerSpec())
        self._inventory = GpuInventory(lifetime=settings.sample_timeout + settings.sample_interval)
        self._sees_every_process = own_pid_namespace(settings.procfs) in ("", INITIAL_PID_NAMESPACE)
        self.hardware_log = HardwareLog()
        kernel_log = KernelLog(settings.kmsg, self.hardware_log)
        self._assessor = HealthAssessor(settings.recent_window, kernel_log, LastingFaults(settings))
        self._last_logged: tuple[str | None, int] = (reasons.PENDING.reason, 0)

    def sample(self) -> tuple[Driver, tuple[Device, ...]]:
        if self._settings.pause_file and os.path.exists(self._settings.pause_file):
            self._supervisor.close()
            driver = Driver(reasons.PAUSED, restarts=self._supervisor.driver.restarts)
            self._inventory.drop_all(driver.state)
        else:
            driver = self._read()
        self._log_change(driver)
        devices = self._inventory.devices()
        if not self._sees_every_process:
            devices = tuple(map(without_blind_listing, devices))
        return self._assessor.assess(driver, devices, self._supervisor.take_xids())

    def close(self) -> None:
        self._supervisor.close()
        self._assessor.close()

    def _read(self) -> Driver:
        supervisor = self._supervisor
        outcomes = supervisor.poll()
        driver = supervisor.driver
        if not driver.state.available:
            self._inventory.drop_all(driver.state)
            return driver
        identities = supervisor.identities
        unnamed = [index for index in range(supervisor.count) if index not in identities]
        if len(unnamed) == 1 and (
            identity := identify_by_elimination(self._settings.procfs, identities)
        ):
            identities = {**identities, unnamed[0]: identity}
        self._inventory.update(supervisor.count, identities, outcomes)
        return replace(driver, gpu_count=supervisor.count)

    def _log_change(self, driver: Driver) -> None:
        count = self._supervisor.count if driver.state.available else 0
        if (driver.state.reason, count) == self._last_logged:
            return
        self._last_logged = (driver.state.reason, count)
        if not driver.state.available:
            _log.warning("no GPU readings: %s", driver.state.detail)
        elif count:
            _log.info("driver %s lists %d GPUs", driver.version, count)
        else:
            _log.warning("driver %s lists no GPU; `gpuvitals demo` needs none", driver.version)
