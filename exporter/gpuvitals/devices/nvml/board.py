"""Reads everything about the GPU at one index, in one pass."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from gpuvitals.devices.channel import ParentChannel
from gpuvitals.devices.health.throttle import slowing_reasons
from gpuvitals.devices.health.xid_catalogue import describe
from gpuvitals.devices.nvml import messages
from gpuvitals.devices.nvml.calls import CallError, Nvml
from gpuvitals.devices.nvml.events import Event, HandleNames, XidWatch
from gpuvitals.devices.nvml.identity import describe_board, read_uuid
from gpuvitals.devices.nvml.links import PcieMeter
from gpuvitals.devices.nvml.messages import GpuIdentity, GpuReport, ReadOptions
from gpuvitals.devices.nvml.mig import MigMode, MigReader
from gpuvitals.devices.nvml.nvlinks import NvlinkReader
from gpuvitals.devices.nvml.process_activity import ProcessActivity
from gpuvitals.devices.nvml.processes import Listing, ProcessLister, ScrambledListError
from gpuvitals.devices.nvml.scalars import ScalarReader
from gpuvitals.devices.nvml.schedule import Cadence, SlowReadings
from gpuvitals.devices.readings import READINGS, Reading
from gpuvitals.devices.readings.declaration import GPM, NVLINK_COUNTERS, NVLINK_STATES, PCIE_METER
from gpuvitals.devices.readings.device import MIG_MODE

# These are numbers of samples, as in `Reading.every`.
_HANDLE_EVERY = 30
_CLOCKS_EVERY = 5
_ERRORS_EVERY = 30

_FROM_DRIVER = tuple(reading for reading in READINGS if reading.calls)
_WITHOUT_GPM = tuple(
    reading._replace(calls=calls)
    for reading in READINGS
    if (calls := tuple(call for call in reading.calls if call.function != GPM))
)
_ONLY_GPM = {reading.key for reading in _FROM_DRIVER} - {reading.key for reading in _WITHOUT_GPM}


def _readings_for(options: ReadOptions) -> Sequence[Reading]:
    readings = _FROM_DRIVER if options["gpm"] else _WITHOUT_GPM
    if not options["holds_contexts"]:
        return readings
    # Our context would lock a job out of a GPU that is made exclusive, so that must show at once.
    return [each._replace(every=1) if each.key == "compute_mode" else each for each in readings]


class _Readers:
    """The readers that keep state between passes. They are replaced together after a fault."""

    def __init__(self, nvml: Nvml, readings: Sequence[Reading], pcie_meter: PcieMeter) -> None:
        self.fast = ScalarReader(nvml, [each for each in readings if each.every == 1], vital=True)
        self.nvlinks = NvlinkReader(nvml)
        slow = [each for each in readings if each.every > 1 and each.key != MIG_MODE.key]
        queries: dict[str, Callable[..., Any]] = {
            PCIE_METER: pcie_meter,
            NVLINK_STATES: self.nvlinks.states,
            NVLINK_COUNTERS: self.nvlinks.counters,
        }
        self.slow = SlowReadings(nvml, slow, queries)
        self.mig_mode = MigMode(nvml, MIG_MODE)
        self.mig = MigReader(nvml, readings)
        self.processes = ProcessLister(nvml)
        self.process_activity = ProcessActivity(nvml)
        self.mig_enabled: float | None = None


class BoardReader:
    """Reads one GPU. It sends identity and XIDs at once, as the next call may never return."""

    def __init__(
        self, channel: ParentChannel, index: int, options: ReadOptions, names: HandleNames
    ) -> None:
        self._channel = channel
        self._index = index
        self._nvml = Nvml(channel.call_slot(index + 1))
        self._pcie_meter = PcieMeter(Nvml(channel.call_slot(index + 1 + messages.MAX_GPUS)))
        self._readings, self._timeout = _readings_for(options), options["timeout"]
        self._switched_off = (
            {} if options["gpm"] else dict.fromkeys(_ONLY_GPM, messages.SWITCHED_OFF)
        )
        self._uuid: str | None = None
        self._names = names
        self._handle: object = None
        self._count = 0  # How many GPUs there were when the handle was looked up.
        self._lookup = Cadence(_HANDLE_EVERY)
        self._slowing: set[str] = set()
        self._xids = XidWatch(self._nvml, names, self._send_xids)
        self._readers = _Readers(self._nvml, self._readings, self._pcie_meter)

    def read(self, count: int) -> GpuReport:
        """Takes the number of GPUs. Raises CallError or DownError if this one cannot be read."""
        began = time.monotonic()
        report = self._attempt(count)
        if time.monotonic() - began < self._timeout:
            return report
        # Another worker may have read the GPU meanwhile, and its counters must not seem to fall.
        self._reset_readers()
        return self._attempt(count)

    def _attempt(self, count: int) -> GpuReport:
        began, sampled_at = time.monotonic(), time.time()
        self._xids.drain()
        try:
            return self._pass(self._current_handle(count), began, sampled_at)
        except Exception:
            self._lookup.hurry()
            self._reset_readers()  # No value from before a fault may be shown after it.
            raise

    def _current_handle(self, count: int) -> object:
        """Looks the index up again when it may mean another GPU: after one has come or gone."""
        if self._lookup.due() or count != self._count:
            self._handle = self._nvml.call("nvmlDeviceGetHandleByIndex", self._index)
            uuid = read_uuid(self._nvml, self._handle)
            self._names.add(self._handle, uuid)
            if uuid != self._uuid:
                self._identify(self._handle, uuid)
            self._count = count
        return self._handle

    def _pass(self, handle: object, began: float, sampled_at: float) -> GpuReport:
        self._xids.register(handle)

        readings, absent = self._scalars(handle)
        if self._xids.problem:
            absent[messages.XID_EVENTS] = self._xids.problem
        report = GpuReport(
            began=began,
            sampled_at=sampled_at,
            readings=readings,
            absent=absent,
            slow=self._readers.slow.read(handle),
            processes=None,
            process_instances={},
            process_activity={},
            instances=[],
            nvlinks=self._readers.nvlinks.report(),
        )
        if readings.get("mig_enabled"):
            try:
                report["instances"] = self._readers.mig.read(handle)
            except CallError as error:
                absent[messages.MIG_INSTANCES] = error.reason
            else:
                if self._readers.mig.some_refused:
                    absent[messages.MIG_INSTANCES] = "no_permission"
        self._add_processes(handle, report)
        return report

    def _scalars(self, handle: object) -> tuple[dict[str, float], dict[str, str]]:
        readings, absent = self._fast_scalars(handle)
        mig_enabled = readings.get("mig_enabled")
        if mig_enabled is not None and self._readers.mig_enabled not in (None, mig_enabled):
            self._reset_readers()  # The mode decides what is supported.
            readings, absent = self._fast_scalars(handle)
        if mig_enabled is not None:
            self._readers.mig_enabled = mig_enabled
        # A busy GPU is in and out of its power cap all the time. Any other slowdown is news.
        slowing = {*slowing_reasons(readings)} - {"power_cap"}
        if slowing != self._slowing:
            self._slowing = slowing
            self._readers.slow.hurry(up_to=_CLOCKS_EVERY)
        absent.update(self._switched_off)
        return readings, absent

    def _fast_scalars(self, handle: object) -> tuple[dict[str, float], dict[str, str]]:
        readings, absent = self._readers.fast.read(handle)
        self._readers.mig_mode.add_to(handle, readings, absent)
        return readings, absent

    def _add_processes(self, handle: object, report: GpuReport) -> None:
        try:
            memory, instances = self._list_processes(handle, report["readings"])
        except CallError as error:
            report["absent"][messages.PROCESSES] = error.reason
        except ScrambledListError:
            report["absent"][messages.PROCESSES] = messages.OUT_OF_RANGE
        else:
            report["processes"] = memory
            report["process_instances"] = instances if report["readings"].get("mig_enabled") else {}
            report["process_activity"] = self._readers.process_activity.read(handle, memory)

    def _list_processes(self, handle: object, readings: dict[str, float]) -> Listing:
        try:
            return self._readers.processes.of_board(handle, readings.get("nvml_used_bytes"))
        except CallError as error:
            # Under MIG the board's list needs privilege, and those of the instances do not.
            if not (error.lasting and self._readers.mig.handles):
                raise
        return self._readers.processes.of_instances(self._readers.mig.handles)

    def _identify(self, handle: object, uuid: str) -> None:
        identity = GpuIdentity(uuid=uuid)
        self._channel.send("identity", self._index, identity)
        for known in describe_board(self._nvml, handle):
            identity.update(known)
            self._channel.send("identity", self._index, identity)
        if self._uuid is not None:
            self._xids.close()
            self._reset_readers()
        self._uuid = uuid

    def _reset_readers(self) -> None:
        old, self._readers = self._readers, _Readers(self._nvml, self._readings, self._pcie_meter)
        self._pcie_meter.forget()
        old.slow.close()
        old.mig.close()

    def _send_xids(self, events: list[Event], since: float, until: float) -> None:
        self._channel.send("xids", self._index, events, since, until)
        if any(describe(code).severity != "application" for _, code in events):
            self._readers.slow.hurry(up_to=_ERRORS_EVERY)  # These readings say what it did.
