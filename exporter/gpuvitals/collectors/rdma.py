from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, SnapshotCollector, counter, gauge
from gpuvitals.host.rdma_counters import CONGESTION, ERROR, RECEIVE, TRANSMIT
from gpuvitals.sampling.snapshot import Snapshot

_PORT = ("device", "port")
INFO = gauge(
    "gpuvitals_rdma_port_info",
    "A port that has had a cable. The fabric is infiniband, roce or efa.",
    (*_PORT, "fabric", "pci_bus_id"),
)
UP = gauge("gpuvitals_rdma_port_up", "Whether the port is active.", _PORT)
RATE = gauge("gpuvitals_rdma_port_rate_bytes_per_second", "The rate of an active link.", _PORT)
DROPS = counter(
    "gpuvitals_rdma_port_drops_total", "Times that the link went down while we watched.", _PORT
)
TRANSMITTED = counter("gpuvitals_rdma_transmit_bytes_total", "Bytes that the port sent.", _PORT)
RECEIVED = counter("gpuvitals_rdma_receive_bytes_total", "Bytes that the port received.", _PORT)
ERRORS = counter(
    "gpuvitals_rdma_errors_total",
    "Link errors and lost packets. The kind is the kernel's name for the counter.",
    (*_PORT, "kind"),
)
CONGESTED = counter(
    "gpuvitals_rdma_congestion_total",
    "Signs of congestion, by the kernel's name: ticks for port_xmit_wait, and else packets.",
    (*_PORT, "kind"),
)
UNAVAILABLE = gauge(
    "gpuvitals_rdma_counter_unavailable_info",
    "Why a counter has no series: saturated, unreadable or timeout.",
    (*_PORT, "kind", "reason"),
)
SERVES = gauge(
    "gpuvitals_rdma_gpu_info",
    "A GPU to which no port is closer. The path is what they share: switch, host_bridge or numa.",
    (*_PORT, *GPU_LABELS, "path"),
)


class RdmaCollector(SnapshotCollector):
    """InfiniBand, RoCE and EFA ports: state, rate, traffic, errors, congestion and their GPUs."""

    name = "rdma"
    declared = (
        *(INFO, UP, RATE, DROPS, TRANSMITTED, RECEIVED),
        *(ERRORS, CONGESTED, UNAVAILABLE, SERVES),
    )

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        ports = [((p.reading.device, str(p.reading.port)), p) for p in snapshot.node.ports]
        readings = [(labels, port.reading) for labels, port in ports]
        yield INFO.of(((*labels, r.fabric, r.pci_bus_id), 1) for labels, r in readings)
        yield UP.of((labels, None if r.up is None else int(r.up)) for labels, r in readings)
        yield RATE.of((labels, r.bytes_per_second) for labels, r in readings)
        yield DROPS.of((labels, port.drops) for labels, port in ports)
        yield TRANSMITTED.of((labels, r.counts.traffic(TRANSMIT)) for labels, r in readings)
        yield RECEIVED.of((labels, r.counts.traffic(RECEIVE)) for labels, r in readings)
        for family, role in ((ERRORS, ERROR), (CONGESTED, CONGESTION)):
            yield family.of(
                ((*labels, kind), count)
                for labels, reading in readings
                for kind, count in reading.counts.of_role(role).items()
            )
        yield UNAVAILABLE.of(
            ((*labels, *pair), 1) for labels, r in readings for pair in r.counts.absent.items()
        )
        yield SERVES.of(
            ((*labels, str(gpu.gpu), gpu.uuid, gpu.path), 1)
            for labels, port in ports
            for gpu in port.gpus
        )
