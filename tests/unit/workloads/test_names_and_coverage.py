"""What a job is called, and which owners of a GPU count as watched."""

import contextlib
from dataclasses import replace

import pytest

from gpuvitals.devices import reasons
from gpuvitals.devices.model import Device, Driver, Process
from gpuvitals.probe.workload import from_environment
from gpuvitals.sampling.coverage import coverage
from gpuvitals.sampling.snapshot import Snapshot
from gpuvitals.workloads.model import Owner, Ownership, Workload
from tests.support.pages import Bench

SLURM = {
    "SLURM_JOB_ID": "4722",
    "SLURM_ARRAY_JOB_ID": "4715",
    "SLURM_ARRAY_TASK_ID": "7",
    "SLURM_JOB_NAME": "sweep",
    "SLURM_JOB_ACCOUNT": "claimed",
}
ADA = Owner(slurm_job_id="4722", user="ada")


@pytest.fixture
def bench(tmp_path):
    with contextlib.closing(Bench(tmp_path / "pages")) as bench:
        yield bench


def test_the_nodes_word_comes_first_and_outlasts_the_epilog(bench):
    bench.rank(workload=from_environment(SLURM))
    charged = replace(ADA, workload=Workload("slurm", account="vision"))
    for owner, account in ((ADA, "claimed"), (charged, "vision"), (ADA, "vision")):
        bench.owner_of = lambda _, owner=owner: owner
        (job,) = bench.sample(after=6).jobs
        assert job.workload == Workload("slurm", "4715_7", "sweep", account, "ada")


def test_a_job_has_its_cgroups_id_with_no_variables_and_no_workload_with_no_scheduler(bench):
    bench.rank(workload=from_environment({}))
    assert bench.sample().jobs[0].workload is None
    bench.owner_of = lambda _: ADA
    assert bench.sample(after=6).jobs[0].workload == Workload("slurm", "4722", user="ada")


def test_any_name_fits_the_page_and_comes_out_printable(bench):
    names = dict.fromkeys(SLURM, "\x1b\udcff" * 5000)
    bench.rank(workload=from_environment(names))
    name = bench.sample().jobs[0].workload.name
    assert name == "\N{REPLACEMENT CHARACTER}" * 128


@pytest.mark.parametrize(
    ("owner", "on_another_gpu"),
    [(ADA, True), (Owner("ml", "train-0", "main"), True), (Owner(user="ada"), False)],
)
def test_a_probe_makes_its_owner_watched_until_it_ends(bench, owner, on_another_gpu):
    other = Owner(user="grace")
    devices = tuple(Device(n, f"GPU-{n}", processes=(Process(1, 1, 1),)) for n in (0, 1))
    ownership = Ownership(of_device={"GPU-0": (owner, other), "GPU-1": (owner,)})
    bench.owner_of, bench.devices = lambda _: owner, devices
    rank = bench.rank(gpu_uuid="GPU-0")

    def watched(*failed):
        driver = Driver(reasons.PENDING)
        snapshot = Snapshot(0.0, False, driver, devices, ownership, bench.sample())
        return [is_watched for *_, is_watched in coverage(replace(snapshot, failed_stages=failed))]

    assert watched() == [True, False, on_another_gpu]
    assert watched("jobs") == []
    rank.finish()
    assert watched() == [False, False, False]
