"""What the GPU's units are doing, and the summaries of the recent past."""

from gpuvitals.devices.readings.declaration import GPM, PERCENT, NvmlCall, Reading


def _share(name: str, call: NvmlCall, text: str, every: int = 5) -> Reading:
    return Reading(
        f"{name}_pct",
        (call,),
        PERCENT,
        f"gpuvitals_{name}_ratio",
        text,
        metric_divisor=100,
        collector="activity",
        every=every,
    )


def _gpm(name: str, metric_id: int, text: str) -> Reading:
    return _share(name, NvmlCall(GPM, part=metric_id), f"{text} Needs GPM (Hopper and later).")


def _recent(name: str, unit: str, subject: str) -> list[Reading]:
    metric_unit, divisor = ("ratio", 100) if unit == "pct" else (unit, 1)
    return [
        Reading(
            f"{name}_{statistic}_{unit}",
            (),
            (0, float("inf")),
            f"gpuvitals_{name}_{statistic}_{metric_unit}",
            f"{adjective} {subject} among the samples of the last --sample.window.",
            metric_divisor=divisor,
            collector="recent",
        )
        for statistic, adjective in (("max", "Highest"), ("mean", "Mean"))
    ]


GPM_READINGS = (
    _gpm("graphics_active", 1, "Share of the time in which any compute or graphics work ran."),
    _gpm("sm_active", 2, "Share of the SMs that had work, over time."),
    _gpm("sm_occupancy", 3, "Warps resident on the SMs, as a share of the most that fit."),
    _gpm("tensor_active", 5, "Share of the time in which the tensor cores worked."),
    _gpm("dram_active", 10, "Share of the memory bandwidth in use."),
    _gpm("fp64_active", 11, "Share of the time in which the FP64 units worked."),
    _gpm("fp32_active", 12, "Share of the time in which the FP32 units worked."),
    _gpm("fp16_active", 13, "Share of the time in which the FP16 units worked."),
)

READINGS = (
    *GPM_READINGS,
    _share(
        "encoder_utilization",
        NvmlCall("nvmlDeviceGetEncoderUtilization", part=0),
        "Share of the video encoders' capacity in use.",
        every=10,
    ),
    _share(
        "decoder_utilization",
        NvmlCall("nvmlDeviceGetDecoderUtilization", part=0),
        "Share of the video decoders' capacity in use.",
        every=10,
    ),
    *_recent("utilization", "pct", "utilisation"),
    *_recent("power", "watts", "power"),
    *_recent("memory_used", "bytes", "memory in use"),
)
