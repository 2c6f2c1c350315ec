"""Memory errors, heat, power limits and throttling."""

from functools import partial

from gpuvitals.devices.readings import field_ids
from gpuvitals.devices.readings.declaration import (
    COUNT,
    COUNT_64,
    FLAG,
    LICENSE,
    NvmlCall,
    Reading,
    field,
)

_slow = partial(Reading, collector="health", every=10)
_fixed = partial(Reading, collector="health", every=300)
_CELSIUS = (1, 200)  # A board without the sensor can answer 0.


def _by_kind(
    key: str, ids: tuple[int, int], metric: str, text: str, valid: tuple[int, int] = COUNT
) -> list[Reading]:
    return [
        _slow(
            key.format(kind),
            (field(field_id),),
            valid,
            metric,
            text,
            labels=(("kind", kind),),
            kind="counter",
        )
        for kind, field_id in zip(("corrected", "uncorrected"), ids, strict=True)
    ]


def _damage(key: str, call: NvmlCall, text: str) -> Reading:
    """These flags are raised together with an XID, upon which they are read at once."""
    return _slow(key, (call,), FLAG, f"gpuvitals_{key}", text, every=30)


_THROTTLE_FIELDS = {
    "power_cap": field_ids.PERF_POLICY_POWER,
    "thermal": field_ids.PERF_POLICY_THERMAL,
    "sync_boost": field_ids.PERF_POLICY_SYNC_BOOST,
    "board_limit": field_ids.PERF_POLICY_BOARD_LIMIT,
    "low_utilization": field_ids.PERF_POLICY_LOW_UTILIZATION,
    "reliability": field_ids.PERF_POLICY_RELIABILITY,
    "sw_thermal": field_ids.CLOCKS_EVENT_REASON_SW_THERM_SLOWDOWN,
    "hw_thermal": field_ids.CLOCKS_EVENT_REASON_HW_THERM_SLOWDOWN,
    "hw_power_brake": field_ids.CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN,
}

