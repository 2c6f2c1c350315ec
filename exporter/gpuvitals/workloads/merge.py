"""Joins what schedulers allocated with who is really on each GPU."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gpuvitals.devices.model import Device
from gpuvitals.workloads.model import Allocation, Owner, Ownership

MAX_OWNERS = 64  # A GPU keeps this many: first those with an allocation, then by name.


def is_held_by(allocated: Owner, user: Owner) -> bool:
    """Whether a process of `user` belongs to the pod or job that has the allocation."""
    if not allocated.pod:
        return allocated.slurm_job_id == user.slurm_job_id
    same_pod = (allocated.namespace, allocated.pod) == (user.namespace, user.pod)
    return same_pod and user.container in ("", allocated.container)


def with_owners(
    known: Ownership, devices: Iterable[Device], users: Mapping[int, Owner]
) -> Ownership:
    """Fills in the owners of every board and instance in `known`. `users` is by pid."""
    of_device: dict[str, tuple[Owner, ...]] = {}
    of_instance: dict[tuple[str, int], tuple[Owner, ...]] = {}
    over_limit = 0
    for device in devices:
        allocations = known.allocations.get(device.uuid, ())
        running = [
            (process.gpu_instance, users[process.pid])
            for process in device.processes or ()
            if process.pid in users
        ]
        if not (allocations or running):
            continue
        owners = _merge(allocations, (owner for _, owner in running))
        over_limit += len(owners[MAX_OWNERS:])
        of_device[device.uuid] = owners[:MAX_OWNERS]
        for number in {one.gpu_instance for one in allocations} | {one for one, _ in running}:
            if number is not None:
                of_instance[device.uuid, number] = _merge(
                    [one for one in allocations if one.gpu_instance == number],
                    (owner for one, owner in running if one == number),
                )[:MAX_OWNERS]
    unresolved = {**known.unresolved, "over_limit": over_limit}
    return replace(known, of_device=of_device, of_instance=of_instance, unresolved=unresolved)


def _merge(allocations: Sequence[Allocation], users: Iterable[Owner]) -> tuple[Owner, ...]:
    """Each owner once, under the fullest description that there is of it."""
    allocated = {one.owner for one in allocations}
    holders: set[Owner] = set()
    others: set[Owner] = set()
    idle = set(allocated)
    for user in set(users):
        held = {owner for owner in allocated if is_held_by(owner, user)}
        idle -= held
        holders.update(
            replace(
                user,
                container=one.container or user.container,
                workload=one.workload or user.workload,
                labels=one.labels or user.labels,
            )
            for one in held
        )
        if not held:
            others.add(user)
    return (*sorted(holders | idle), *sorted(others))
