from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, SnapshotCollector, gauge, gpu_labels
from gpuvitals.collectors.readings import ReadingFamilies
from gpuvitals.devices.health.model import HEALTH_STATES
from gpuvitals.devices.health.throttle import REASON_BITS
from gpuvitals.sampling.snapshot import Snapshot

STATE = gauge(
    "gpuvitals_health_state",
    "1 for the state that the GPU is in: ok, degraded or failed. Absent when nothing is known.",
    (*GPU_LABELS, "state"),
)
REASON = gauge(
    "gpuvitals_health_reason_info",
    "A reason why the GPU is not ok, and the state that it leads to. /json has the remedy.",
    (*GPU_LABELS, "reason", "state"),
)
THROTTLE = gauge(
    "gpuvitals_throttle_active",
    "Whether clocks are lowered now for this reason.",
    (*GPU_LABELS, "reason"),
)
_READINGS = ReadingFamilies("health")


class HealthCollector(SnapshotCollector):
    """One health state for each GPU; memory errors, throttling, limits, fan and P-state."""

    name = "health"
    declared = (STATE, REASON, THROTTLE, *_READINGS.declared)

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        devices = snapshot.devices
        judged = [(gpu_labels(device), device.health) for device in devices if device.health]
        yield STATE.of(
            ((*gpu, state), int(state == health.state))
            for gpu, health in judged
            for state in HEALTH_STATES
        )
        yield REASON.of(
            ((*gpu, reason.code, reason.state), 1)
            for gpu, health in judged
            for reason in health.reasons
        )
        masks = [(gpu_labels(d), d.readings.get("clock_events_mask")) for d in devices]
        yield THROTTLE.of(
            ((*gpu, reason), 1 if int(mask) & bit else 0)
            for gpu, mask in masks
            if mask is not None
            for reason, bit in REASON_BITS.items()
        )
        yield from _READINGS.of(devices)