READINGS = (
    *_by_kind(
        "ecc_{}_errors",
        (field_ids.ECC_SBE_VOL_TOTAL, field_ids.ECC_DBE_VOL_TOTAL),
        "gpuvitals_ecc_errors_total",
        "Memory errors found by ECC since the driver was loaded or the GPU was reset.",
        COUNT_64,
    ),
    *_by_kind(
        "ecc_lifetime_{}_errors",
        (field_ids.ECC_SBE_AGG_TOTAL, field_ids.ECC_DBE_AGG_TOTAL),
        "gpuvitals_ecc_lifetime_errors_total",
        "Memory errors found by ECC in the life of the board.",
        COUNT_64,
    ),
    *_by_kind(
        "remapped_rows_{}",
        (field_ids.REMAPPED_COR, field_ids.REMAPPED_UNC),
        "gpuvitals_remapped_rows_total",
        "Memory rows replaced by spares, by the kind of error behind it. Ampere and later.",
    ),
    _slow(
        "row_remap_pending",
        (field(field_ids.REMAPPED_PENDING),),
        FLAG,
        "gpuvitals_row_remap_pending",
        "Whether a bad memory row waits for a GPU reset to be replaced.",
    ),
    _slow(
        "row_remap_failed",
        (field(field_ids.REMAPPED_FAILURE),),
        FLAG,
        "gpuvitals_row_remap_failed",
        "Whether a bad memory row could not be replaced.",
    ),
    *_by_kind(
        "retired_pages_{}",
        (field_ids.RETIRED_SBE, field_ids.RETIRED_DBE),
        "gpuvitals_retired_pages_total",
        "Memory pages taken out of use, by the kind of error behind it. Before Ampere.",
    ),
    _slow(
        "retired_pages_pending",
        (field(field_ids.RETIRED_PENDING),),
        FLAG,
        "gpuvitals_retired_pages_pending",
        "Whether a bad memory page waits for a GPU reset to be taken out of use.",
    ),
    _damage(
        "sram_threshold_exceeded",
        NvmlCall("nvmlDeviceGetSramEccErrorStatus", part="bThresholdExceeded"),
        "Whether on-chip memory has had more uncorrected errors than NVIDIA allows a board.",
    ),
    _damage(
        "memory_unrepairable",
        NvmlCall("nvmlDeviceGetUnrepairableMemoryFlag_v1"),
        "Whether memory is damaged beyond what the GPU can repair.",
    ),
    _damage(
        "channel_repair_pending",
        NvmlCall("nvmlDeviceGetRepairStatus", part="bChannelRepairPending"),
        "Whether a bad memory channel waits for a GPU reset to be replaced.",
    ),
    _damage(
        "tpc_repair_pending",
        NvmlCall("nvmlDeviceGetRepairStatus", part="bTpcRepairPending"),
        "Whether a bad compute unit (TPC) waits for a GPU reset to be replaced.",
    ),
    _slow(
        "recovery_action",
        (field(field_ids.GET_GPU_RECOVERY_ACTION),),
        (0, 255),
        "gpuvitals_recovery_action",
        "What the driver asks for: 0 nothing, 1 a GPU reset, 2 a reboot, 3 an end to "
        "peer-to-peer traffic, 4 a reset once the jobs have ended, 5 a recovery of the IMEX "
        "domain, 6 a bus reset, 7 a reboot of the whole system.",
    ),
    Reading(
        "clock_events_mask",
        (
            NvmlCall("nvmlDeviceGetCurrentClocksEventReasons"),
            NvmlCall("nvmlDeviceGetCurrentClocksThrottleReasons"),
        ),
        COUNT_64,
        "gpuvitals_throttle_mask",
        "NVML's bit mask of the reasons why clocks are lowered now.",
        collector="health",
    ),
    *(
        _slow(
            f"throttle_{reason}_seconds",
            (field(field_id),),
            (0, 1e9),
            "gpuvitals_throttle_seconds_total",
            "Time with lowered clocks. Reasons overlap, so do not add them up.",
            scale=1e-9,
            labels=(("reason", reason),),
            kind="counter",
        )
        for reason, field_id in _THROTTLE_FIELDS.items()
    ),
    _slow(
        "memory_temperature_celsius",
        (field(field_ids.MEMORY_TEMP),),
        _CELSIUS,
        "gpuvitals_memory_temperature_celsius",
        "Temperature of the GPU's memory.",
    ),
    _slow(
        "temperature_margin_celsius",
        (NvmlCall("nvmlDeviceGetMarginTemperature"),),
        (-100, 200),
        "gpuvitals_temperature_margin_celsius",
        "Degrees left before the GPU slows down to cool off, on boards that have no fixed limit.",
    ),
    _fixed(
        "slowdown_temperature_celsius",
        (NvmlCall("nvmlDeviceGetTemperatureThreshold", (1,)),),
        _CELSIUS,
        "gpuvitals_slowdown_temperature_celsius",
        "The temperature at which the hardware slows the GPU down.",
    ),
    _fixed(
        "shutdown_temperature_celsius",
        (NvmlCall("nvmlDeviceGetTemperatureThreshold", (0,)),),
        _CELSIUS,
        "gpuvitals_shutdown_temperature_celsius",
        "The temperature at which the hardware switches the GPU off.",
    ),
    *(
        _fixed(
            f"{prefix}max_operating_temperature_celsius",
            (NvmlCall("nvmlDeviceGetTemperatureThreshold", (threshold,)),),
            _CELSIUS,
            f"gpuvitals_{prefix}max_operating_temperature_celsius",
            f"The temperature of the {part} at which the driver begins to lower clocks.",
        )
        for prefix, part, threshold in (("", "die", 3), ("memory_", "memory", 2))
    ),
    _slow(
        "fan_speed_pct",
        (NvmlCall("nvmlDeviceGetFanSpeed"),),
        (0, 200),
        "gpuvitals_fan_speed_ratio",
        "The speed that the fan is asked for, as a share of its rated speed. It can exceed 1.",
        metric_divisor=100,
    ),
    _slow(
        "performance_state",
        (NvmlCall("nvmlDeviceGetPerformanceState"),),
        (0, 15),
        "gpuvitals_performance_state",
        "The P-state, from 0 (fastest) to 15.",
    ),
    _slow(
        "power_requested_limit_watts",
        (NvmlCall("nvmlDeviceGetPowerManagementLimit"),),
        (1, 10_000),
        "gpuvitals_power_requested_limit_watts",
        "The power limit that was set. The enforced one can be lower.",
        scale=0.001,
        every=30,
    ),
    *(
        _fixed(
            f"max_{clock}_clock_hertz",
            (NvmlCall("nvmlDeviceGetMaxClockInfo", (clock_type,)),),
            (1, 50e9),
            "gpuvitals_clock_max_hertz",
            "Highest clock frequency.",
            scale=1_000_000,
            labels=(("clock", clock),),
        )
        for clock, clock_type in (("sm", 1), ("memory", 2))
    ),
    _slow(
        "vgpu_licensed",
        (NvmlCall(LICENSE),),
        FLAG,
        "gpuvitals_vgpu_licensed",
        "Whether a virtual GPU holds its licence. Absent where no licence is needed.",
    ),
)
