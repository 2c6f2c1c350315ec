"""Memory, utilisation, temperature, power and clocks."""

from gpuvitals.devices.readings.declaration import PERCENT, NvmlCall, Reading

_MEMORY_V2 = 0x02000028  # The version word of nvmlMemory_v2_t.
_BYTES = (0, 2**44)


def _memory(part: str, *, in_v1: bool = True) -> tuple[NvmlCall, ...]:
    new = NvmlCall("nvmlDeviceGetMemoryInfo", (_MEMORY_V2,), part)
    return (new, NvmlCall("nvmlDeviceGetMemoryInfo", (), part)) if in_v1 else (new,)


def _clock(name: str, clock_type: int, every: int = 10) -> Reading:
    return Reading(
        f"{name}_clock_hertz",
        (NvmlCall("nvmlDeviceGetClockInfo", (clock_type,)),),
        (0, 50e9),
        "gpuvitals_clock_hertz",
        "Current clock frequency.",
        scale=1_000_000,
        labels=(("clock", name),),
        every=every,
    )


MEMORY_READINGS = (
    Reading(
        "nvml_used_bytes",
        _memory("used"),
        _BYTES,
        "gpuvitals_memory_used_bytes",
        "Memory in use. On drivers too old to report reserved memory, this includes it.",
    ),
    Reading(
        "nvml_free_bytes",
        _memory("free"),
        _BYTES,
        "gpuvitals_memory_free_bytes",
        "Memory not in use, as NVML sees it.",
    ),
    Reading(
        "nvml_reserved_bytes",
        _memory("reserved", in_v1=False),
        _BYTES,
        "gpuvitals_memory_reserved_bytes",
        "Memory that the driver and firmware keep for themselves.",
    ),
    Reading(
        "nvml_total_bytes",
        _memory("total"),
        (1, _BYTES[1]),
        "gpuvitals_memory_total_bytes",
        "Installed memory: used, free and reserved together.",
    ),
)
MIG_MODE = Reading(
    "mig_enabled",
    (NvmlCall("nvmlDeviceGetMigMode", part=0),),
    (0, 1),
    "gpuvitals_mig_enabled",
    "Whether the GPU is in MIG mode. Absent on boards without MIG.",
    every=30,
)
READINGS: tuple[Reading, ...] = (
    *MEMORY_READINGS,
    Reading(
        "gpu_utilization_pct",
        (NvmlCall("nvmlDeviceGetUtilizationRates", part="gpu"),),
        PERCENT,
        "gpuvitals_utilization_ratio",
        "Share of the time in which any kernel ran, even one that only waits for a peer.",
        metric_divisor=100,
    ),
    Reading(
        "memory_utilization_pct",
        (NvmlCall("nvmlDeviceGetUtilizationRates", part="memory"),),
        PERCENT,
        "gpuvitals_memory_controller_utilization_ratio",
        "Share of the time in which memory was read or written.",
        metric_divisor=100,
    ),
    Reading(
        "temperature_celsius",
        (NvmlCall("nvmlDeviceGetTemperatureV", (0,)), NvmlCall("nvmlDeviceGetTemperature", (0,))),
        (-60, 200),
        "gpuvitals_temperature_celsius",
        "Temperature of the GPU die.",
    ),
    Reading(
        "power_watts",
        (NvmlCall("nvmlDeviceGetPowerUsage"),),
        (0, 10_000),
        "gpuvitals_power_watts",
        "Power drawn by the whole board.",
        scale=0.001,
    ),
    Reading(
        "power_limit_watts",
        (NvmlCall("nvmlDeviceGetEnforcedPowerLimit"),),
        (1, 10_000),
        "gpuvitals_power_limit_watts",
        "The power limit that the driver enforces.",
        scale=0.001,
        every=10,
    ),
    Reading(
        "energy_joules",
        (NvmlCall("nvmlDeviceGetTotalEnergyConsumption"),),
        (0, 1e13),
        "gpuvitals_energy_joules_total",
        "Energy used since the driver was loaded.",
        scale=0.001,
        kind="counter",
        every=5,
    ),
    _clock("graphics", 0),
    _clock("sm", 1, every=5),
    _clock("memory", 2),
    _clock("video", 3, every=30),
    Reading(
        "compute_mode",
        (NvmlCall("nvmlDeviceGetComputeMode"),),
        (0, 3),
        "gpuvitals_compute_mode",
        "0 is the default mode, 2 allows no CUDA context and 3 allows one process.",
        every=10,
    ),
    MIG_MODE,
    *(
        Reading(
            f"bar1_{name}_bytes",
            (NvmlCall("nvmlDeviceGetBAR1MemoryInfo", part=f"bar1{name.title()}"),),
            _BYTES,
            f"gpuvitals_bar1_{name}_bytes",
            f"{text} the window (BAR1) through which the CPU and network cards reach GPU memory.",
            every=30,
        )
        for name, text in (("used", "Use of"), ("total", "Size of"))
    ),
)
