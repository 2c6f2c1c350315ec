from collections.abc import Iterable, Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, SnapshotCollector, counter, gauge, gpu_labels
from gpuvitals.devices.health.model import HEALTH_STATES
from gpuvitals.devices.model import Device
from gpuvitals.sampling.snapshot import Snapshot

STATE = gauge(
    "gpuvitals_node_health_state",
    "1 for the state that the node is in: ok, degraded or failed. Absent when it is not known.",
    ("state",),
)
REASON = gauge("gpuvitals_node_health_reason_info", "A reason why the node is not ok.", ("reason",))
FAULT = gauge(
    "gpuvitals_node_fault_info",
    "The GPU, port or PCI address behind a reason, and the state that it leads to. /json has the "
    "remedy.",
    ("reason", "state", "component"),
)
EXPECTED = gauge(
    "gpuvitals_node_expected_gpus", "`--expect-gpus`, or else the GPUs that the kernel lists."
)
FOUND = gauge("gpuvitals_node_found_gpus", "GPUs that NVML has listed, whether or not they answer.")
SWITCH_ERRORS = counter(
    "gpuvitals_nvswitch_errors_total",
    "SXids in the kernel log. The severity is fatal or nonfatal. A count starts at 1.",
    ("pci_bus_id", "sxid", "severity"),
)
GPU_JOB = gauge(
    "gpuvitals_gpu_job_info",
    "What a fault of the GPU would hit, for an alert's text: each watched job that runs on it, or "
    "else each owner.",
    (*GPU_LABELS, "workload"),
)


class NodeCollector(SnapshotCollector):
    """One health state for the node, with its reasons; missing GPUs and NVSwitch errors."""

    name = "node"
    declared = (STATE, REASON, FAULT, EXPECTED, FOUND, SWITCH_ERRORS, GPU_JOB)

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        node = snapshot.node
        yield STATE.of(((each,), int(each == node.state)) for each in HEALTH_STATES if node.state)
        yield REASON.of(((code,), 1) for code in dict.fromkeys(f.code for f in node.faults))
        yield FAULT.of((labels, 1) for labels in dict.fromkeys(f[:3] for f in node.faults))
        yield EXPECTED.single(node.expected_gpus)
        yield FOUND.single(node.found_gpus)
        yield GPU_JOB.of(
            ((*gpu_labels(device), workload), 1)
            for device in snapshot.devices
            for workload in _workloads(device, snapshot)
        )
        yield SWITCH_ERRORS.of(
            (
                (error.pci_bus_id, str(error.code), "fatal" if error.fatal else "nonfatal"),
                error.count,
            )
            for error in node.switch_errors
        )


def _workloads(device: Device, snapshot: Snapshot) -> Iterable[str]:
    jobs = [
        f"job {job.job_id}"
        for job in snapshot.training.jobs
        if any(rank.state.gpu_uuid == device.uuid and not rank.state.ended for rank in job.ranks)
    ]
    owners = snapshot.ownership.of_device.get(device.uuid, ())
    return dict.fromkeys(jobs or map(str, filter(None, owners))) if device.uuid else ()
