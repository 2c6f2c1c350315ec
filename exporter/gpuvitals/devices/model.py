"""What is known about the GPUs at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Protocol

from msgspec import Struct

from gpuvitals.devices.health.model import Health, Xid


class Status(str, Enum):
    AVAILABLE = "Available"
    FEATURE_DISABLED = "FeatureDisabled"
    UNAVAILABLE = "Unavailable"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, slots=True)
class SourceState:
    """Whether NVML or CUDA gave a reading, and if not, why."""

    status: Status
    reason: str | None = None  # A short code from `reasons`, for labels.
    detail: str | None = None  # A sentence with the remedy, for people.
    fault: bool = False  # False where the reading was skipped on purpose.

    @property
    def available(self) -> bool:
        return self.status is Status.AVAILABLE


AVAILABLE = SourceState(Status.AVAILABLE)
DISABLED = SourceState(Status.FEATURE_DISABLED)


@dataclass(frozen=True, slots=True)
class CudaMemory:
    """One answer of cuMemGetInfo."""

    free_bytes: int
    total_bytes: int
    read_at: float  # Unix time.


class Process(Struct, frozen=True):
    """A process on one GPU. Its memory is None where the driver does not tell."""

    pid: int
    memory_bytes: int | None
    peak_bytes: int | None
    gpu_instance: int | None = None  # Under MIG.
    sm_utilization_pct: float | None = None


class MigInstance(Struct, frozen=True):
    """One GPU instance. Its compute instances share its memory and are not told apart."""

    gpu_instance: int
    profile: str  # Such as 1g.10gb.
    uuids: tuple[str, ...]  # One for each compute instance.
    readings: Mapping[str, float] = {}  # Under the board's keys.


class NvLink(Struct, frozen=True):
    """One NVLink of a GPU. A link that has no cable or bridge is down, and that is no fault."""

    link: int  # As `nvidia-smi nvlink` numbers it.
    up: bool
    errors: Mapping[str, float] = {}  # By kind, since the last reset.
    bytes_per_second: Mapping[str, float] = {}  # By "tx" and "rx".


class Device(Struct, frozen=True):
    """One GPU. A GPU that is down keeps its identity and loses its readings."""

    index: int
    uuid: str  # Empty for a GPU that has never answered.
    name: str = ""
    pci_bus_id: str = ""
    minor: int | None = None  # The N of /dev/nvidiaN, which need not be the index.
    serial: str = ""
    vbios: str = ""
    brand: str = ""

    nvml: SourceState = AVAILABLE
    sampled_at: float | None = None  # Unix time.
    readings: Mapping[str, float] = {}  # By `Reading.key`.
    absent: Mapping[str, str] = {}  # Why each other key has no value.
    rejected: Mapping[str, int] = {}  # Impossible values so far, by key.
    processes: tuple[Process, ...] | None = None  # None where the list could not be read.
    instances: tuple[MigInstance, ...] = ()
    nvlinks: tuple[NvLink, ...] = ()  # Empty where the driver tells nothing of them.

    xids: tuple[Xid, ...] = ()
    xid_sources: tuple[str, ...] = ()  # Those of XID_SOURCES that watch this GPU.
    health: Health | None = None  # None where nothing is known.

    cuda: SourceState = DISABLED
    cuda_ordinal: int | None = None
    cuda_memory: CudaMemory | None = None


class Driver(Struct, frozen=True):
    """NVML as a whole."""

    state: SourceState
    version: str = ""
    nvml_version: str = ""
    cuda_version: str = ""
    restarts: int = 0  # Worker processes started after the first.
    gpu_count: int = 0  # As NVML counts them, with those that a device cgroup hides.
    # XIDs in the kernel log from GPUs that NVML has not named, by PCI bus id.
    stray_xids: Mapping[str, tuple[Xid, ...]] = {}


class DeviceSource(Protocol):
    """The real node, a simulated one or a replayed one."""

    def sample(self) -> tuple[Driver, tuple[Device, ...]]:
        """Returns in bounded time, whatever the driver does."""

    def close(self) -> None: ...
