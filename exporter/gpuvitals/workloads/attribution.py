"""Gathers the sources of ownership at each sample. None of them can hold the sampler up."""

import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gpuvitals.devices.cuda.idle import Scheduler
from gpuvitals.devices.model import Device
from gpuvitals.devices.nvml.messages import PID_NAMESPACE, PROCESSES
from gpuvitals.settings import Settings
from gpuvitals.workloads import job_mapping, kubelet, names
from gpuvitals.workloads.background import Poller
from gpuvitals.workloads.device_ids import DeviceIds, Target, contested
from gpuvitals.workloads.kubelet import Grant
from gpuvitals.workloads.merge import is_held_by, with_owners
from gpuvitals.workloads.model import (
    NOBODY,
    UNRESOLVED_KINDS,
    UP,
    Allocation,
    Owner,
    Ownership,
    SourceState,
)
from gpuvitals.workloads.pod_metadata import PodMetadata
from gpuvitals.workloads.processes import ProcessInfo, ProcessOwners
from gpuvitals.workloads.schedulers import KUBERNETES, SchedulerDetector

_SAMPLES_PER_POLL = 5
_MIN_POLL_PERIOD, _MAX_POLL_PERIOD = 0.2, 10.0

_Allocations = dict[str, tuple[Allocation, ...]]


