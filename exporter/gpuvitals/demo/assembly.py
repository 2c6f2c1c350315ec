"""Puts the stages of a simulated node together."""

from gpuvitals.demo.host import SimulatedHost, simulated_log
from gpuvitals.demo.job import SimulatedJobMonitor
from gpuvitals.demo.node import SimulatedNode
from gpuvitals.demo.owners import SimulatedAttributor
from gpuvitals.node.monitor import NodeMonitor
from gpuvitals.sampling.sampler import Sampler
from gpuvitals.settings import Settings


def demo_sampler(settings: Settings) -> Sampler:
    owners = SimulatedAttributor()
    jobs = SimulatedJobMonitor(settings, owners.owner_of)
    node = NodeMonitor(settings, SimulatedHost(), simulated_log())
    return Sampler(settings, SimulatedNode(settings), owners, jobs, simulated=True, node=node)


def replay_sampler(settings: Settings, path: str) -> Sampler:
    from gpuvitals.demo.replay import ReplayedNode

    gpus = ReplayedNode(path, settings)
    node = NodeMonitor(settings, gpus.host, gpus.host.log)
    return Sampler(settings, gpus, simulated=True, node=node)
