"""What is known about the node's hardware at one moment."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from gpuvitals.host.hardware_log import SwitchError
from gpuvitals.host.pci import PciDevice
from gpuvitals.host.rdma import RdmaPort

FAILED, DEGRADED = "failed", "degraded"
RECENT_SECONDS = 900.0  # For so long, a passing error counts against the node.


class NodeFault(NamedTuple):
    code: str  # For labels.
    state: str  # What it makes the node: degraded or failed.
    component: str  # Such as "GPU 3", "mlx5_0 port 1" or a PCI bus id.
    detail: str  # Sentences for people: what is wrong, and the remedy.


class LinkEvent(NamedTuple):
    """Trouble on a link, which may explain a slow or stuck job. Times are monotonic."""

    kind: str  # down, slow, errors, or retries where the fault may be at another port.
    component: str
    what: str  # It completes a sentence about the component, such as "is down".
    began_at: float | None  # None if it was so when the exporter started.
    ended_at: float | None = None  # None while it lasts.
    errors: int = 0
    gpus: tuple[str, ...] = ()  # The UUIDs of the GPUs that it concerns. Empty for all.
    between_nodes: bool = False  # Then a job on one node does not use the link.


class ServedGpu(NamedTuple):
    gpu: int
    uuid: str
    path: str  # What the two share: switch, host_bridge or numa.


class Port(Struct, frozen=True):
    """An RDMA port that has had a cable."""

    reading: RdmaPort
    drops: int = 0  # Times that its link went down since the exporter started.
    gpus: tuple[ServedGpu, ...] = ()  # Those to which no port is closer.


class Node(Struct, frozen=True):
    state: str | None = None  # None where no fault is seen, but the GPUs or sysfs are out of sight.
    unknown_because: str = "the first reading is under way"
    faults: tuple[NodeFault, ...] = ()  # The worst first.
    expected_gpus: int | None = None
    found_gpus: int | None = None
    pci: Mapping[str, PciDevice] = {}  # By PCI bus id.
    ports: tuple[Port, ...] = ()
    switch_errors: tuple[SwitchError, ...] = ()
    events: tuple[LinkEvent, ...] = ()
    pending: bool = False  # Whether the first look at sysfs is still under way.
    suspect: bool = False  # Whether a link looks slow, and the next samples will decide.
