"""Our health reasons, sorted under DCGM's health watches."""

from collections.abc import Iterator

from gpuvitals.devices.model import Device

_RESULTS = {"degraded": 10, "failed": 20}  # DCGM's WARN and FAIL. PASS is 0.

# A watch passes only where we have the reading that it is judged by.
_JUDGED_BY = {
    "PCIE": "pcie_link_width",
    "NVLINK": "nvlink_links_up",
    "MEM": "ecc_uncorrected_errors",
    "THERMAL": "clock_events_mask",
    "POWER": "clock_events_mask",
}
_INCIDENTS = {
    "pcie_narrow": ("PCIE", "PCIE_WIDTH"),
    "pcie_slow": ("PCIE", "PCIE_GENERATION"),
    "pcie_errors": ("PCIE", "PCI_REPLAY_RATE"),
    "nvlink_down": ("NVLINK", "NVLINK_DOWN"),
    "nvlink_errors": ("NVLINK", "NVLINK_ERROR_THRESHOLD"),
    "fabric_unhealthy": ("NVLINK", "UNKNOWN"),
    "memory_unrepairable": ("MEM", "FAULTY_MEMORY"),
    "sram_threshold_exceeded": ("MEM", "SRAM_THRESHOLD"),
    "memory_worn": ("MEM", "RETIRED_PAGES_LIMIT"),
    "repair_pending": ("MEM", "UNKNOWN"),
    "uncorrected_ecc": ("MEM", "VOLATILE_DBE_DETECTED"),
    "row_remap_failed": ("MEM", "ROW_REMAP_FAILURE"),
    "row_remap_pending": ("MEM", "PENDING_ROW_REMAP"),
    "page_retirement_pending": ("MEM", "PENDING_PAGE_RETIREMENTS"),
    "thermal_slowdown": ("THERMAL", "CLOCK_THROTTLE_THERMAL"),
    "power_brake": ("POWER", "CLOCK_THROTTLE_POWER"),
    "hardware_slowdown": ("POWER", "THROTTLING_VIOLATION"),
    "critical_xid": ("DRIVER", "XID_ERROR"),
    "warning_xid": ("DRIVER", "XID_ERROR"),
}
_OTHER = ("DRIVER", "UNKNOWN")


def health_series(device: Device) -> Iterator[tuple[dict[str, str], float]]:
    """Yields labels and a value for each watch that can be judged, from its worst reason."""
    if device.health is None:
        return
    watches = {watch: ("OK", 0) for watch, key in _JUDGED_BY.items() if key in device.readings}
    if device.nvml.available:
        watches["DRIVER"] = ("OK", 0)
    for reason in reversed(device.health.reasons):
        watch, code = _INCIDENTS.get(reason.code, _OTHER)
        watches[watch] = code, _RESULTS[reason.state]
    for watch, (code, result) in watches.items():
        yield {"health_watch": watch, "health_error_code": f"DCGM_FR_{code}"}, result
