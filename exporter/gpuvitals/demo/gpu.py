"""The readings of one simulated H100. The figures follow recordings of real ones."""

import math
import random
from collections import defaultdict

from gpuvitals.devices.model import NvLink

MIB = 2**20
TOTAL_BYTES = 81559 * MIB
RESERVED_BYTES = 480 * MIB

_MHZ = 1_000_000
_LINKS = 18
_NOISY_LINK = 7  # The hot GPU sends a few packets again on this link, which is no fault yet.
_IDLE, _POWER_CAP, _SW_THERMAL = 0x1, 0x4, 0x20
_STEADY = {
    "nvml_reserved_bytes": RESERVED_BYTES,
    "nvml_total_bytes": TOTAL_BYTES,
    "power_limit_watts": 700,
    "power_requested_limit_watts": 700,
    "memory_clock_hertz": 2619 * _MHZ,
    "max_memory_clock_hertz": 2619 * _MHZ,
    "max_sm_clock_hertz": 1980 * _MHZ,
    "pcie_link_generation": 5,
    "pcie_link_max_generation": 5,
    "pcie_link_width": 16,
    "pcie_link_max_width": 16,
    "pcie_replays": 9,
    "fabric_state": 3,
    "fabric_healthy": 1,
    "bar1_total_bytes": 131072 * MIB,
    "bar1_used_bytes": 2 * MIB,
    # A real H100 gives these two only as distances from its limit, which is 87 here.
    "slowdown_temperature_celsius": 89,
    "shutdown_temperature_celsius": 95,
} | dict.fromkeys(
    [
        "compute_mode",
        "performance_state",
        "recovery_action",
        "sram_threshold_exceeded",
        "memory_unrepairable",
        "channel_repair_pending",
        "tpc_repair_pending",
        "ecc_corrected_errors",
        "ecc_uncorrected_errors",
        "ecc_lifetime_corrected_errors",
        "ecc_lifetime_uncorrected_errors",
        "throttle_sync_boost_seconds",
        "throttle_hw_thermal_seconds",
        "throttle_hw_power_brake_seconds",
        "throttle_board_limit_seconds",
        "throttle_low_utilization_seconds",
        "throttle_reliability_seconds",
    ],
    0,
)
_STEADY_WITHOUT_MIG = {"nvlink_links_up": _LINKS} | dict.fromkeys(
    [
        "encoder_utilization_pct",
        "decoder_utilization_pct",
        "remapped_rows_corrected",
        "remapped_rows_uncorrected",
        "row_remap_pending",
        "row_remap_failed",
        "nvlink_links_down",
        "nvlink_crc_errors",
        "nvlink_recovery_errors",
    ],
    0,
)
# These shares are those of a training step at full load.
_ACTIVITY_PCT = {
    "graphics_active_pct": 99,
    "sm_active_pct": 86,
    "sm_occupancy_pct": 34,
    "tensor_active_pct": 57,
    "dram_active_pct": 44,
    "fp64_active_pct": 0,
    "fp32_active_pct": 7,
    "fp16_active_pct": 2,
}


def activity(load: float) -> dict[str, float]:
    return {key: round(full * load, 1) for key, full in _ACTIVITY_PCT.items()}


class SimulatedGpu:
    """One simulated GPU. `demand` is its usual load, from 0 to 1."""

    def __init__(self, seed: int, demand: float, *, hot: bool = False, mig: bool = False) -> None:
        self._seed, self._demand, self._hot, self._mig = seed, demand, hot, mig
        self._random = random.Random(seed)
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._age = 0.0
        self.load = 0.0

    def readings(self, age: float, used_bytes: int) -> dict[str, float]:
        """Returns the readings at `age` seconds after the start."""
        wave = 0.9 + 0.07 * math.sin(age / 9 + self._seed) + self._random.uniform(0, 0.04)
        self.load = self._demand * min(1.0, wave)
        readings: dict[str, float] = {
            **_STEADY,
            **self._heat_and_power(age),
            "nvml_used_bytes": used_bytes,
            "nvml_free_bytes": TOTAL_BYTES - RESERVED_BYTES - used_bytes,
            "mig_enabled": int(self._mig),
            "pcie_tx_bytes_per_second": round(0.5e6 + 0.3e9 * self.load),
            "pcie_rx_bytes_per_second": round(0.6e6 + 2.4e9 * self.load),
        }
        if not self._mig:  # As on a real board, MIG mode takes these away.
            readings |= _STEADY_WITHOUT_MIG | activity(self.load)
            readings["nvlink_replay_errors"] = 40 + int(age / 4) if self._hot else 0
            readings["gpu_utilization_pct"] = round(100 * self.load)
            readings["memory_utilization_pct"] = round(48 * self.load)
            readings["nvlink_tx_bytes_per_second"] = round(61e9 * self.load)
            readings["nvlink_rx_bytes_per_second"] = round(59e9 * self.load)
        return readings | self._accumulate(age, readings)

    def nvlinks(self, readings: dict[str, float]) -> tuple[NvLink, ...]:
        """Spreads the totals among `readings` over the links."""
        if self._mig:
            return ()
        rates = {way: readings[f"nvlink_{way}_bytes_per_second"] // _LINKS for way in ("tx", "rx")}
        replays = {_NOISY_LINK: readings["nvlink_replay_errors"]}
        return tuple(
            NvLink(link, True, {"crc": 0, "replay": replays.get(link, 0), "recovery": 0}, rates)
            for link in range(_LINKS)
        )

    def _heat_and_power(self, age: float) -> dict[str, float]:
        load = self.load
        temperature = 87 if self._hot else round(30 + self._seed % 4 * 2 + 34 * load)
        if self._hot:
            reasons, sm_mhz = _SW_THERMAL, 1395 + 15 * round(8 * math.sin(age / 7))
        elif load > 0.98:
            reasons, sm_mhz = _POWER_CAP, 1905
        else:
            reasons, sm_mhz = (0, 1980) if load else (_IDLE, 345)
        watts = 69 + self._random.uniform(0, 1) + 625 * load**2 * (0.75 if self._hot else 1)
        return {
            "temperature_celsius": temperature,
            "temperature_margin_celsius": 87 - temperature,
            "memory_temperature_celsius": temperature + 6,
            "power_watts": round(watts, 3),
            "clock_events_mask": reasons,
            "graphics_clock_hertz": sm_mhz * _MHZ,
            "sm_clock_hertz": sm_mhz * _MHZ,
            "video_clock_hertz": (1545 if load else 765) * _MHZ,
        }

    def _accumulate(self, age: float, readings: dict[str, float]) -> dict[str, float]:
        rates = {
            "energy_joules": readings["power_watts"],
            "throttle_power_cap_seconds": readings["clock_events_mask"] == _POWER_CAP,
            "throttle_thermal_seconds": self._hot,
            "throttle_sw_thermal_seconds": self._hot,
        }
        if not self._mig:
            rates["nvlink_tx_bytes"] = readings["nvlink_tx_bytes_per_second"]
            rates["nvlink_rx_bytes"] = readings["nvlink_rx_bytes_per_second"]
        for key, rate in rates.items():
            self._totals[key] += rate * (age - self._age)
        self._age = age
        return {
            key: round(total) if key.endswith("_bytes") else round(total, 3)
            for key, total in self._totals.items()
        }
