"""Holds each XID that needs a reset until there has been one.

NVML does not announce a reset, so any of these counts as one:

- The GPU's energy counter, which starts with the GPU, has gone back.
- The driver asked for a reset and no longer does, or a GPU that fell off the bus answers again.
- The kernel shows that the GPU was started after the XID. Only this needs no earlier sample, so it
  is what serves a `check` that reads an old XID from the kernel log.
- Another GPU is at the address.

A reboot is a new file. The time of a reset is kept too, since the kernel log still has the XID when
the exporter next starts.
"""

import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gpuvitals.devices.health.fault_file import MAX_GPUS, NEVER, GpuRecord, HeldXid, Records, merge
from gpuvitals.devices.health.fault_store import FaultStore
from gpuvitals.devices.health.model import Past, Xid
from gpuvitals.devices.health.xid_catalogue import (
    OFF_THE_BUS,
    URGENT_ACTIONS,
    lasts_until_reset,
    severity_in,
)
from gpuvitals.devices.model import Device, NvLink
from gpuvitals.host.gpu_start import seconds_since_start
from gpuvitals.host.kernel_log import XidReport, stamp_of
from gpuvitals.settings import Settings

_DRAIN_AND_RESET = 4  # A recovery action.
_ENERGY_SAVED_EVERY = 60.0  # Seconds, and only while a fault is held.
_NOTHING = GpuRecord()


class LastingFaults:
    """With no settings, as for a simulated node, it looks at no file."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._settings = settings
        self._store = FaultStore(settings) if settings else None
        self._records: Records = {}
        self._saved: Records = {}  # Of the GPUs that have had a fault. Healthy nodes write nothing.
        self._saved_at = 0.0
        # GPUs whose start has been looked up. None can be reset while it answers us.
        self._start_known: set[str] = set()
        self._last_links: dict[str, tuple[Sequence[NvLink], frozenset[int]]] = {}

    def update(self, devices: Mapping[str, Device], reports: Sequence[XidReport]) -> None:
        """Takes a sample's GPUs, by the address that their XIDs have, and its new XIDs."""
        if self._store and (loaded := self._store.take_loaded()):
            self._records, self._saved = merge(self._records, loaded), loaded | self._saved
            self._start_known.clear()
        now = time.monotonic()
        for report in reports:
            self._hold(report, now)
        for address, device in devices.items():
            if address in self._records or len(self._records) < MAX_GPUS:
                record = self._records.get(address, _NOTHING)
                self._records[address] = self._observed(address, record, device, now)
        if self._store:
            self._save(self._store, devices, now)

    def past_of(self, address: str) -> Past:
        record, boot = self._records.get(address, _NOTHING), time.time() - time.monotonic()
        held = [Xid(code, 1, boot + xid.at, xid.severity) for code, xid in record.xids.items()]
        return Past(tuple(held), boot + record.reset_at, record.links_up)

    def close(self) -> None:
        if self._store:
            self._store.close()

    def _hold(self, report: XidReport, now: float) -> None:
        severity = severity_in(report.line, report.code)
        has_room = report.gpu in self._records or len(self._records) < MAX_GPUS
        if not (lasts_until_reset(report.code, severity) and has_room):
            return
        record = self._records.get(report.gpu, _NOTHING)
        at = now - min(max(time.time() - report.seen_at, 0), -NEVER / 2)
        known = record.xids.get(report.code) or HeldXid(NEVER)
        stamp = stamp_of(report.line)
        if stamp is not None and stamp <= max(known.stamp, record.cleared_stamp):
            return  # An earlier exporter has read this line.
        stamp = known.stamp if stamp is None else min(stamp, -NEVER)
        xids = {**record.xids, report.code: HeldXid(max(at, known.at), severity, stamp)}
        self._records[report.gpu] = replace(record, xids=xids).after_reset(record.reset_at)
        if known.at == NEVER:
            self._start_known.discard(report.gpu)

    def _observed(self, address: str, record: GpuRecord, device: Device, now: float) -> GpuRecord:
        if (
            device.uuid
            and device.uuid != record.uuid
            and (device.nvml.available or not record.uuid)
        ):
            if record.uuid:
                replaced_at = record.energy_at if record.energy_at > NEVER else now
                record = replace(record.after_reset(replaced_at), links_up=frozenset())
            record = replace(record, uuid=device.uuid)
        if _waits_for_reset(device, record):
            record = replace(record, reset_asked_at=now)
        elif record.reset_asked_at > record.reset_at and _needs_no_recovery(device):
            record = record.after_reset(record.reset_asked_at)
        if not device.nvml.available:
            self._start_known.discard(address)
            return record
        record = _with_energy(record, device.readings, now)
        if not (up := self._links_up(address, device)) <= record.links_up:
            record = replace(record, links_up=record.links_up | up)
        if record.xids and self._settings and address not in self._start_known:
            self._start_known.add(address)
            age = seconds_since_start(address, self._settings.sysfs, self._settings.procfs)
            record = record if age is None else record.after_reset(now - max(age, 0))
        return record

    def _links_up(self, address: str, device: Device) -> frozenset[int]:
        """Links are read less often than GPUs are sampled, and stay the same object until then."""
        links, up = self._last_links.get(address, (None, frozenset()))
        if links is not device.nvlinks:
            up = frozenset(link.link for link in device.nvlinks if link.up)
            self._last_links[address] = device.nvlinks, up
        return up

    def _has_lost_links(self, address: str, device: Device | None) -> bool:
        if device is None or len(self._links_up(address, device)) == len(device.nvlinks):
            return False
        were_up = self._records[address].links_up
        return any(not link.up and link.link in were_up for link in device.nvlinks)

    def _save(self, store: FaultStore, devices: Mapping[str, Device], now: float) -> None:
        kept = {
            address: record
            for address, record in self._records.items()
            if record.xids
            or address in self._saved
            or self._has_lost_links(address, devices.get(address))
        }
        held = any(record.xids for record in kept.values())
        if _essentials(kept) != _essentials(self._saved) or (
            held and now - self._saved_at > _ENERGY_SAVED_EVERY
        ):
            self._saved, self._saved_at = kept, now
            store.save(kept)
        store.advance()


def _waits_for_reset(device: Device, record: GpuRecord) -> bool:
    if device.nvml.reason == "lost":  # While GPUs are renumbered, a sound one can seem lost too.
        return OFF_THE_BUS in record.xids
    action = device.readings.get("recovery_action")
    return device.nvml.reason == "reset_required" or action in (*URGENT_ACTIONS, _DRAIN_AND_RESET)


def _needs_no_recovery(device: Device) -> bool:
    untold = device.absent.get("recovery_action") == "not_supported"
    return untold or device.readings.get("recovery_action") == 0


def _with_energy(record: GpuRecord, readings: Mapping[str, float], now: float) -> GpuRecord:
    if (joules := readings.get("energy_joules")) is None:
        return record
    if joules < 0.99 * record.energy_joules:  # Another worker's value can be a few seconds older.
        # The energy dates the reset, so that an XID which came after it is still held.
        age = joules / max(readings.get("power_watts", float("inf")), 1)
        record = record.after_reset(max(record.energy_at, now - age))
    return replace(record, energy_joules=joules, energy_at=now)


def _essentials(records: Records) -> object:
    """Returns the parts whose change is worth a write at once."""
    return {
        address: (each.xids, each.reset_at, each.links_up, each.reset_asked_at > each.reset_at)
        for address, each in records.items()
    }
