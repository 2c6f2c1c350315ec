import json
import os
import shutil
import threading

from gpuvitals.devices.model import Device, Process
from gpuvitals.workloads import names
from gpuvitals.workloads.model import NOBODY, Owner
from gpuvitals.workloads.procfs import Procfs
from tests.support.host import container_id, pod_uid
from tests.support.waiting import eventually

UNNAMED_UID = 3_999_999
OPAQUE_JOB = "0::/system.slice/slurmstepd.scope/s5K1KKYAYG5D00/step_0/user/task_0"


def gpu(*pids):
    return [Device(0, "GPU-a", processes=tuple(Process(pid, 1, 1) for pid in pids))]


def settles_on(owners, pid, owner):
    """Names are looked up in the background, so on a busy machine they come a sample late."""
    return eventually(lambda: owners.owner_of(pid) == owner)


def test_a_plain_process_belongs_to_its_user_by_name_or_else_by_number(host, attributor):
    host.process(10, uid=0)
    host.process(11, uid=UNNAMED_UID)
    owners = attributor()
    assert settles_on(owners, 10, Owner(user="root"))
    assert settles_on(owners, 11, Owner(user=str(UNNAMED_UID)))


def test_the_kernels_own_procfs_is_read_like_the_fixtures():
    procfs = Procfs("/proc")
    assert procfs.uid(os.getpid()) == os.getuid()
    assert procfs.stat(os.getpid()).parent == os.getppid()
    assert 0 < procfs.stat(os.getppid()).start_ticks <= procfs.stat(os.getpid()).start_ticks


def test_a_pod_is_named_by_its_log_folder_and_a_container_by_its_mounts(host, attributor):
    mount = f"1 2 8:1 /var/lib/kubelet/pods/{pod_uid('web')}/containers/app/5e /dev/termination-log"
    host.pod_process(10, "solo")
    host.pod_process(11, "web", containers=("app", "app-proxy"), mountinfo=mount)
    host.pod_process(12, "web")
    assert attributor().attribute(gpu(10, 11, 12)).of_process == {
        10: Owner("ml", "solo", "main"),
        11: Owner("ml", "web", "app"),
        12: Owner("ml", "web"),
    }


def test_a_pod_without_a_log_folder_is_counted_and_not_passed_off_as_a_user(host, attributor):
    host.pod_process(10, "solo")
    shutil.rmtree(host.pod_logs)
    ownership = attributor().attribute(gpu(10))
    assert (ownership.of_device, ownership.unresolved["pod"]) == ({}, 1)


def test_a_container_has_its_engines_name_or_else_its_short_id(host, attributor):
    docker, podman, unknown = map(container_id, "abc")
    records = {
        f"docker/containers/{docker}/config.v2.json": {"Name": "/notebook"},
        "containers/storage/overlay-containers/containers.json": [{"id": podman, "names": ["llm"]}],
    }
    for name, record in records.items():
        path = host.procfs / "1/root/var/lib" / name
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(record))
    host.process(10, f"0::/system.slice/docker-{docker}.scope")
    host.process(11, f"0::/machine.slice/libpod-{podman}.scope")
    host.process(12, f"0::/docker/{unknown}")
    owners = attributor()
    for pid, name in {10: "notebook", 11: "llm", 12: unknown[:12]}.items():
        assert settles_on(owners, pid, Owner(container=name, user="root"))


def test_a_slurm_job_belongs_to_the_user_that_its_cgroup_names(host, attributor):
    host.process(10, f"4:freezer:/slurm/uid_{UNNAMED_UID}/job_42/step_0", uid=0)
    assert attributor().owner_of(10) == Owner(slurm_job_id="42", user=str(UNNAMED_UID))


def test_an_opaque_slurm_cgroup_is_resolved_by_the_step_daemon_first(host, attributor):
    host.process(8, name="slurmstepd", cmdline="slurmstepd: [42.batch]\0")
    host.process(9, name="slurmstepd", cmdline="slurmstepd: [13.0]\0", parent=8, uid=1000)
    host.process(10, OPAQUE_JOB, parent=9, environ="SLURM_JOB_ID=13\0")
    host.process(11, OPAQUE_JOB, environ="TOKEN=secret\0SLURM_JOB_ID=43\0")
    owners = attributor()
    assert settles_on(owners, 10, Owner(slurm_job_id="42", user="root"))
    assert settles_on(owners, 11, Owner(slurm_job_id="43", user="root"))


