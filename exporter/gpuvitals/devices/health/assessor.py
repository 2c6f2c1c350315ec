"""Adds what one sample cannot tell: XID counts, the recent past, and each GPU's health."""

import logging
import time
from collections.abc import Sequence

from msgspec.structs import replace

from gpuvitals.devices import reasons
from gpuvitals.devices.health.lasting import LastingFaults
from gpuvitals.devices.health.model import Past, Xid
from gpuvitals.devices.health.recent import RecentValues
from gpuvitals.devices.health.rules import HealthJudge
from gpuvitals.devices.health.xid_catalogue import describe
from gpuvitals.devices.health.xid_ledger import XidLedger
from gpuvitals.devices.model import Device, Driver
from gpuvitals.devices.nvml.messages import XID_EVENTS
from gpuvitals.host.kernel_log import KernelLog, XidReport

_log = logging.getLogger(__name__)


class HealthAssessor:
    def __init__(
        self,
        window: float,
        kernel_log: KernelLog | None = None,
        lasting: LastingFaults | None = None,
    ) -> None:
        self._lasting = lasting or LastingFaults()
        self._window = window
        self._kernel_log = kernel_log
        self._ledger = XidLedger()
        self._judge = HealthJudge()
        self._recent: dict[tuple[int, str], RecentValues] = {}

    def assess(
        self, driver: Driver, devices: Sequence[Device], events: Sequence[XidReport]
    ) -> tuple[Driver, tuple[Device, ...]]:
        """Adds health to a sample. `events` are NVML's XIDs since the last call, by UUID."""
        reports = self._count_xids(devices, events)
        self._lasting.update({_address(device): device for device in devices}, reports)
        xids = self._ledger.by_gpu
        now = time.time()
        self._judge.learn(devices)
        assessed = tuple(self._assessed(device, now) for device in devices)
        if xids and driver.state is not reasons.PENDING:
            strays = xids.keys() - map(_address, devices)
            driver = replace(driver, stray_xids={gpu: xids[gpu] for gpu in sorted(strays)})
        return driver, assessed

    def close(self) -> None:
        self._lasting.close()
        if self._kernel_log:
            self._kernel_log.close()

    def _count_xids(
        self, devices: Sequence[Device], events: Sequence[XidReport]
    ) -> list[XidReport]:
        reports = self._kernel_log.poll() if self._kernel_log else []
        if events:
            addresses = {device.uuid: _address(device) for device in devices}
            reports += [event._replace(gpu=addresses.get(event.gpu, event.gpu)) for event in events]
        for gpu, code in dict.fromkeys((xid.gpu, xid.code) for xid in self._ledger.add(reports)):
            severity = next(
                (x.severity for x in self._ledger.by_gpu.get(gpu, ()) if x.code == code), ""
            )
            _log.warning(
                "XID %d on the GPU at %s: %s. %s", code, gpu, *describe(code, severity)[1:]
            )
        return reports

    def _assessed(self, device: Device, now: float) -> Device:
        xids = self._ledger.by_gpu.get(_address(device), ())
        past = self._lasting.past_of(_address(device))
        return replace(
            device,
            readings={**device.readings, **self._summary(device)},
            xids=_as_held(xids, past) if past.held_xids else xids,
            xid_sources=self._xid_sources(device),
            health=self._judge.judge(device, xids, now, past),
        )

    def _summary(self, device: Device) -> dict[str, float]:
        if not device.readings:
            return {}
        key = device.index, device.uuid
        if key not in self._recent:
            self._recent[key] = RecentValues(self._window)
        return self._recent[key].add(time.monotonic(), device.readings)

    def _xid_sources(self, device: Device) -> tuple[str, ...]:
        sources = ("nvml",) if device.nvml.available and XID_EVENTS not in device.absent else ()
        if self._kernel_log and not self._kernel_log.problem and device.pci_bus_id:
            return (*sources, "kernel_log")
        return sources


def _as_held(xids: Sequence[Xid], past: Past) -> tuple[Xid, ...]:
    """Keeps a fatal XID fatal through later ones, and shows one that only the state file knows."""
    shown = {xid.code: xid for xid in xids}
    for held in past.held_xids:
        known = shown.get(held.code) or replace(held, last_seen_at=round(held.last_seen_at))
        shown[held.code] = replace(known, severity=held.severity)
    return tuple(shown[code] for code in sorted(shown))


def _address(device: Device) -> str:
    """Returns the key for a GPU's XIDs. The kernel log knows only its PCI address."""
    return device.pci_bus_id or device.uuid or f"index {device.index}"
