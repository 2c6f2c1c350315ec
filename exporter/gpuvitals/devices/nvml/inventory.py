"""Remembers the GPUs that were seen, so that one that is down still has its name."""

import logging
import marshal
import time
from collections.abc import Mapping
from operator import itemgetter

from gpuvitals.devices import reasons
from gpuvitals.devices.model import AVAILABLE, Device, MigInstance, NvLink, Process, SourceState
from gpuvitals.devices.nvml.client import Outcome
from gpuvitals.devices.nvml.messages import MAX_GPUS, OUT_OF_RANGE, GpuIdentity, GpuReport

_log = logging.getLogger(__name__)

_listing = itemgetter("processes", "process_instances", "process_activity")


class _SlowReadings:
    """Unmarshals each tier only when it has changed."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self.absent: dict[str, str] = {}
        self._marshalled: list[bytes] = []
        self._tiers: dict[bytes, tuple[dict[str, float], dict[str, str]]] = {}

    def take(self, tiers: list[bytes]) -> None:
        if tiers == self._marshalled:
            return
        self._marshalled, self.values, self.absent = tiers, {}, {}
        self._tiers = {data: self._tiers.get(data) or marshal.loads(data) for data in tiers}
        for values, absent in self._tiers.values():
            self.values.update(values)
            self.absent.update(absent)


class _Gpu:
    def __init__(self) -> None:
        self.index = 0
        self.identity = GpuIdentity(uuid="")
        self.state = reasons.PENDING
        self._report: GpuReport | None = None
        self._fresh_at = time.monotonic()
        self._slow = _SlowReadings()
        self._processes: tuple[Process, ...] | None = None
        self._nvlinks: tuple[NvLink, ...] = ()
        self._peaks: dict[int, int] = {}
        self._rejected: dict[str, int] = {}

    def take(self, report: GpuReport, lifetime: float) -> None:
        if time.monotonic() - report["began"] > lifetime:
            return  # This pass had hung, so its readings are stale.
        if self.state is not AVAILABLE:
            self._change_to(AVAILABLE)
        self._slow.take(report["slow"])
        # Copying the large part is quicker than adding it to the small one.
        report["readings"] = self._slow.values | report["readings"]
        report["absent"] = self._slow.absent | report["absent"]
        if self._report is None or report["nvlinks"] != self._report["nvlinks"]:
            self._nvlinks = tuple(NvLink(*link) for link in marshal.loads(report["nvlinks"]))
        if self._report is None or _listing(report) != _listing(self._report):
            self._processes = self._with_peaks(report)
        self._report, self._fresh_at = report, report["began"]
        if OUT_OF_RANGE in report["absent"].values():
            wrong = (key for key, reason in report["absent"].items() if reason == OUT_OF_RANGE)
            self._rejected = self._rejected | {key: self._rejected.get(key, 0) + 1 for key in wrong}

    def drop(self, state: SourceState) -> None:
        self._change_to(state)
        self._report, self._fresh_at = None, time.monotonic()

    def expire(self, lifetime: float) -> None:
        if not self.state.fault and time.monotonic() - self._fresh_at > lifetime:
            self.drop(reasons.EXPIRED)

    def _change_to(self, state: SourceState) -> None:
        name = f"GPU {self.index} {self.identity['uuid']}".strip()
        if state.fault and state.reason != self.state.reason:
            _log.warning("%s is down: %s", name, state.detail)
        elif state.available and self.state.fault:
            _log.info("%s is back", name)
        self.state = state

    def _with_peaks(self, report: GpuReport) -> tuple[Process, ...] | None:
        memory = report["processes"]
        if memory is None:
            return None
        before = self._peaks
        self._peaks = {
            pid: max(used or 0, before.get(pid, 0))
            for pid, used in memory.items()
            if used is not None or pid in before
        }
        instances, activity = report["process_instances"], report["process_activity"]
        return tuple(
            Process(pid, memory[pid], self._peaks.get(pid), instances.get(pid), activity.get(pid))
            for pid in sorted(memory)
        )

    def device(self) -> Device:
        if self._report is None:
            return Device(self.index, nvml=self.state, rejected=self._rejected, **self.identity)
        return Device(
            self.index,
            sampled_at=self._report["sampled_at"],
            readings=self._report["readings"],
            absent=self._report["absent"],
            rejected=self._rejected,
            processes=self._processes,
            instances=tuple([MigInstance(**each) for each in self._report["instances"]]),
            nvlinks=self._nvlinks,
            **self.identity,
        )


class GpuInventory:
    """Builds a Device for each known GPU. A reading is dropped after `lifetime` seconds."""

    def __init__(self, lifetime: float) -> None:
        self._lifetime = lifetime
        # By UUID and occurrence, since a faulty or virtual node can list one UUID twice. A GPU
        # that has never told its UUID goes by its index.
        self._gpus: dict[tuple[str, int], _Gpu] = {}
        self._readable: dict[int, bool] = {}  # By index, as of its last outcome.

    def update(
        self, count: int, identities: Mapping[int, GpuIdentity], outcomes: Mapping[int, Outcome]
    ) -> None:
        self._readable |= {i: not isinstance(each, SourceState) for i, each in outcomes.items()}
        listed = set()
        occurrences: dict[str, int] = {}
        for index, identity in self._named(count, identities).items():
            uuid = identity["uuid"]
            occurrences[uuid] = occurrences.get(uuid, 0) + 1
            key = (uuid, occurrences[uuid] if uuid else index)
            listed.add(key)
            gpu = self._gpus.get(key) or self._gpus.setdefault(key, _Gpu())
            gpu.index = index
            gpu.identity.update(identity)
            outcome = outcomes.get(index)
            if isinstance(outcome, SourceState):
                gpu.drop(outcome)
            elif outcome is not None:
                gpu.take(outcome, self._lifetime)
            elif gpu.state is reasons.PAUSED:
                gpu.drop(reasons.PENDING)
            gpu.expire(self._lifetime)

        # Virtual GPUs can come and go for ever, so only the newest are remembered.
        gone = [key for key in reversed(self._gpus) if key not in listed]
        for place, key in enumerate(gone):
            if key[0] and key[1] == 1 and place < MAX_GPUS:
                self._gpus[key].drop(reasons.MISSING)
            else:
                del self._gpus[key]

    def _named(self, count: int, identities: Mapping[int, GpuIdentity]) -> dict[int, GpuIdentity]:
        """Returns the GPU at each index. A renumbering can leave an unreadable one misnamed."""
        named = {index: identities.get(index) or GpuIdentity(uuid="") for index in range(count)}
        unreadable = [index for index in named if not self._readable.get(index, True)]
        if not unreadable:
            return named
        answering = {each["uuid"] for index, each in named.items() if index not in unreadable}
        unlisted = {uuid for uuid, _ in self._gpus if uuid} - {e["uuid"] for e in named.values()}
        for index in unreadable:
            # A known GPU is missing, so this index must be it. It is already shown as lost.
            if unlisted and named[index]["uuid"] in answering - {""}:
                del named[index]
        return named

    def drop_all(self, state: SourceState) -> None:
        for gpu in self._gpus.values():
            gpu.drop(state)

    def devices(self) -> tuple[Device, ...]:
        # NVML counts GPUs that a device cgroup hides from us. They are someone else's.
        ours = [
            gpu.device()
            for gpu in self._gpus.values()
            if gpu.identity["uuid"] or gpu.state.reason != "no_permission"
        ]
        return tuple(sorted(ours, key=lambda device: (device.index, device.uuid)))
