from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, SnapshotCollector, counter, gauge, gpu_labels
from gpuvitals.host.pci import BRIDGE
from gpuvitals.sampling.snapshot import Snapshot

ERRORS = counter(
    "gpuvitals_pcie_errors_total",
    "PCIe errors (AER) since boot, of a gpu, nic or nvswitch, or of a bridge above one once it has "
    "any. The severity is correctable, nonfatal or fatal.",
    ("pci_bus_id", "kind", "severity"),
)
BEST_WIDTH = gauge(
    "gpuvitals_pcie_link_expected_width",
    "The PCIe lanes that both the GPU and its slot can do.",
    GPU_LABELS,
)
NUMA_NODE = gauge("gpuvitals_numa_node", "The NUMA node that the GPU is attached to.", GPU_LABELS)


class PcieCollector(SnapshotCollector):
    """PCIe errors, and each GPU's slot and NUMA node, from sysfs."""

    name = "pcie"
    declared = (ERRORS, BEST_WIDTH, NUMA_NODE)

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        pci = snapshot.node.pci
        yield ERRORS.of(
            ((address, place.kind, severity), count)
            for address, place in pci.items()
            if place.kind != BRIDGE or any(place.errors.values())
            for severity, count in place.errors.items()
        )
        gpus = [(gpu_labels(d), pci[d.pci_bus_id]) for d in snapshot.devices if d.pci_bus_id in pci]
        yield BEST_WIDTH.of((labels, place.link.best_width) for labels, place in gpus)
        yield NUMA_NODE.of((labels, place.numa_node) for labels, place in gpus)
