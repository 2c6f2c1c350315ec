"""A simulated node of eight H100s.

Six train one job; of those, one runs too hot and one logs an XID. One is split with MIG, and the
last is idle.
"""

import math
import time

from msgspec.structs import replace

from gpuvitals.demo.gpu import MIB, RESERVED_BYTES, TOTAL_BYTES, SimulatedGpu, activity
from gpuvitals.devices.cuda import monitor
from gpuvitals.devices.health.assessor import HealthAssessor
from gpuvitals.devices.model import AVAILABLE, CudaMemory, Device, Driver, MigInstance, Process
from gpuvitals.host.kernel_log import XidReport
from gpuvitals.settings import Settings

GPUS = 8
HOT_GPU, XID_GPU, MIG_GPU, IDLE_GPU = 3, 5, 6, 7

_XID = 31
_XID_EVERY = 600.0
_CONTEXT_BYTES = 520 * MIB
_DEMAND = {MIG_GPU: 0.6, IDLE_GPU: 0.0}
# GPU instance, profile, MiB, and the pid of the one process in it.
_PARTITIONS = ((2, "3g.40gb", 40448, 41006), (3, "2g.20gb", 20096, 41016), (9, "1g.10gb", 9984, 0))


def simulated_uuid(index: int) -> str:
    return f"GPU-00000000-0000-4000-8000-{index:012}"


def simulated_bus_id(index: int, offset: int = 0) -> str:
    """The address of a GPU, or of the device that is `offset` buses from it."""
    return f"00000000:{0x18 + 0x12 * index + offset:02X}:00.0"


def simulated_pid(index: int) -> int:
    return 41000 + index


class SimulatedNode:
    def __init__(self, settings: Settings) -> None:
        self._with_cuda = settings.cuda_memory != "off"
        self._assessor = HealthAssessor(settings.recent_window)
        self._gpus = [
            SimulatedGpu(index, _DEMAND.get(index, 1.0), hot=index == HOT_GPU, mig=index == MIG_GPU)
            for index in range(GPUS)
        ]
        self._started = time.monotonic()
        self._next_xid = 0.0
        self._peaks: dict[int, int] = {}

    def sample(self) -> tuple[Driver, tuple[Device, ...]]:
        age = time.monotonic() - self._started
        devices = self.devices_at(age)
        xids = []
        if age >= self._next_xid:
            self._next_xid = age + _XID_EVERY
            xids.append(XidReport("nvml", simulated_uuid(XID_GPU), _XID, age, age, time.time()))
        driver = Driver(AVAILABLE, "simulated", "simulated", "simulated")
        return self._assessor.assess(driver, devices, xids)

    def devices_at(self, age: float) -> list[Device]:
        """The GPUs at `age` seconds after the start, before their health is judged."""
        return [self._device(index, age) for index in range(GPUS)]

    def close(self) -> None:
        self._assessor.close()

    def _device(self, index: int, age: float) -> Device:
        gpu = self._gpus[index]
        processes = self._processes(index, age)
        used = sum(process.memory_bytes or 0 for process in processes)
        readings = gpu.readings(age, used + _CONTEXT_BYTES * len(processes))
        if index != MIG_GPU:
            busy = readings["gpu_utilization_pct"]
            processes = [replace(process, sm_utilization_pct=busy) for process in processes]
        device = Device(
            index,
            simulated_uuid(index),
            "Simulated H100 80GB HBM3",
            simulated_bus_id(index),
            minor=index,
            sampled_at=time.time(),
            readings=readings,
            processes=tuple(processes),
            nvlinks=gpu.nvlinks(readings),
            instances=_instances(gpu.load) if index == MIG_GPU else (),
        )
        return _with_cuda(device) if self._with_cuda else device

    def _processes(self, index: int, age: float) -> list[Process]:
        if index == IDLE_GPU:
            return []
        if index == MIG_GPU:
            return [
                Process(pid, _held_in(size), _held_in(size), gpu_instance=number)
                for number, _, size, pid in _PARTITIONS
                if pid
            ]
        held = int(61_000 + 900 * index + 2500 * math.sin(age / 23 + index)) * MIB
        self._peaks[index] = max(self._peaks.get(index, 0), held)
        return [Process(simulated_pid(index), held, self._peaks[index])]


def _held_in(size_mib: int) -> int:
    return size_mib // 2 * MIB


def _instances(load: float) -> tuple[MigInstance, ...]:
    instances = []
    for number, profile, size, pid in _PARTITIONS:
        used = _held_in(size) + _CONTEXT_BYTES if pid else 0
        readings = activity(load if pid else 0) | {
            "nvml_used_bytes": used,
            "nvml_free_bytes": size * MIB - used,
            "nvml_reserved_bytes": 0,
            "nvml_total_bytes": size * MIB,
        }
        uuid = f"MIG-00000000-0000-4000-8000-{MIG_GPU:010}{number:02}"
        instances.append(MigInstance(number, profile, (uuid,), readings))
    return tuple(instances)


def _with_cuda(device: Device) -> Device:
    if device.instances:
        return replace(device, cuda=monitor.MIG, cuda_ordinal=device.index)
    free = int(device.readings["nvml_free_bytes"])
    memory = CudaMemory(free, TOTAL_BYTES - RESERVED_BYTES, time.time())
    return replace(device, cuda=AVAILABLE, cuda_ordinal=device.index, cuda_memory=memory)
