"""Puts the stages of a simulated node together."""

from gpuvitals.demo.host import SimulatedHost
from gpuvitals.demo.job import SimulatedJobMonitor
from gpuvitals.demo.node import SimulatedNode
from gpuvitals.demo.owners import SimulatedAttributor
from gpuvitals.host.hardware_log import HardwareLog
from gpuvitals.node.monitor import NodeMonitor
from gpuvitals.sampling.sampler import Sampler
from gpuvitals.settings import Settings


def demo_sampler(settings: Settings) -> Sampler:
    owners = SimulatedAttributor()
    jobs = SimulatedJobMonitor(settings, owners.owner_of)
    node = NodeMonitor(settings, SimulatedHost(), HardwareLog())
    return Sampler(settings, SimulatedNode(settings), owners, jobs, simulated=True, node=node)


def replay_sampler(settings: Settings, path: str) -> Sampler:
    from gpuvitals.demo.replay import ReplayedNode

    return Sampler(settings, ReplayedNode(path, settings), simulated=True)
