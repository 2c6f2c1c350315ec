from collections.abc import Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, SnapshotCollector, counter, gauge, gpu_labels
from gpuvitals.devices.health.model import XID_SOURCES
from gpuvitals.devices.health.xid_catalogue import describe
from gpuvitals.sampling.snapshot import Snapshot

_LABELS = (*GPU_LABELS, "xid")
ERRORS = counter(
    "gpuvitals_xid_errors_total",
    "XIDs from NVML and the kernel log, each counted once. It starts at 1, which increase() "
    "misses: alert on gpuvitals_xid_last_timestamp_seconds.",
    _LABELS,
)
LAST_SEEN = gauge("gpuvitals_xid_last_timestamp_seconds", "When this XID last happened.", _LABELS)
INFO = gauge(
    "gpuvitals_xid_info",
    "What an XID means and what to do. The severity is critical, warning or application.",
    (*_LABELS, "severity", "meaning", "action"),
)
SOURCE_UP = gauge(
    "gpuvitals_xid_source_up",
    "Whether NVML's events or the kernel log are watched for this GPU's XIDs.",
    (*GPU_LABELS, "source"),
)
STRAYS = counter(
    "gpuvitals_xid_stray_errors_total",
    "XIDs in the kernel log from a GPU that NVML does not list: it is lost, or hidden from us.",
    ("pci_bus_id", "xid"),
)


class XidCollector(SnapshotCollector):
    """The driver's error reports (XIDs), by code."""

    name = "xid"
    declared = (ERRORS, LAST_SEEN, INFO, SOURCE_UP, STRAYS)

    def families(self, snapshot: Snapshot) -> Iterator[Metric]:
        devices = snapshot.devices
        rows = [((*gpu_labels(d), str(xid.code)), xid) for d in devices for xid in d.xids]
        yield ERRORS.of((labels, xid.count) for labels, xid in rows)
        yield LAST_SEEN.of((labels, round(xid.last_seen_at, 3)) for labels, xid in rows)
        yield INFO.of(((*labels, *describe(xid.code, xid.severity)), 1) for labels, xid in rows)
        yield SOURCE_UP.of(
            ((*gpu_labels(device), source), int(source in device.xid_sources))
            for device in devices
            for source in XID_SOURCES
        )
        yield STRAYS.of(
            ((address, str(xid.code)), xid.count)
            for address, xids in snapshot.driver.stray_xids.items()
            for xid in xids
        )
