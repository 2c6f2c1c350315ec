"""`--cuda.memory=auto`: reads a GPU once, and only while nobody could be harmed by a context."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuvitals.devices import reasons
from gpuvitals.devices.cuda.client import EXCLUSIVE, CudaWorkerClient
from gpuvitals.devices.model import CudaMemory, Device, SourceState
from gpuvitals.devices.nvml.messages import NOT_SUPPORTED
from gpuvitals.settings import Settings

# A scheduler's epilog may drain a node on which it finds a GPU process. This outlasts one.
IDLE_UNDER_SCHEDULER_SECONDS = 300.0

_MIB = 2**20
_IDLE_BYTES = 64 * _MIB
_LARGEST_CONTEXT = 1024 * _MIB
_SECONDS_BETWEEN_READS = 60.0
# For this long after a read, one small process on the GPU is taken to be our own worker. Its pid
# cannot tell, as the driver may report it from another pid namespace.
_OWN_CONTEXT_SECONDS = 2.0
_OLDEST_EVIDENCE_SECONDS = 1.0


def _skip(reason: str, cause: str) -> SourceState:
    return reasons.skip(
        reason,
        f"{cause}, so no CUDA context was opened; use NVML's free bytes, watch the job with "
        "`gpuvitals run`, or set --cuda.memory=hold",
    )


BUSY = _skip("busy", "the GPU is in use")
ALLOCATED = _skip("allocated", "the GPU is, or may be, allocated to a workload")
UNKNOWN = _skip("not_known_idle", "NVML cannot tell that the GPU is idle")
TOO_SOON = _skip("too_soon", "the GPU was read less than a minute ago")
EMBEDDED = _skip("embedded", "this exporter is embedded in `gpuvitals run`")
RECENTLY_USED = _skip(
    "recently_used", "this node has a scheduler, and the GPU has not been seen idle for 5 minutes"
)


class Scheduler(NamedTuple):
    """The scheduler that allocates this node's GPUs."""

    name: str
    reports_allocations: bool


FindScheduler = Callable[[], Scheduler | None]


@dataclass
class _GpuState:
    result: CudaMemory | SourceState | None = None
    read_at: float = -math.inf
    idle_since: float = math.inf


def why_not_idle(device: Device, allocated: bool, own_context: bool = False) -> SourceState | None:
    """Returns why this GPU does not count as idle, or None if it does."""
    readings = device.readings
    used, mode = readings.get("nvml_used_bytes"), readings.get("compute_mode")
    if mode:
        return EXCLUSIVE
    may_be_mig = device.absent.get("mig_enabled", NOT_SUPPORTED) != NOT_SUPPORTED
    if used is None or mode is None or device.processes is None or may_be_mig:
        return BUSY if device.processes else UNKNOWN
    allowed: float = _IDLE_BYTES
    if "nvml_reserved_bytes" not in readings:  # The old call counts the driver's share as used.
        allowed += readings.get("nvml_total_bytes", 0) / 100
    if own_context:
        busy = len(device.processes) > 1 or used > allowed + _LARGEST_CONTEXT
    else:
        busy = bool(device.processes or used > allowed or readings.get("gpu_utilization_pct"))
    return BUSY if busy else ALLOCATED if allocated else None


class IdleReader:
    def __init__(
        self, settings: Settings, clock: Callable[[], float], find_scheduler: FindScheduler
    ) -> None:
        self._find_scheduler = find_scheduler
        self._client = CudaWorkerClient(settings)
        self._clock = clock
        self._states: dict[str, _GpuState] = {}
        self._reading: str | None = None
        self._start_failure: SourceState | None = None  # Why the worker did not start.
        self._wanted = False  # Whether any GPU still waits for the worker.

    def read(
        self, devices: Sequence[Device], allocated: Collection[str], deadline: float
    ) -> dict[str, CudaMemory | SourceState]:
        """Returns results by UUID. A value is kept while its GPU stays in `devices` and idle."""
        self._collect(deadline=0)
        skips = {d.uuid: self._skip_reason(d, d.uuid in allocated) for d in devices}
        idle = [uuid for uuid, skip in skips.items() if not skip]
        self._keep_only(idle)
        self._wanted = False
        results: dict[str, CudaMemory | SourceState] = {
            d.uuid: skips[d.uuid] or self._value(d, deadline) for d in devices
        }
        if not self._reading and not self._wanted:
            self._client.stop()
        self._client.supervisor.reap()
        return results

    def close(self) -> None:
        self._keep_only(())
        self._client.close()

    def _keep_only(self, idle: Collection[str]) -> None:
        for uuid, state in self._states.items():
            if uuid in idle:
                state.idle_since = min(state.idle_since, self._clock())
                continue
            state.idle_since = math.inf
            if isinstance(state.result, CudaMemory):
                state.result = None
        if self._reading and self._reading not in idle:
            self._client.stop()  # The GPU is wanted, so drop the context, even in mid-read.
            self._reading = None

    def _skip_reason(self, device: Device, allocated: bool) -> SourceState | None:
        since_read = self._clock() - self._states.setdefault(device.uuid, _GpuState()).read_at
        own_context = device.uuid == self._reading or since_read < _OWN_CONTEXT_SECONDS
        return why_not_idle(device, allocated, own_context)

    def _value(self, device: Device, deadline: float) -> CudaMemory | SourceState:
        uuid = device.uuid
        state = self._states[uuid]
        if isinstance(state.result, CudaMemory):
            return state.result
        if uuid == self._reading:
            return reasons.PENDING
        if self._clock() - state.read_at < _SECONDS_BETWEEN_READS:
            return state.result or TOO_SOON
        if skip := self._scheduler_skip_reason(state):
            return skip
        if abs(time.time() - (device.sampled_at or 0)) > _OLDEST_EVIDENCE_SECONDS:
            return UNKNOWN
        if not self._reading and self._load_cuda(deadline) and time.monotonic() < deadline:
            self._client.ask("read", uuid, False)
            self._reading, state.result, state.read_at = uuid, None, self._clock()
            self._collect(deadline)
        self._wanted = self._wanted or self._clock() - state.read_at >= _SECONDS_BETWEEN_READS
        return state.result or self._start_failure or reasons.PENDING

    def _scheduler_skip_reason(self, state: _GpuState) -> SourceState | None:
        scheduler = self._find_scheduler()
        if scheduler is None:
            return None
        if not scheduler.reports_allocations:
            cause = f"{scheduler.name} runs this node, and its GPU allocations cannot be seen"
            return _skip("scheduler", cause)
        is_settled = self._clock() - state.idle_since >= IDLE_UNDER_SCHEDULER_SECONDS
        return None if is_settled else RECENTLY_USED

    def _load_cuda(self, deadline: float) -> bool:
        """Loads CUDA before a GPU is chosen: that can take seconds, in which a job can start."""
        client = self._client
        if client.supervisor.child and not client.busy:
            return True
        if not client.busy and not client.ask("list"):
            self._start_failure = self._start_failure or reasons.hung("an earlier CUDA call")
            return False
        result = client.result(deadline)
        if isinstance(result, SourceState):
            self._start_failure = result
            client.supervisor.back_off()
        elif result is not None:
            self._start_failure = None
            client.supervisor.succeeded()
            return True
        return False

    def _collect(self, deadline: float) -> None:
        if self._reading and (result := self._client.memory(deadline)):
            state = self._states[self._reading]
            state.result, state.read_at = result, self._clock()
            self._reading = None
