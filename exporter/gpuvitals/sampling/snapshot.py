"""The one immutable value that every view shows."""

from dataclasses import dataclass, field

from gpuvitals.devices.model import Device, Driver
from gpuvitals.jobs.model import Training
from gpuvitals.node.model import Node
from gpuvitals.workloads.model import Ownership


@dataclass(frozen=True, slots=True)
class Snapshot:
    taken_at: float  # Unix time.
    simulated: bool
    driver: Driver
    devices: tuple[Device, ...] = ()
    ownership: Ownership = field(default_factory=Ownership)
    training: Training = field(default_factory=Training)
    failed_stages: tuple[str, ...] = ()  # Parts of the sample that raised, and so are empty.
    node: Node = field(default_factory=Node)
