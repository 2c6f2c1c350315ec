from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, SnapshotCollector, counter, gauge, gpu_labels
from gpuvitals.devices import reasons
from gpuvitals.devices.model import SourceState
from gpuvitals.sampling.snapshot import Snapshot

DRIVER_UP = gauge("gpuvitals_driver_up", "Whether NVML starts and lists GPUs. Absent while paused.")
DRIVER_UNAVAILABLE = gauge(
    "gpuvitals_driver_unavailable_info", "Why NVML is not in use.", ("reason",)
)
RESTARTS = counter(
    "gpuvitals_driver_worker_restarts_total", "Processes started to call NVML, after the first."
)
SOURCE_UP = gauge(
    "gpuvitals_source_up",
    "Whether NVML or CUDA answers for this GPU. Absent when switched off or skipped on purpose.",
    (*GPU_LABELS, "source"),
)
SOURCE_UNAVAILABLE = gauge(
    "gpuvitals_source_unavailable_info",
    "Why a fault or a skip left no reading. /json has the remedy.",
    (*GPU_LABELS, "source", "reason"),
)
LAST_SAMPLE = gauge(
    "gpuvitals_last_sample_timestamp_seconds", "When the last sample attempt ended."
)
STAGE_FAILED = gauge(
    "gpuvitals_sample_stage_failed_info",
    "A part of the last sample that raised an error. The log has the traceback.",
    ("stage",),
)


class SourceCollector(SnapshotCollector):
    """Whether the driver and each GPU answer, why not, and how fresh the readings are."""

    name = "source"
    declared = (
        *(DRIVER_UP, DRIVER_UNAVAILABLE, RESTARTS),
        *(SOURCE_UP, SOURCE_UNAVAILABLE, LAST_SAMPLE, STAGE_FAILED),
    )

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        driver = snapshot.driver
        yield DRIVER_UP.single(_up(driver.state))
        if driver.state.reason:
            yield DRIVER_UNAVAILABLE.single(1, driver.state.reason)
        yield RESTARTS.single(driver.restarts)
        states = [
            ((*gpu_labels(device), source), state)
            for device in snapshot.devices
            for source, state in (("nvml", device.nvml), ("cuda", device.cuda))
        ]
        yield SOURCE_UP.of((labels, _up(state)) for labels, state in states)
        yield SOURCE_UNAVAILABLE.of(((*labels, s.reason), 1) for labels, s in states if s.reason)
        if driver.state is not reasons.PENDING:
            yield LAST_SAMPLE.single(round(snapshot.taken_at, 3))
        yield STAGE_FAILED.of(((stage,), 1) for stage in snapshot.failed_stages)


def _up(state: SourceState) -> int | None:
    return 1 if state.available else 0 if state.fault else None