def test_a_slurm_job_that_no_source_names_is_counted_and_gets_no_id(host, attributor):
    host.process(10, OPAQUE_JOB, uid=UNNAMED_UID, environ="SLURM_JOB_ID=$(secret)\0")
    ownership = attributor().attribute(gpu(10))
    assert ownership.of_process == {10: Owner(user=str(UNNAMED_UID))}
    assert ownership.unresolved["slurm_job"] == 1


def test_a_process_alone_does_not_make_a_gpu_allocated(host, attributor):
    host.process(10)
    ownership = attributor().attribute(gpu(10))
    assert ownership.of_device["GPU-a"]
    assert not ownership.may_be_allocated("GPU-a")


def test_a_reused_pid_gets_its_new_owner_at_once(host, attributor):
    owners = attributor()
    host.pod_process(10, "first", started=100)
    assert owners.owner_of(10).pod == "first"
    host.pod_process(10, "second", started=200)
    assert owners.owner_of(10).pod == "second"
    shutil.rmtree(host.procfs / "10")
    assert owners.owner_of(10) == NOBODY


def test_in_another_pid_namespace_a_stranger_with_the_same_pid_is_not_charged(host, attributor):
    shutil.rmtree(host.procfs / "2")
    host.process(10)
    descriptors = host.process(11) / "fd"
    descriptors.mkdir()
    (descriptors / "5").symlink_to("/dev/nvidiactl")
    owners = attributor()

    ownership = owners.attribute(gpu(10))
    assert (ownership.of_process, ownership.unresolved["process"]) == ({}, 1)
    assert ownership.sources["processes"].reason == "pid_namespace"
    assert list(owners.attribute(gpu(10, 11)).of_process) == [11]


def test_a_rank_that_was_met_before_it_opened_its_gpu_is_owned_soon_after(
    host, attributor, monkeypatch
):
    monkeypatch.setattr("gpuvitals.workloads.processes._LIFETIME_INCOMPLETE", 0)
    shutil.rmtree(host.procfs / "2")
    descriptors = host.pod_process(10, "trainer") / "fd"
    owners = attributor()
    assert owners.owner_of(10).pod == "trainer"
    descriptors.mkdir()
    (descriptors / "5").symlink_to("/dev/nvidiactl")
    assert list(owners.attribute(gpu(10)).of_process) == [10]


def test_a_hung_user_directory_does_not_hold_up_the_sample(host, attributor, monkeypatch):
    answer = threading.Event()
    monkeypatch.setattr(names, "user_name", lambda uid: answer.wait(60) and "alice")
    monkeypatch.setattr("gpuvitals.workloads.processes._LIFETIME_INCOMPLETE", 0)
    host.process(10, uid=1000)
    owners = attributor()
    before = threading.active_count()
    assert {owners.owner_of(10) for _ in range(20)} == {Owner(user="1000")}
    assert threading.active_count() <= before + 1
    answer.set()
    assert settles_on(owners, 10, Owner(user="alice"))


def test_owners_past_the_limit_are_dropped_and_counted(host, attributor):
    for pid in range(100, 170):
        host.pod_process(pid, f"pod-{pid}")
    ownership = attributor().attribute(gpu(*range(100, 170)))
    assert (len(ownership.of_device["GPU-a"]), ownership.unresolved["over_limit"]) == (64, 6)


def test_an_answer_is_kept_only_while_the_same_processes_are_on_the_gpus(host, attributor):
    host.pod_process(10, "solo")
    host.pod_process(11, "web")
    owners = attributor(sample_interval=60)
    assert eventually(lambda: owners.attribute(gpu(10)) is owners.attribute(gpu(10)))
    assert owners.attribute(gpu(11)).of_process == {11: Owner("ml", "web", "main")}
    assert owners.attribute(gpu()).of_process == {}
