"""Which owners of a GPU have a probe that reports, and so get verdicts."""

from collections.abc import Iterator

from gpuvitals.devices.model import Device
from gpuvitals.jobs.model import Rank
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.workloads.merge import is_held_by
from gpuvitals.workloads.model import Owner


def coverage(snapshot: Snapshot) -> Iterator[tuple[Device, Owner, bool]]:
    """Yields each GPU's owners, with whether each is watched. Nothing if the jobs were not read."""
    if "jobs" in snapshot.failed_stages:
        return
    ranks = [rank for job in snapshot.training.jobs for rank in job.ranks if not rank.state.ended]
    for device in snapshot.devices:
        pids = {process.pid for process in device.processes or ()}
        here = [r for r in ranks if r.state.pid in pids or r.state.gpu_uuid == device.uuid]
        for owner in snapshot.ownership.of_device.get(device.uuid, ()):
            yield device, owner, _is_watched(owner, here, ranks)


def _is_watched(owner: Owner, on_the_gpu: list[Rank], on_the_node: list[Rank]) -> bool:
    """A pod or a Slurm job is one workload on all of its GPUs, and a user is not."""
    if owner.pod or owner.slurm_job_id:
        return any(is_held_by(owner, rank.owner) for rank in on_the_node)
    return any(rank.owner == owner for rank in on_the_gpu)
