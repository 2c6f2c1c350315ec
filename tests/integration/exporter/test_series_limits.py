"""Limits that no real or stand-in node reaches."""

from gpuvitals.collectors.verdict import MAX_CULPRITS, VerdictCollector
from gpuvitals.devices import reasons
from gpuvitals.devices.model import Driver
from gpuvitals.devices.nvml.inventory import GpuInventory
from gpuvitals.devices.nvml.messages import MAX_GPUS, GpuIdentity
from gpuvitals.jobs.model import Job, Training
from gpuvitals.jobs.peers.model import JobView
from gpuvitals.jobs.verdicts.model import Verdict
from gpuvitals.sampling.snapshot import Snapshot


def test_of_gpus_that_have_gone_only_the_newest_are_remembered():
    inventory, uuids = (
        GpuInventory(lifetime=60),
        [f"GPU-{number:04}" for number in range(3 * MAX_GPUS)],
    )

    for uuid in uuids:
        inventory.update(1, {0: GpuIdentity(uuid=uuid)}, {})

    gone = [device.uuid for device in inventory.devices() if device.nvml is reasons.MISSING]
    assert gone == uuids[-1 - MAX_GPUS : -1]


def test_culprits_past_the_limit_are_counted():
    worst_first = tuple(range(MAX_CULPRITS + 5, 0, -1))
    job = Job("job", 64, (), JobView(Verdict("straggler", "", worst_first, "compute")))
    snapshot = Snapshot(0, False, Driver(reasons.PENDING), training=Training((job,)))

    samples = {each.name: each.samples for each in VerdictCollector(lambda: snapshot).collect()}

    named = tuple(int(each.labels["rank"]) for each in samples["gpuvitals_job_culprit_info"])
    assert named == worst_first[:MAX_CULPRITS]
    assert [each.value for each in samples["gpuvitals_job_culprits_omitted"]] == [5]
