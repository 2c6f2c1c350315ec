"""Simulated owners: a training pod, a pod on each MIG instance and a forgotten notebook."""

from collections.abc import Sequence

from gpuvitals.devices.model import Device
from gpuvitals.workloads.merge import with_owners
from gpuvitals.workloads.model import UNRESOLVED_KINDS, UP, Allocation, Owner, Ownership, Workload

_PRETRAINING = Workload("Job", "research/llm-pretrain", "llm-pretrain", "research")
TRAINER = Owner(
    "research", "llm-pretrain-0", "trainer", workload=_PRETRAINING, labels=(("team", "language"),)
)
NOTEBOOK = Owner("analytics", "notebook-0", "jupyter", labels=(("team", "growth"),))


def _owner_on(gpu_instance: int | None) -> Owner:
    return TRAINER if gpu_instance is None else Owner("serving", f"ranker-{gpu_instance}", "server")


def _allocations(device: Device) -> tuple[Allocation, ...]:
    if not device.processes:
        return (Allocation(NOTEBOOK),)
    in_use = dict.fromkeys(process.gpu_instance for process in device.processes)
    return tuple(Allocation(_owner_on(number), number) for number in in_use)


class SimulatedAttributor:
    def attribute(self, devices: Sequence[Device]) -> Ownership:
        users = {
            process.pid: _owner_on(process.gpu_instance)
            for device in devices
            for process in device.processes or ()
        }
        known = Ownership(
            of_process=users,
            allocations={device.uuid: _allocations(device) for device in devices},
            sources={"kubelet": UP, "processes": UP},
            unresolved=dict.fromkeys(UNRESOLVED_KINDS, 0),
        )
        return with_owners(known, devices, users)

    def owner_of(self, pid: int) -> Owner:
        return TRAINER

    def close(self) -> None:
        """There is nothing to release."""
