from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import SnapshotCollector, counter, gauge
from gpuvitals.devices.health.model import HEALTH_STATES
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


class NodeCollector(SnapshotCollector):
    """One health state for the node, with its reasons; missing GPUs and NVSwitch errors."""

    name = "node"
    declared = (STATE, REASON, FAULT, EXPECTED, FOUND, SWITCH_ERRORS)

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        node = snapshot.node
        yield STATE.of(((each,), int(each == node.state)) for each in HEALTH_STATES if node.state)
        yield REASON.of(((code,), 1) for code in dict.fromkeys(f.code for f in node.faults))
        yield FAULT.of((labels, 1) for labels in dict.fromkeys(f[:3] for f in node.faults))
        yield EXPECTED.single(node.expected_gpus)
        yield FOUND.single(node.found_gpus)
        yield SWITCH_ERRORS.of(
            (
                (error.pci_bus_id, str(error.code), "fatal" if error.fatal else "nonfatal"),
                error.count,
            )
            for error in node.switch_errors
        )
