"""Adds CUDA's view to the devices: their ordinals, and free memory where it can be had."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from gpuvitals.devices import reasons
from gpuvitals.devices.cuda.client import EXCLUSIVE, CudaWorkerClient
from gpuvitals.devices.cuda.hold import HoldingReader
from gpuvitals.devices.cuda.idle import EMBEDDED, FindScheduler, IdleReader
from gpuvitals.devices.model import AVAILABLE, DISABLED, CudaMemory, Device, Driver, SourceState
from gpuvitals.settings import Settings

_LONGEST_WAIT = 0.25

NOT_VISIBLE = reasons.skip(
    "not_visible", "CUDA does not list this GPU; check CUDA_VISIBLE_DEVICES for the exporter"
)
MIG = reasons.skip(
    "mig",
    "the GPU is in MIG mode, where a context would take memory from an instance; "
    "not even --cuda.memory=hold opens one",
)


class CudaMonitor:
    """Adds CUDA's view to each sample. With `only_ordinal`, no other GPU gets a context."""

    def __init__(
        self,
        settings: Settings,
        only_ordinal: int | None = None,
        clock: Callable[[], float] = time.monotonic,
        find_scheduler: FindScheduler = lambda: None,
    ) -> None:
        self._settings = settings
        self._only_ordinal = only_ordinal
        self._client = CudaWorkerClient(settings)
        self._idle = IdleReader(settings, clock, find_scheduler)
        self._holding = HoldingReader(settings)
        self._listed_for: object = None
        self._gpus: dict[str, dict[str, Any]] = {}
        self.state = reasons.PENDING  # The state of CUDA as a whole.

    def add_to(
        self,
        driver: Driver,
        devices: Sequence[Device],
        allocated: Collection[str],
        from_jobs: Mapping[str, CudaMemory],
    ) -> tuple[Device, ...]:
        """`allocated` holds UUIDs. `from_jobs` is what probes read in their jobs' contexts."""
        if driver.state is reasons.PAUSED:
            self.close()
            self.state = reasons.PAUSED
            return tuple(replace(device, cuda=reasons.PAUSED) for device in devices)
        if driver.state is reasons.PENDING:
            return tuple(devices)
        deadline = time.monotonic() + min(self._settings.sample_interval / 4, _LONGEST_WAIT)
        self._list_gpus(driver, devices, deadline)
        if not devices and not driver.state.available:
            devices = self._devices_without_nvml(driver)

        results = {d.uuid: known for d in devices if (known := self._known(d, from_jobs))}
        unread = [device for device in devices if device.uuid not in results]
        if self._settings.cuda_memory == "hold":
            results |= self._holding.read(unread, deadline)
        else:
            results |= self._idle.read(unread, allocated, deadline)
        return tuple(self._with(device, results[device.uuid]) for device in devices)

    def close(self) -> None:
        self._idle.close()
        self._holding.close()
        self._client.close()
        self._listed_for = None

    def _list_gpus(self, driver: Driver, devices: Sequence[Device], deadline: float) -> None:
        """Asks CUDA for its GPUs whenever the node has changed, or the last attempt failed."""
        node = (
            driver.version,
            {(d.uuid, d.nvml.fault, d.readings.get("mig_enabled", 0)) for d in devices},
        )
        client = self._client
        client.supervisor.reap()
        if not client.busy and (node != self._listed_for or self.state.fault):
            self._listed_for = node if client.ask("list") else None
        result = client.result(deadline) if client.busy else None
        if isinstance(result, SourceState):
            self.state = result
            client.supervisor.back_off()
        elif result is not None:
            self.state, self._gpus = AVAILABLE, {gpu["uuid"]: gpu for gpu in result}
            client.supervisor.succeeded()
            client.stop()

    def _devices_without_nvml(self, driver: Driver) -> list[Device]:
        # NVML numbers GPUs in the order of the bus.
        in_bus_order = sorted(self._gpus.values(), key=lambda gpu: gpu["pci_bus_id"])
        return [
            Device(index, gpu["uuid"], gpu["name"], _bus_id(gpu), nvml=driver.state)
            for index, gpu in enumerate(in_bus_order)
        ]

    def _known(
        self, device: Device, from_jobs: Mapping[str, CudaMemory]
    ) -> CudaMemory | SourceState | None:
        """Returns this GPU's result, if it is known without a context of our own."""
        # CUDA names an instance after its profile, which tells even while NVML is down.
        cuda_name = self._gpus.get(device.uuid, {}).get("name", "")
        if device.readings.get("mig_enabled") or " MIG " in cuda_name:
            return MIG
        obstacle = self._why_no_context(device)
        # A held context stays, or it would come and go with every job.
        holding = self._settings.cuda_memory == "hold" and not obstacle
        if device.uuid in from_jobs and not device.nvml.fault and not holding:
            return from_jobs[device.uuid]
        return obstacle

    def _why_no_context(self, device: Device) -> SourceState | None:
        if device.uuid not in self._gpus:
            return self._why_unlisted(device)
        if self._only_ordinal not in (None, self._gpus[device.uuid]["ordinal"]):
            return DISABLED
        if device.readings.get("compute_mode"):
            return EXCLUSIVE
        return EMBEDDED if self._settings.embedded else None

    def _why_unlisted(self, device: Device) -> SourceState:
        if self.state.fault:
            return self.state
        if self._client.busy or not self.state.available:
            return reasons.PENDING
        return device.nvml if device.nvml.fault else NOT_VISIBLE

    def _with(self, device: Device, result: CudaMemory | SourceState) -> Device:
        ordinal = self._gpus[device.uuid]["ordinal"] if device.uuid in self._gpus else None
        if isinstance(result, CudaMemory):
            return replace(device, cuda=AVAILABLE, cuda_ordinal=ordinal, cuda_memory=result)
        return replace(device, cuda=result, cuda_ordinal=ordinal)


def _bus_id(gpu: Mapping[str, Any]) -> str:
    """CUDA pads the PCI domain to four digits, and NVML to eight."""
    return str(gpu["pci_bus_id"]).upper().rjust(len("00000000:00:00.0"), "0")
