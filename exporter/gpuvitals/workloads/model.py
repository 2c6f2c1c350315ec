"""Owners of processes and GPUs, as the snapshot holds them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property

OWNER_LABELS = ("workload_namespace", "workload_pod", "workload_container", "slurm_job_id", "user")
WORKLOAD_LABELS = ("kind", "scheduler_id", "name", "account", "user")


@dataclass(frozen=True)
class Workload:
    """A job as its scheduler and its owner know it. What is unknown is empty.

    It comes from the node, as an owner's `workload`, or from the job's own variables, through
    probe/workload.py. Either source may name another kind.
    """

    kind: str = ""  # Such as "slurm".
    id: str = ""  # What the scheduler's tools take, such as 4715_7.
    name: str = ""
    account: str = ""  # Who is charged for it.
    user: str = ""

    def label_values(self) -> tuple[str, ...]:
        """The values of WORKLOAD_LABELS, in their order."""
        return (self.kind, self.id, self.name, self.account, self.user)

    def in_namespace(self, namespace: str) -> Workload:
        """A Kubernetes object is known by its namespace and name, and charged to the namespace."""
        return replace(self, id=f"{namespace}/{self.name}", account=namespace)

    def completed_by(self, other: Workload) -> Workload:
        """A workload of another kind, such as one that runs inside this one, adds nothing."""
        if self.kind and other.kind and self.kind != other.kind:
            return self
        return Workload(*(a or b for a, b in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True, order=True)
class Owner:
    """Who runs a process or holds a GPU. What is unknown or does not apply is empty."""

    namespace: str = ""
    pod: str = ""
    container: str = ""
    slurm_job_id: str = ""
    user: str = ""
    # Not part of the identity: the kubelet's socket names a pod without its UID.
    pod_uid: str = field(default="", compare=False)
    workload: Workload | None = field(default=None, compare=False)  # If the scheduler says.
    labels: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # The pod's, if allowed.

    def __bool__(self) -> bool:
        return any(self.label_values())

    def label_values(self) -> tuple[str, ...]:
        """The values of OWNER_LABELS, in their order."""
        return (self.namespace, self.pod, self.container, self.slurm_job_id, self.user)

    def __str__(self) -> str:
        if self.pod:
            return f"{self.namespace}/{self.pod}"
        parts = (
            self.slurm_job_id and f"slurm {self.slurm_job_id}",
            self.container and f"container {self.container}",
            self.user,
        )
        return ", ".join(part for part in parts if part)


NOBODY = Owner()


@dataclass(frozen=True, order=True)
class Claim:
    """A device handed out through Kubernetes' dynamic resource allocation (DRA)."""

    name: str
    namespace: str
    driver: str
    pool: str
    device: str


@dataclass(frozen=True)
class Allocation:
    """A GPU, or a part of one, that the scheduler allocated. Its owner need not be using it."""

    owner: Owner
    gpu_instance: int | None = None
    replica: str = ""  # Which share of a time-sliced or MPS GPU.
    claim: Claim | None = None


@dataclass(frozen=True)
class SourceState:
    """A place that owners are read from. `reason` is a key of REMEDIES."""

    up: bool
    reason: str = ""


UP = SourceState(up=True)

REMEDIES = {
    "pending": "It has not answered yet.",
    "missing": "It is not there. Check the path and, in a container, the mount.",
    "permission_denied": "Only root may read it. Run as uid 0; no capability is needed.",
    "unreachable": "Nothing answers. Mount the socket's folder, as the kubelet replaces the file.",
    "timeout": "It did not answer in time. Check the kubelet's health.",
    "refused": "It answered with an error, which the log quotes.",
    "too_large": "Its answer is over the size limit.",
    "malformed": "Its answer could not be read. Check that the path names the right thing.",
    "internal_error": "This is a bug in gpuvitals or its installation. Please report the log line.",
    "no_service_account": "It needs a pod with its account's token. In the chart, set apiServer.",
    "api_unreachable": "The API server does not answer. Check the pod's network and its policies.",
    "forbidden": "The service account may not get pods. Give it that right in every namespace.",
    "pid_namespace": "The driver's pids belong to another namespace. Use hostPID or --pid=host.",
}

UNRESOLVED_KINDS = ("device", "dra_claim", "process", "pod", "slurm_job", "over_limit")


class SourceError(Exception):
    """A source gave no usable answer. `reason` is a key of REMEDIES."""

    def __init__(self, reason: str, detail: object) -> None:
        super().__init__(str(detail))
        self.reason = reason


@dataclass(frozen=True)
class Ownership:
    """Everything known about owners at one sample. GPUs are keyed by UUID."""

    # By the driver's pid. A process of unknown ownership is missing.
    of_process: Mapping[int, Owner] = field(default_factory=dict)
    # Everyone who holds or uses the board, or an instance on it.
    of_device: Mapping[str, tuple[Owner, ...]] = field(default_factory=dict)
    of_instance: Mapping[tuple[str, int], tuple[Owner, ...]] = field(default_factory=dict)
    allocations: Mapping[str, tuple[Allocation, ...]] = field(default_factory=dict)
    # A source that this machine lacks is not listed.
    sources: Mapping[str, SourceState] = field(default_factory=dict)
    unresolved: Mapping[str, int] = field(default_factory=dict)  # By UNRESOLVED_KINDS.

    def may_be_allocated(self, uuid: str) -> bool:
        """False only where it is known that no scheduler has given this GPU to anybody."""
        return bool(self.allocations.get(uuid)) or self._may_lack_allocations

    @cached_property
    def _may_lack_allocations(self) -> bool:
        is_heard = all(self.sources.get(name, UP).up for name in ("kubelet", "job_mapping"))
        return not is_heard or any(self.unresolved.get(kind) for kind in ("device", "dra_claim"))
