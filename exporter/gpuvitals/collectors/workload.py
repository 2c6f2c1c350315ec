"""Who owns each GPU, and how well that could be found out."""

from collections.abc import Iterable, Iterator

from prometheus_client.metrics_core import Metric

from gpuvitals.collectors.base import GPU_LABELS, SnapshotCollector, gauge, gpu_labels
from gpuvitals.devices.model import Device
from gpuvitals.sampling.coverage import coverage
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.workloads.merge import is_held_by
from gpuvitals.workloads.model import OWNER_LABELS, Owner, Ownership

INFO = gauge(
    "gpuvitals_workload_info",
    "One series for each pod, job, container or user that was allocated the GPU or runs on it.",
    (*GPU_LABELS, *OWNER_LABELS),
)
NAME_INFO = gauge(
    "gpuvitals_workload_name_info",
    "What the scheduler calls an owner of the GPU, and its account, where the scheduler says.",
    (*GPU_LABELS, *OWNER_LABELS, "kind", "scheduler_id", "name", "account"),
)
LABEL_INFO = gauge(
    "gpuvitals_workload_label_info",
    "One series for each label of an owner's pod that --kubernetes.pod-label names.",
    (*GPU_LABELS, *OWNER_LABELS, "label", "value"),
)
WATCHED = gauge(
    "gpuvitals_workload_watched",
    "1 if a probe reports from this owner of the GPU, and 0 if none does, so it gets no verdict.",
    (*GPU_LABELS, *OWNER_LABELS),
)
MIG_INFO = gauge(
    "gpuvitals_mig_workload_info",
    "One series for each owner of a MIG instance.",
    (*GPU_LABELS, "gpu_instance", *OWNER_LABELS),
)
MEMORY = gauge(
    "gpuvitals_workload_memory_bytes",
    "GPU memory of the owner's processes. Absent where it has none, or one is not measured.",
    (*GPU_LABELS, *OWNER_LABELS),
)
UP = gauge(
    "gpuvitals_attribution_up",
    "Whether a source of owners works: kubelet, api_server, job_mapping or processes. "
    "Absent where the machine has no such source.",
    ("source",),
)
UNAVAILABLE = gauge(
    "gpuvitals_attribution_unavailable_info",
    "Why a source of owners does not work.",
    ("source", "reason"),
)
UNRESOLVED = gauge(
    "gpuvitals_attribution_unresolved",
    "Allocations that match no GPU (device, dra_claim), GPU processes that cannot be seen "
    "(process) or named (pod, slurm_job), and owners past the limit of a GPU (over_limit).",
    ("kind",),
)


class WorkloadCollector(SnapshotCollector):
    """The pods, Slurm jobs, containers and users that own each GPU."""

    name = "workload"
    declared = (INFO, NAME_INFO, LABEL_INFO, WATCHED, MIG_INFO, MEMORY, UP, UNAVAILABLE, UNRESOLVED)

    def families(self, snapshot: Snapshot) -> Iterable[Metric]:
        ownership = snapshot.ownership
        gpus = {device.uuid: gpu_labels(device) for device in snapshot.devices}
        yield INFO.of(
            ((*gpus[uuid], *owner.label_values()), 1)
            for uuid, owners in ownership.of_device.items()
            for owner in owners
        )
        yield NAME_INFO.of(
            ((*gpus[uuid], *owner.label_values(), job.kind, job.id, job.name, job.account), 1)
            for uuid, owners in ownership.of_device.items()
            for owner in owners
            if (job := owner.workload)
        )
        yield LABEL_INFO.of(
            ((*gpus[uuid], *owner.label_values(), *label), 1)
            for uuid, owners in ownership.of_device.items()
            for owner in owners
            for label in owner.labels
        )
        yield WATCHED.of(
            ((*gpu_labels(device), *owner.label_values()), int(is_watched))
            for device, owner, is_watched in coverage(snapshot)
        )
        yield MIG_INFO.of(
            ((*gpus[uuid], str(number), *owner.label_values()), 1)
            for (uuid, number), owners in ownership.of_instance.items()
            for owner in owners
        )
        yield MEMORY.of(
            ((*gpu_labels(device), *owner.label_values()), memory)
            for device in snapshot.devices
            for owner, memory in _memory_by_owner(device, ownership)
        )
        sources = ownership.sources.items()
        yield UP.of(((name,), int(state.up)) for name, state in sources)
        yield UNAVAILABLE.of(((name, state.reason), 1) for name, state in sources if not state.up)
        yield UNRESOLVED.of(((kind,), count) for kind, count in ownership.unresolved.items())


def _memory_by_owner(device: Device, ownership: Ownership) -> Iterator[tuple[Owner, int]]:
    listed = ownership.of_device.get(device.uuid, ())
    sizes: dict[Owner, list[int | None]] = {}
    for process in device.processes or ():
        if owner := _as_listed(ownership.of_process.get(process.pid), listed):
            sizes.setdefault(owner, []).append(process.memory_bytes)
    for owner, each in sizes.items():
        if None not in each:
            yield owner, sum(filter(None, each))


def _as_listed(owner: Owner | None, listed: tuple[Owner, ...]) -> Owner | None:
    """A process of an unknown container counts for its pod, if that has one container here."""
    if owner is None or owner in listed:
        return owner
    matches = [one for one in listed if one.pod and is_held_by(one, owner)]
    return matches[0] if len(matches) == 1 else None
