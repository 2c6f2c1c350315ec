"""One state for each GPU, with its reasons."""

from collections.abc import Iterator, Mapping, Sequence

from gpuvitals.devices.health import fabric
from gpuvitals.devices.health.model import Health, HealthReason, Past, Xid
from gpuvitals.devices.health.nvlink import NvlinkJudge
from gpuvitals.devices.health.throttle import slowing_reasons
from gpuvitals.devices.health.xid_catalogue import RECOVERY_ACTION_CHANGED, describe
from gpuvitals.devices.model import Device

XID_COUNTS_FOR = 900.0  # Seconds. One that needs a reset is held for longer, in `Past`.
_ACTION_READ_WITHIN = 15.0  # Seconds after which the recovery action is newer than its XID.
# These two limits are DCGM's.
_MOST_RETIRED_PAGES = 63
_MOST_UNCORRECTED_ROWS = 512

_OK, _NO_PAST = Health(), Past()
_FAILED, _DEGRADED = "failed", "degraded"
_BY_XID_SEVERITY = {"critical": ("critical_xid", _FAILED), "warning": ("warning_xid", _DEGRADED)}
# The other faults (no permission, a driver upgrade, a bug of ours) say nothing about the GPU.
_BY_FAULT = {
    "lost": "gpu_lost",
    "reset_required": "reset_required",
    "hung": "unresponsive",
    "crashed": "unresponsive",
    "driver_error": "unresponsive",
}
_IF_NOT_ZERO = {
    "row_remap_failed": HealthReason(
        "row_remap_failed", _FAILED, "A bad memory row could not be replaced. Replace the GPU."
    ),
    "memory_unrepairable": HealthReason(
        "memory_unrepairable", _FAILED, "The memory is damaged beyond repair. Replace the GPU."
    ),
    "sram_threshold_exceeded": HealthReason(
        "sram_threshold_exceeded",
        _FAILED,
        "On-chip memory has had more uncorrected errors than NVIDIA allows. Replace the GPU.",
    ),
    "ecc_uncorrected_errors": HealthReason(
        "uncorrected_ecc",
        _DEGRADED,
        "Memory had errors that ECC could not correct. Reset the GPU once its jobs have ended.",
    ),
    "row_remap_pending": HealthReason(
        "row_remap_pending", _DEGRADED, "A bad memory row stays in use until the GPU is reset."
    ),
    "retired_pages_pending": HealthReason(
        "page_retirement_pending",
        _DEGRADED,
        "A bad memory page stays in use until the GPU is reset.",
    ),
    "channel_repair_pending": HealthReason(
        "repair_pending", _DEGRADED, "A bad memory channel stays in use until the GPU is reset."
    ),
    "tpc_repair_pending": HealthReason(
        "repair_pending", _DEGRADED, "A bad compute unit stays in use until the GPU is reset."
    ),
}
_BY_RECOVERY_ACTION = {
    action: HealthReason("reset_required", state, f"The driver asks for {remedy}.")
    for action, state, remedy in (
        (1, _FAILED, "a GPU reset"),
        (2, _FAILED, "a reboot of the node"),
        (3, _DEGRADED, "an end to this GPU's peer-to-peer traffic"),
        (4, _DEGRADED, "a GPU reset once the jobs have ended"),
        (5, _DEGRADED, "a recovery of the IMEX domain"),
        (6, _FAILED, "a reset of the GPU's bus"),
        (7, _FAILED, "a reboot of the whole system"),
    )
}
_NEW_RECOVERY_ACTION = HealthReason(
    "reset_required", _DEGRADED, "The driver asks for a recovery action. `nvidia-smi -q` names it."
)
_THERMAL = HealthReason(
    "thermal_slowdown", _DEGRADED, "The GPU is too hot and has slowed down. Check its cooling."
)
_POWER_BRAKE = HealthReason(
    "power_brake", _DEGRADED, "The machine is braking the GPU. Check its power supplies."
)
_HARDWARE = HealthReason(
    "hardware_slowdown", _DEGRADED, "The hardware has cut the clocks. Check cooling and power."
)
_TOO_MANY_PAGES = HealthReason(
    "memory_worn", _FAILED, "No more bad memory pages can be taken out of use. Replace the GPU."
)
_TOO_MANY_ROWS = HealthReason(
    "memory_worn", _DEGRADED, "Very many memory rows have been replaced. Plan to replace the GPU."
)
_NOT_JOINED = {
    fabric.NOT_STARTED: fabric.Trouble(True, "it has not begun to join"),
    fabric.IN_PROGRESS: fabric.Trouble(False, "it is still joining"),
    fabric.COMPLETED: fabric.Trouble(True, "it could not join"),
}


