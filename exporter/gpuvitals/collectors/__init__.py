"""Collectors turn a snapshot into metric families, in any `prometheus_client` registry.

To add one, import its class here and list it in `__all__`. That gives it its flag and reference.
"""

from gpuvitals.collectors.base import SnapshotCollector
from gpuvitals.collectors.cuda import CudaCollector
from gpuvitals.collectors.dcgm.collector import DcgmCollector
from gpuvitals.collectors.device import DeviceCollector
from gpuvitals.collectors.efficiency import EfficiencyCollector
from gpuvitals.collectors.health import HealthCollector
from gpuvitals.collectors.job import JobCollector
from gpuvitals.collectors.mig import MigCollector
from gpuvitals.collectors.node import NodeCollector
from gpuvitals.collectors.pcie import PcieCollector
from gpuvitals.collectors.probe import ProbeCollector
from gpuvitals.collectors.process import ProcessCollector
from gpuvitals.collectors.rank import RankCollector
from gpuvitals.collectors.rank_memory import RankMemoryCollector
from gpuvitals.collectors.rdma import RdmaCollector
from gpuvitals.collectors.readings import ActivityCollector, LinksCollector, RecentCollector
from gpuvitals.collectors.report import ReportCollector
from gpuvitals.collectors.runtime import RuntimeCollector
from gpuvitals.collectors.source import SourceCollector
from gpuvitals.collectors.verdict import VerdictCollector
from gpuvitals.collectors.workload import WorkloadCollector
from gpuvitals.collectors.xid import XidCollector

__all__ = [
    "ActivityCollector",
    "CudaCollector",
    "DcgmCollector",
    "DeviceCollector",
    "EfficiencyCollector",
    "HealthCollector",
    "JobCollector",
    "LinksCollector",
    "MigCollector",
    "NodeCollector",
    "PcieCollector",
    "ProbeCollector",
    "ProcessCollector",
    "RankCollector",
    "RankMemoryCollector",
    "RdmaCollector",
    "RecentCollector",
    "ReportCollector",
    "RuntimeCollector",
    "SourceCollector",
    "VerdictCollector",
    "WorkloadCollector",
    "XidCollector",
]


def collector_classes() -> dict[str, type[SnapshotCollector]]:
    """Returns the exported collectors by name, in the order in which a scrape runs them."""
    return dict(sorted((globals()[each].name, globals()[each]) for each in __all__))
