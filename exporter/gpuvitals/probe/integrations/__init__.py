"""One small class for each thing that the probe hooks."""

from .collectives import CollectivesIntegration
from .cuda_graphs import CudaGraphsIntegration
from .dataloader import DataLoaderIntegration
from .ddp import DdpIntegration
from .exits import ExitIntegration
from .garbage_collector import GarbageCollectorIntegration
from .loader_workers import LoaderWorkersIntegration
from .optimizer import OptimizerIntegration
from .process_groups import ProcessGroupsIntegration
from .profiler import ProfilerIntegration
from .waits import WaitsIntegration

INTEGRATIONS = (
    ExitIntegration,
    OptimizerIntegration,
    DataLoaderIntegration,
    LoaderWorkersIntegration,
    CollectivesIntegration,
    WaitsIntegration,
    DdpIntegration,
    ProcessGroupsIntegration,
    CudaGraphsIntegration,
    ProfilerIntegration,
    GarbageCollectorIntegration,
)
