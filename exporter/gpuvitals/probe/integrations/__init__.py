"""One small class for each thing that the probe hooks."""

from .backward import BackwardIntegration
from .checkpoints import CheckpointIntegration
from .collectives import CollectivesIntegration
from .compiler import CompilerIntegration
from .cuda_graphs import CudaGraphsIntegration
from .dataloader import DataLoaderIntegration
from .ddp import DdpIntegration
from .deepspeed import DeepSpeedIntegration
from .evaluation import EvaluationIntegration
from .exits import ExitIntegration
from .forward import ForwardIntegration
from .forward_passes import ForwardPassesIntegration
from .garbage_collector import GarbageCollectorIntegration
from .joining import JoiningIntegration
from .loader_workers import LoaderWorkersIntegration
from .marks import MarksIntegration
from .optimizer import OptimizerIntegration
from .process_groups import ProcessGroupsIntegration
from .profiler import ProfilerIntegration
from .ray_train import RayTrainIntegration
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
    ForwardPassesIntegration,
    JoiningIntegration,
    BackwardIntegration,
    ForwardIntegration,
    CompilerIntegration,
    EvaluationIntegration,
    CheckpointIntegration,
    MarksIntegration,
    DeepSpeedIntegration,
    RayTrainIntegration,
)