class Attributor:
    def __init__(self, settings: Settings) -> None:
        period = settings.sample_interval * _SAMPLES_PER_POLL
        period = min(max(period, _MIN_POLL_PERIOD), _MAX_POLL_PERIOD)
        self._period = period
        self._latest: tuple[object, float, Ownership] = None, 0.0, Ownership()
        self._processes = ProcessOwners(settings.procfs, settings.pod_logs)
        self._schedulers = SchedulerDetector(settings.procfs)
        self._last_seen: dict[str, Device] = {}
        self._described: list[Owner] = []  # Those whose scheduler says what their workload is.
        self._indexes: dict[str, int] = {}  # By UUID.
        self._socket = settings.pod_resources
        self._kubelet = Poller("kubelet", partial(_kubelet_grants, settings), period)
        self._job_mapping: Poller[Grant] | None = None
        if folder := settings.dcgm_hpc_job_mapping_dir:
            self._job_mapping = Poller(
                "job_mapping", partial(job_mapping.list_grants, folder), period
            )
        self._pods: PodMetadata | None = None
        if settings.kubernetes_api or settings.pod_labels:
            self._pods = PodMetadata(settings.pod_labels, period)

    def attribute(self, devices: Sequence[Device]) -> Ownership:
        """While the same processes and grants are on the same GPUs, an answer lasts for a poll."""
        now, (inputs, until, ownership) = time.monotonic(), self._latest
        on_kubernetes = self._kubelet.started or _may_exist(self._socket)
        pollers = (self._kubelet if on_kubernetes else None, self._job_mapping)
        present = [_tenancy(device) for device in devices], [p.latest() for p in pollers if p]
        if present != inputs or now >= until:
            ownership = self._attribute(devices, on_kubernetes)
            is_settled = now > self._processes.incomplete_until and not self._pods
            is_settled &= not ownership.unresolved["process"]
            self._latest = present, now + self._period * is_settled, ownership
        return ownership

    def _attribute(self, devices: Sequence[Device], on_kubernetes: bool) -> Ownership:
        unresolved = Counter(dict.fromkeys(UNRESOLVED_KINDS, 0))
        sources: dict[str, SourceState] = {}
        allocations = self._allocations(devices, on_kubernetes, sources, unresolved)
        holders = {one.owner for listed in allocations.values() for one in listed}
        self._described = [owner for owner in holders if owner.workload]
        identities = self._identities(devices, allocations)
        unseen = sum(identity is None for identity in identities.values())
        unresolved["process"] = unseen
        unresolved.update(one.unresolved for one in identities.values() if one and one.unresolved)
        blind = unseen == len(identities) > 0 and not self._processes.shows_host_pids
        blind |= any(device.absent.get(PROCESSES) == PID_NAMESPACE for device in devices)
        sources["processes"] = SourceState(up=False, reason="pid_namespace") if blind else UP

        owned = {pid: one for pid, one in identities.items() if one and one.owner}
        of_process = {pid: self._with_metadata(one.owner) for pid, one in owned.items()}
        if self._pods:
            sources["api_server"] = self._pods.state()
        known = Ownership(
            of_process=of_process,
            allocations=allocations,
            sources=sources,
            unresolved=unresolved,
        )
        users = {pid: of_process[pid] for pid, one in owned.items() if not one.serves_others}
        return with_owners(known, devices, users)

    def owner_of(self, pid: int) -> Owner:
        """The owner of a process that was found in procfs, rather than named by the driver."""
        identity = self._processes.identify(pid)
        if identity is None:
            return NOBODY
        holder = next((one for one in self._described if is_held_by(one, identity.owner)), None)
        owner = replace(identity.owner, workload=holder.workload) if holder else identity.owner
        return self._with_metadata(owner)

    def scheduler(self) -> Scheduler | None:
        """This node's scheduler. Of several, one whose allocations we cannot see comes first."""
        found = [
            Scheduler(
                name, self._kubelet.started if name == KUBERNETES else bool(self._job_mapping)
            )
            for name in self._schedulers.names()
        ]
        if self._kubelet.started:
            found.append(Scheduler(KUBERNETES, reports_allocations=True))
        if self._job_mapping:
            found.append(Scheduler("a batch scheduler", reports_allocations=True))
        return min(found, key=lambda one: one.reports_allocations, default=None)

    def close(self) -> None:
        self._kubelet.close()
        if self._job_mapping:
            self._job_mapping.close()
        if self._pods:
            self._pods.close()

    def _with_metadata(self, owner: Owner) -> Owner:
        return self._pods.describe(owner) if self._pods else owner

    def _allocations(
        self,
        devices: Sequence[Device],
        on_kubernetes: bool,
        sources: dict[str, SourceState],
        unresolved: Counter[str],
    ) -> _Allocations:
        if not (on_kubernetes or self._job_mapping):
            return {}
        # A GPU that is down lists no MIG instances, and it is then that their owners matter.
        self._last_seen = {
            one.uuid: one if one.nvml.available else self._last_seen.get(one.uuid, one)
            for one in devices
        }
        # NVML renumbers the GPUs behind one that is lost, but the scheduler does not.
        kept = self._indexes if any(one.nvml.reason == "lost" for one in devices) else {}
        self._indexes = {one.uuid: kept.get(one.uuid, one.index) for one in devices}
        ids = DeviceIds(self._last_seen.values(), self._indexes)
        found: dict[str, list[Allocation]] = {}

        def add(name: str, poller: Poller[Grant], find: Callable[[str], Target | None]) -> None:
            sources[name], grants = poller.latest()
            ambiguous = contested(grant.device_id for grant in grants if grant.claim)
            for grant in grants:
                if grant.device_id not in ambiguous and (target := find(grant.device_id)):
                    owner = self._with_metadata(grant.owner)
                    one = Allocation(owner, target.gpu_instance, target.replica, grant.claim)
                    found.setdefault(target.uuid, []).append(one)
                else:
                    unresolved["dra_claim" if grant.claim else "device"] += 1

        if on_kubernetes:
            add("kubelet", self._kubelet, ids.from_kubelet)
        if self._job_mapping:
            add("job_mapping", self._job_mapping, ids.from_job_mapping)
        # The kubelet's order changes from one answer to the next.
        return {
            uuid: tuple(sorted(listed, key=lambda one: (one.owner, one.replica)))
            for uuid, listed in found.items()
        }

    def _identities(
        self, devices: Sequence[Device], allocations: _Allocations
    ) -> dict[int, ProcessInfo | None]:
        identities: dict[int, ProcessInfo | None] = {}
        for device in devices:
            for process in device.processes or ():
                if identities.get(process.pid) is None:
                    identity = self._processes.identify(process.pid)
                    trusted = identity and self._trusts(identity, allocations.get(device.uuid, ()))
                    identities[process.pid] = identity if trusted else None
        return identities

    def _trusts(self, identity: ProcessInfo, allocations: Sequence[Allocation]) -> bool:
        """Whether the driver means this process. In another pid namespace, it may mean another."""
        return (
            self._processes.shows_host_pids
            or identity.has_gpu_open
            or any(is_held_by(one.owner, identity.owner) for one in allocations)
        )


def _tenancy(device: Device) -> object:
    """All that a GPU's owners depend on."""
    pids = device.processes and [(each.pid, each.gpu_instance) for each in device.processes]
    instances = device.instances and [(each.gpu_instance, each.uuids) for each in device.instances]
    place = device.uuid, device.index, device.minor, device.pci_bus_id
    return place, device.nvml, pids, instances, device.absent.get(PROCESSES)


def _kubelet_grants(settings: Settings) -> list[Grant]:
    grants = kubelet.list_grants(settings.pod_resources)
    uids = names.pod_uids(settings.pod_logs) if grants else {}
    return [
        Grant(replace(owner, pod_uid=uids.get((owner.namespace, owner.pod), "")), device_id, claim)
        for owner, device_id, claim in grants
    ]


def _may_exist(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