class HealthJudge:
    """Judges a link by the best that it has been, since many healthy ones are below their maximum.

    GPUs of one model that sit on an NVSwitch fabric are wired alike, so they share one baseline.
    """

    def __init__(self) -> None:
        self._most_lanes: dict[str, float] = {}
        self._nvlinks = NvlinkJudge()
        self._slowed_since: dict[str, float | None] = {}  # The first sample with the bit, by GPU.

    def learn(self, devices: Sequence[Device]) -> None:
        for device in devices:
            self._nvlinks.learn(device)
            lanes, key = device.readings.get("pcie_link_width", 0), _baseline_key(device)
            if lanes > self._most_lanes.get(key, 0):
                self._most_lanes[key] = lanes

    def judge(
        self, device: Device, xids: Sequence[Xid], now: float, past: Past = _NO_PAST
    ) -> Health | None:
        """Returns the GPU's state and its reasons, or None if nothing is known about it."""
        found = [
            *(_from_source(device) if device.nvml.fault else ()),
            *(_from_xids(device, xids, past, now) if xids or past.held_xids else ()),
            *_from_readings(device.readings),
            *self._from_slowdowns(device),
            *self._nvlinks.judge(device, past, now),
            *self._from_pcie(device),
        ]
        if not found:
            return _OK if device.nvml.available else None
        found.sort(key=lambda reason: reason.state != _FAILED)
        first_of_each: dict[str, HealthReason] = {}
        for reason in found:
            first_of_each.setdefault(reason.code, reason)
        return Health(found[0].state, tuple(first_of_each.values()))

    def _from_slowdowns(self, device: Device) -> Iterator[HealthReason]:
        # The power cap is left out: a busy, healthy GPU runs into it all the time.
        slowing = slowing_reasons(device.readings)
        if "sw_thermal" in slowing or "hw_thermal" in slowing:
            yield _THERMAL
        if "hw_power_brake" in slowing:
            yield _POWER_BRAKE
        # The bare bit is also set for a moment when the P-state or a clock changes.
        if "hw_slowdown" not in slowing:
            self._slowed_since.pop(device.uuid, None)
        elif self._slowed_since.setdefault(device.uuid, device.sampled_at) != device.sampled_at:
            yield from () if {"hw_thermal", "hw_power_brake"} & set(slowing) else (_HARDWARE,)

    def _from_pcie(self, device: Device) -> Iterator[HealthReason]:
        readings = device.readings
        lanes, best = (
            readings.get("pcie_link_width"),
            self._most_lanes.get(_baseline_key(device), 0),
        )
        # A GPU that has stepped down to save power may give up lanes as well.
        if lanes is not None and lanes < best and readings.get("performance_state", 0) <= 2:
            detail = f"PCIe runs on {lanes:.0f} of {best:.0f} lanes. Check the slot and riser."
            yield HealthReason("pcie_narrow", _DEGRADED, detail)


def _baseline_key(device: Device) -> str:
    return device.name if "fabric_state" in device.readings else device.uuid


def _from_source(device: Device) -> Iterator[HealthReason]:
    if code := _BY_FAULT.get(device.nvml.reason or ""):
        yield HealthReason(code, _FAILED, f"No readings: {device.nvml.detail}.")


def _from_xids(
    device: Device, xids: Sequence[Xid], past: Past, now: float
) -> Iterator[HealthReason]:
    since = max(now - XID_COUNTS_FOR, past.reset_at)
    recent = [x for x in xids if x.last_seen_at > since and not _is_outdated(x, device, now)]
    for xid in sorted([*past.held_xids, *recent], key=lambda xid: -xid.last_seen_at):
        severity, meaning, action = describe(xid.code, xid.severity)
        if severity in _BY_XID_SEVERITY:
            yield HealthReason(*_BY_XID_SEVERITY[severity], f"XID {xid.code}: {meaning}. {action}")


def _is_outdated(xid: Xid, device: Device, now: float) -> bool:
    """Whether it only announces a recovery action, which the reading of it now tells better."""
    action = device.readings.get("recovery_action")
    if xid.code != RECOVERY_ACTION_CHANGED or action is None:
        return False
    # NVML's event has the action read at once. A line in the kernel log alone does not.
    return bool(action) or not xid.severity or now - xid.last_seen_at > _ACTION_READ_WITHIN


def _from_readings(readings: Mapping[str, float]) -> Iterator[HealthReason]:
    for key in filter(readings.get, _IF_NOT_ZERO):
        yield _IF_NOT_ZERO[key]
    if action := readings.get("recovery_action"):
        yield _BY_RECOVERY_ACTION.get(int(action), _NEW_RECOVERY_ACTION)
    pages = readings.get("retired_pages_corrected", 0) + readings.get(
        "retired_pages_uncorrected", 0
    )
    if pages >= _MOST_RETIRED_PAGES:
        yield _TOO_MANY_PAGES
    if readings.get("remapped_rows_uncorrected", 0) >= _MOST_UNCORRECTED_ROWS:
        yield _TOO_MANY_ROWS
    if readings.get("fabric_healthy") == 0:
        yield _from_fabric(readings)


def _from_fabric(readings: Mapping[str, float]) -> HealthReason:
    mask, summary, state = (
        int(readings.get(f"fabric_{name}", 0))
        for name in ("health_mask", "health_summary", "state")
    )
    # The mask and the summary mean something only once the registration has ended.
    troubles = fabric.troubles(mask, summary) if state == fabric.COMPLETED else []
    troubles = troubles or [_NOT_JOINED.get(state, fabric.Trouble(False, "the cause is not known"))]
    detail = (
        f"The GPU has no full place in the NVSwitch fabric: {'; '.join(t.text for t in troubles)}. "
        "Check nvidia-fabricmanager."
    )
    stops_jobs = any(trouble.stops_jobs for trouble in troubles)
    return HealthReason("fabric_unhealthy", _FAILED if stops_jobs else _DEGRADED, detail)
