"""Puts the stages of a simulated node together."""

from dataclasses import replace

from gpuvitals.demo.host import SimulatedHost, simulated_log
from gpuvitals.demo.job import SimulatedJobMonitor
from gpuvitals.demo.node import SimulatedNode
from gpuvitals.demo.owners import SimulatedAttributor
from gpuvitals.node.monitor import NodeMonitor
from gpuvitals.reports.stage import ReportStage
from gpuvitals.sampling.sampler import Sampler
from gpuvitals.settings import Settings


def demo_sampler(settings: Settings, report_dir: str | None = None, hangs: bool = False) -> Sampler:
    """The simulated job's report goes to `report_dir`, and never among the real ones."""
    owners = SimulatedAttributor()
    jobs = SimulatedJobMonitor(settings, owners.owner_of, hangs)
    node = NodeMonitor(settings, SimulatedHost(), simulated_log())
    reports = None
    if report_dir is not None:
        reports = ReportStage(replace(settings, state_dir=report_dir), jobs, simulated=True)
    devices = SimulatedNode(settings)
    return Sampler(settings, devices, owners, jobs, simulated=True, reports=reports, node=node)


def replay_sampler(settings: Settings, path: str) -> Sampler:
    from gpuvitals.demo.replay import ReplayedNode

    gpus = ReplayedNode(path, settings)
    node = NodeMonitor(settings, gpus.host, gpus.host.log)
    return Sampler(settings, gpus, simulated=True, node=node)
