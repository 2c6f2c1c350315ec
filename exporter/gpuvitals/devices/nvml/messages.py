"""What the exporter and the NVML worker tell each other."""

from typing import Any, TypedDict

OUT_OF_RANGE = "out_of_range"
NOT_SUPPORTED = "not_supported"
DRIVER_ERROR = "driver_error"
PENDING = "pending"  # A rate needs two samples.
SWITCHED_OFF = "switched_off"
PID_NAMESPACE = "pid_namespace"  # The driver hides the processes of other pid namespaces.

# Keys of `GpuReport.absent` besides those of the readings.
PROCESSES = "processes"
MIG_INSTANCES = "mig_instances"
XID_EVENTS = "xid_events"

# GPU n's thread uses call slot n + 1, and its PCIe meter the slot this many further on.
MAX_GPUS = 127

_SELDOM_CHANGED = ("slow", "nvlinks")  # Keys of `GpuReport`.


class GpuIdentity(TypedDict, total=False):
    """Fields of `Device` that do not change."""

    uuid: str
    name: str
    pci_bus_id: str
    minor: int
    serial: str
    vbios: str
    brand: str


class Versions(TypedDict, total=False):
    """Fields of `Driver`."""

    version: str
    nvml_version: str
    cuda_version: str


class ReadOptions(TypedDict):
    """What the settings change about a pass."""

    gpm: bool
    holds_contexts: bool  # The exporter keeps a CUDA context on each GPU that allows it.
    timeout: float  # A pass that takes so many seconds has hung.


class InstanceReport(TypedDict):
    """The fields of `MigInstance`."""

    gpu_instance: int
    profile: str
    uuids: tuple[str, ...]
    readings: dict[str, float]


class GpuReport(TypedDict):
    """The result of one pass over one GPU."""

    began: float  # On the monotonic clock, which processes share.
    sampled_at: float
    readings: dict[str, float]  # Those of every sample.
    absent: dict[str, str]
    # Both for each tier of the slower readings. A tier is marshalled only when it is read.
    slow: list[bytes]
    processes: dict[int, int | None] | None  # Memory by pid.
    process_instances: dict[int, int]  # GPU instance by pid.
    process_activity: dict[int, float]  # SM use in percent by pid.
    instances: list[InstanceReport]
    # The fields of each `NvLink`. They seldom change, so they are marshalled only when they do.
    nvlinks: bytes


class Answer(TypedDict):
    count: int
    outcomes: dict[int, GpuReport | int | str]  # A report, an NVML error code, or a bug of ours.
    busy_for: dict[int, float]  # The GPUs whose pass has not ended, and its seconds so far.


class Repeats:
    """Keeps the large parts of a report off the channel while they stay the same.

    Each end of a channel has one, and gives it every report that passes, in order.
    """

    def __init__(self) -> None:
        self._last: dict[int, dict[str, Any]] = {}  # By the GPU's index.

    def leave_out(self, index: int, report: Any) -> None:
        last = self._last.setdefault(index, {})
        for key in _SELDOM_CHANGED:
            if report[key] == last.get(key):
                del report[key]
            else:
                last[key] = report[key]

    def put_back(self, index: int, report: Any) -> None:
        last = self._last.setdefault(index, {})
        for key in _SELDOM_CHANGED:
            report[key] = last[key] = report[key] if key in report else last[key]
