import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvitals.probe.formats.proc_stat import parse_stat
from gpuvitals.workloads.cgroups import Placement, parse_cgroups

UID = "3f2a9c1e-77aa-4b0c-9d11-0123456789ab"
SLICE = UID.replace("-", "_")
ID = "c0ffee" * 10 + "beef"
OTHER = "a" * 64


@pytest.mark.parametrize(
    "text",
    [
        f"0::/kubepods/burstable/pod{UID}/{ID}",
        f"0::/kubepods/pod{UID}/crio-{ID}",
        f"0::/kubepods.slice/kubepods-pod{SLICE}.slice/crio-{ID}.scope/container",
        f"0::/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{SLICE}.slice"
        f"/cri-containerd-{ID}.scope",
        f"3:cpu:/system.slice/containerd.service/kubepods-pod{SLICE}.slice:cri-containerd:{ID}",
        f"5:rdma:/\n4:memory:/kubepods/pod{UID}/{ID}\n0::/system.slice/containerd.service",
        f"0::/../../pod{UID}/{ID}",
        f"0::/../../kubepods-burstable-pod{SLICE}.slice/docker-{ID}.scope",
        f"0::/system.slice/docker-{OTHER}.scope/kubelet.slice/kubelet-kubepods-pod{SLICE}.slice"
        f"/cri-containerd-{ID}.scope",
        f"0::/kubepods/pod{UID}/{ID}/kubepods/pod{'1' * 32}/{OTHER}",
    ],
)
def test_a_pod_is_found_under_either_version_driver_and_namespace(text):
    assert parse_cgroups(text + "\n") == Placement(pod_uid=UID, container_id=ID)


@pytest.mark.parametrize(
    "path",
    [
        f"/docker/{ID}",
        f"/system.slice/docker-{ID}.scope",
        f"/../{ID}",
        f"/libpod_parent/libpod-{ID}",
        f"/machine.slice/machine-libpod_pod_{OTHER}.slice/libpod-{ID}.scope/container",
        f"/user.slice/user-1000.slice/user@1000.service/user.slice/libpod-{ID}.scope",
    ],
)
def test_docker_and_podman_containers_are_not_pods(path):
    assert parse_cgroups(f"0::{path}\n") == Placement(container_id=ID)


@pytest.mark.parametrize(
    ("text", "job", "uid"),
    [
        ("7:cpu:/system.slice/slurmd.service\n4:freezer:/slurm/uid_1001/job_42/step_0", "42", 1001),
        ("4:memory:/slurm_node07/uid_1001/job_42/step_batch/task_0", "42", 1001),
        ("0::/system.slice/slurmstepd.scope/job_42/step_0/user/task_0", "42", None),
        ("0::/system.slice/node07_slurmstepd.scope/job_42/step_extern/user", "42", None),
        ("0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_0", "", None),
        ("0::/system.slice/slurmstepd.scope/job_/step_0", "", None),
    ],
)
def test_a_slurm_job_has_its_own_id_or_none(text, job, uid):
    assert parse_cgroups(text) == Placement(in_slurm=True, slurm_job_id=job, slurm_uid=uid)


@pytest.mark.parametrize(
    "path",
    [
        "/",
        "/user.slice/user-1000.slice/session-3.scope",
        "/system.slice/job_42",
        "/system.slice/slurm_exporter.service/main",
        "/system.slice/slurmstepd.scope/system",
        "/user.slice/user-1000.slice/user@1000.service/slurmstepd.scope/job_42",
        f"/machine.slice/libpod-conmon-{ID}.scope",
    ],
)
def test_other_paths_name_no_workload(path):
    assert parse_cgroups(f"0::{path}\n") == Placement()


PIECES = ["/", "\n", "0::", ":", "pod", UID, SLICE, ID, ".slice", "-", "slurm", "job_", "uid_", "7"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=30).map("".join))
def test_any_text_gives_only_ids_that_it_holds(text):
    placement = parse_cgroups(text)
    assert placement.pod_uid in text.replace("_", "-")
    assert placement.container_id in text
    assert not placement.slurm_job_id or f"job_{placement.slurm_job_id}" in text


def test_deep_and_long_paths_are_cut_off():
    assert parse_cgroups("0::" + "/a" * 100_000 + f"/{ID}") == Placement()
    assert parse_cgroups("0::/" + "-pod" * 1_000_000) == Placement()


@given(st.binary(max_size=15))
def test_no_process_name_shifts_the_fields_of_stat(name):
    stat = parse_stat(b"9 (" + name + b") S 8 1 1 0 -1 0 " + b"0 " * 12 + b"777 0\n")
    assert (stat.parent, stat.start_ticks) == (8, 777)
    assert parse_stat(name) is None
