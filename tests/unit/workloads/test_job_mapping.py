import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.devices import reasons
from gpuvitals.devices.model import Device, Process
from gpuvitals.workloads.job_mapping import list_grants
from gpuvitals.workloads.model import Owner, SourceError
from tests.support.waiting import eventually

GPUS = [Device(0, "GPU-a", minor=4), Device(6, "GPU-b", minor=0)]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "jobs").mkdir()
    return tmp_path / "jobs"


def jobs_of(owners, devices=GPUS):
    eventually(lambda: owners.attribute(devices).sources["job_mapping"].up)
    found = owners.attribute(devices).of_device
    return {uuid: [owner.slurm_job_id for owner in listed] for uuid, listed in found.items()}


@pytest.mark.parametrize("name", ["6", "nvidia0", "GPU-b"])
def test_a_file_names_its_gpu_by_index_device_node_or_uuid(folder, attributor, name):
    (folder / name).write_text("42\n")
    assert jobs_of(attributor(dcgm_hpc_job_mapping_dir=str(folder))) == {"GPU-b": ["42"]}


def test_jobs_stay_on_their_gpus_when_a_lost_one_has_the_others_renumbered(folder, attributor):
    for index in range(3):
        (folder / str(index)).write_text(f"4{index}\n")
    owners = attributor(dcgm_hpc_job_mapping_dir=str(folder))
    whole = [Device(index, f"GPU-{index}") for index in range(3)]
    renumbered = [Device(0, "GPU-0", nvml=reasons.MISSING), Device(0, "GPU-1"), Device(1, "GPU-2")]
    expected = {"GPU-0": ["40"], "GPU-1": ["41"], "GPU-2": ["42"]}
    assert [jobs_of(owners, each) for each in (whole, renumbered, whole)] == [expected] * 3


def test_a_job_on_minor_0_is_not_charged_for_index_0(host, attributor):
    host.process(
        10, "0::/system.slice/slurmstepd.scope/job_42/step_0", environ="SLURM_JOB_GPUS=0\0"
    )
    devices = [GPUS[0], Device(6, "GPU-b", minor=0, processes=(Process(10, 1, 1),))]
    assert list(attributor().attribute(devices).of_device) == ["GPU-b"]


def test_a_mapped_job_gains_its_user_once_it_runs(folder, host, attributor):
    (folder / "0").write_bytes(b"\xef\xbb\xbf42\r\n\r\n 43 \r\n42")
    host.process(10, "4:freezer:/slurm/uid_3999999/job_42/step_0")
    devices = [Device(0, "GPU-a", processes=(Process(10, 1, 1),))]
    owners = attributor(dcgm_hpc_job_mapping_dir=str(folder))
    assert jobs_of(owners, devices) == {"GPU-a": ["42", "43"]}
    assert owners.attribute(devices).of_device["GPU-a"][0] == Owner("", "", "", "42", "3999999")
    (folder / "0").write_text("")
    eventually(lambda: jobs_of(owners, devices) == {"GPU-a": ["42"]})


def test_links_pipes_and_other_files_are_left_alone(folder, tmp_path):
    (tmp_path / "secret").write_text("hunter2")
    (folder / "0").symlink_to(tmp_path / "secret")
    os.mkfifo(folder / "1")
    (folder / "README").write_text("one job a line")
    assert list_grants(str(folder)) == []


def test_an_oversized_file_is_refused(folder):
    (folder / "0").write_text("1\n" * 100_000)
    with pytest.raises(SourceError, match="is over 16384 bytes"):
        list_grants(str(folder))


def test_a_missing_folder_is_a_source_that_is_down(folder, attributor):
    owners = attributor(dcgm_hpc_job_mapping_dir=str(folder / "typo"))
    assert eventually(lambda: owners.attribute(GPUS).sources["job_mapping"].reason == "missing")


@given(data=st.binary(max_size=60))
def test_any_bytes_give_printable_job_ids(folder, data):
    (folder / "0").write_bytes(data)
    for grant in list_grants(str(folder)):
        assert grant.owner.slurm_job_id
        assert grant.owner.slurm_job_id.isprintable()
