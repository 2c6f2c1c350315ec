"""One state for each GPU, with its reasons."""

from collections.abc import Iterator, Mapping, Sequence

from gpuvitals.devices.health.model import Health, HealthReason, Xid
from gpuvitals.devices.health.throttle import slowing_reasons
from gpuvitals.devices.health.xid_catalogue import describe
from gpuvitals.devices.model import Device

XID_COUNTS_FOR = 900.0  # Seconds. Lasting damage shows in readings of its own.

_OK = Health()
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
_FABRIC = HealthReason(
    "fabric_unhealthy",
    _DEGRADED,
    "The GPU has no full place in the NVSwitch fabric. Check nvidia-fabricmanager.",
)


class HealthJudge:
    """Judges a link by the best that it has been, since many healthy ones are below their maximum.

    GPUs of one model that sit on an NVSwitch fabric are wired alike, so they share one baseline.
    """

    def __init__(self) -> None:
        self._best: dict[tuple[str, str], float] = {}

    def learn(self, devices: Sequence[Device]) -> None:
        for device in devices:
            for key in ("pcie_link_width", "nvlink_links_up"):
                if (value := device.readings.get(key, 0)) > self._best_of(device, key):
                    self._best[_baseline_key(device), key] = value

    def judge(self, device: Device, xids: Sequence[Xid], now: float) -> Health | None:
        """Returns the GPU's state and its reasons, or None if nothing is known about it."""
        found = [
            *(_from_source(device) if device.nvml.fault else ()),
            *(_from_xids(xids, now) if xids else ()),
            *_from_readings(device.readings),
            *self._from_links(device),
        ]
        if not found:
            return _OK if device.nvml.available else None
        found.sort(key=lambda reason: reason.state != _FAILED)
        first_of_each: dict[str, HealthReason] = {}
        for reason in found:
            first_of_each.setdefault(reason.code, reason)
        return Health(found[0].state, tuple(first_of_each.values()))

    def _best_of(self, device: Device, key: str) -> float:
        return self._best.get((_baseline_key(device), key), 0)

    def _from_links(self, device: Device) -> Iterator[HealthReason]:
        readings = device.readings
        links, best = readings.get("nvlink_links_up"), self._best_of(device, "nvlink_links_up")
        if links is not None and links < best:
            detail = f"Only {links:.0f} of {best:.0f} NVLinks are up. Drain and reset the GPU."
            yield HealthReason("nvlink_down", _DEGRADED, detail)
        lanes, best = readings.get("pcie_link_width"), self._best_of(device, "pcie_link_width")
        # A GPU that has stepped down to save power may give up lanes as well.
        if lanes is not None and lanes < best and readings.get("performance_state", 0) <= 2:
            detail = f"PCIe runs on {lanes:.0f} of {best:.0f} lanes. Check the slot and riser."
            yield HealthReason("pcie_narrow", _DEGRADED, detail)


def _baseline_key(device: Device) -> str:
    return device.name if "fabric_state" in device.readings else device.uuid


def _from_source(device: Device) -> Iterator[HealthReason]:
    if code := _BY_FAULT.get(device.nvml.reason or ""):
        yield HealthReason(code, _FAILED, f"No readings: {device.nvml.detail}.")


def _from_xids(xids: Sequence[Xid], now: float) -> Iterator[HealthReason]:
    for xid in sorted(xids, key=lambda xid: -xid.last_seen_at):
        severity, meaning, action = describe(xid.code)
        if severity in _BY_XID_SEVERITY and now - xid.last_seen_at < XID_COUNTS_FOR:
            yield HealthReason(*_BY_XID_SEVERITY[severity], f"XID {xid.code}: {meaning}. {action}")


def _from_readings(readings: Mapping[str, float]) -> Iterator[HealthReason]:
    for key in filter(readings.get, _IF_NOT_ZERO):
        yield _IF_NOT_ZERO[key]
    if action := readings.get("recovery_action"):
        yield _BY_RECOVERY_ACTION.get(int(action), _NEW_RECOVERY_ACTION)
    if readings.get("fabric_healthy") == 0:
        yield _FABRIC
    # The power cap is left out: a busy, healthy GPU runs into it all the time.
    slowing = slowing_reasons(readings)
    if "sw_thermal" in slowing or "hw_thermal" in slowing:
        yield _THERMAL
    if "hw_power_brake" in slowing:
        yield _POWER_BRAKE
    if "hw_slowdown" in slowing and not {"hw_thermal", "hw_power_brake"} & set(slowing):
        yield _HARDWARE
