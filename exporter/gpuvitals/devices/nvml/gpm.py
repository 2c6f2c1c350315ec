"""Activity of the GPU's units, from the difference of two GPM samples.

GPM has counters of its own, so it takes no profiling lock and runs beside Nsight or CUPTI.
"""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pynvml

from gpuvitals.devices.nvml.calls import NO_VALUE_YET, UNSUPPORTED, CallError, DownError, Nvml

_SHORTEST_SPAN = 0.11  # NVML wants more than 100 ms between two samples.


class GpmMeter:
    """Reads GPM for a GPU or a MIG instance. Each answer covers the time since the last."""

    def __init__(
        self, nvml: Nvml, metric_ids: Sequence[int], gpu_instance: int | None = None
    ) -> None:
        self._nvml = nvml
        self._metric_ids = metric_ids
        self._gpu_instance = gpu_instance
        self._samples: list[Any] = []  # The older first.
        self._sampled_at: float | None = None
        self._values: dict[int, float | CallError] | None = None

    def __call__(self, handle: object) -> dict[int, float | CallError]:
        if self._sampled_at is None or time.monotonic() - self._sampled_at > _SHORTEST_SPAN:
            self._advance(handle)
        if self._values is None:
            raise CallError(NO_VALUE_YET)
        return self._values

    def close(self) -> None:
        while self._samples:
            with suppress(CallError, DownError):
                self._nvml.call("nvmlGpmSampleFree", self._samples.pop())

    def _advance(self, handle: object) -> None:
        has_older = self._sampled_at is not None
        self._sampled_at = self._values = None  # After a failure, two new samples are needed.
        if not has_older and not self._supported(handle):
            raise CallError(UNSUPPORTED)
        while len(self._samples) < 2:
            self._samples.append(self._nvml.call("nvmlGpmSampleAlloc"))
        self._samples.reverse()
        if self._gpu_instance is None:
            self._nvml.call("nvmlGpmSampleGet", handle, self._samples[1])
        else:
            self._nvml.call("nvmlGpmMigSampleGet", handle, self._gpu_instance, self._samples[1])
        self._sampled_at = time.monotonic()
        if has_older:
            self._values = self._difference()

    def _supported(self, handle: object) -> bool:
        return bool(self._nvml.call("nvmlGpmQueryDeviceSupport", handle).isSupportedDevice)

    def _difference(self) -> dict[int, float | CallError]:
        request = pynvml.c_nvmlGpmMetricsGet_t(1, len(self._metric_ids), *self._samples)
        metrics = request.metrics[: len(self._metric_ids)]
        for metric, metric_id in zip(metrics, self._metric_ids, strict=True):
            metric.metricId = metric_id
        self._nvml.call("nvmlGpmMetricsGet", request)
        return dict(zip(self._metric_ids, map(_value, metrics), strict=True))


def _value(metric: Any) -> float | CallError:
    code, value = metric.nvmlReturn, metric.value
    return CallError(code or UNSUPPORTED) if code or math.isnan(value) else round(value, 3)
