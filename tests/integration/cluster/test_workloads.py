"""What the DaemonSet sees of other pods, and which of its privileges each sight needs."""

import json

import pytest

from tests.integration.cluster import images
from tests.integration.cluster.example_job import NAMESPACE, ExampleJob, allocated_gpu
from tests.integration.cluster.node import ADDRESS, until
from tests.support.standin import MIB

NOTEBOOK = {
    "apiVersion": "v1",
    "kind": "Pod",
    "metadata": {"name": "notebook"},
    "spec": {
        "terminationGracePeriodSeconds": 0,
        "containers": [
            {
                "name": "jupyter",
                "image": images.BASE,
                "command": ["sleep", "infinity"],
                "resources": {"limits": {"nvidia.com/gpu": 1}},
            }
        ],
    },
}
SIGHTS = {
    "job": ("gpuvitals_rank_info", {}),
    "idle GPU's pod": ("gpuvitals_workload_info", {"workload_pod": "notebook"}),
    "process's pod": ("gpuvitals_process_memory_bytes", {"workload_namespace": NAMESPACE}),
}
# Each privilege: the chart's values and the pod's fields that take it away, and the sight lost.
WITHOUT = {
    "sys-ptrace": ({"capabilities": []}, {}, "job"),
    "host-pid": ({}, {"hostPID": False}, "job"),
    "uid-0": ({}, {"securityContext": {"runAsUser": 65532}}, "idle GPU's pod"),
    "pod-resources": ({"hostPaths": {"podResources": ""}}, {}, "idle GPU's pod"),
    "pod-logs": ({"hostPaths": {"podLogs": ""}}, {}, "process's pod"),
}


def sights(release):
    metrics = release.metrics()
    return {sight for sight, (name, labels) in SIGHTS.items() if metrics.select(name, **labels)}


def index_of(driver, uuid):
    return [gpu.uuid for gpu in driver.gpus].index(uuid)


@pytest.fixture(scope="module")
def idle_gpu(node):
    """The UUID of a GPU that a pod holds and does not use."""
    node.apply(NOTEBOOK, namespace=NAMESPACE)
    yield allocated_gpu(node, "notebook")
    node.kubectl("-n", NAMESPACE, "delete", "pod", "notebook")


@pytest.fixture(scope="module")
def job(node, release, driver, tmp_path_factory):
    """The example Job, training. The driver lists rank 0 as a process on that pod's GPU."""
    # The pod sees the whole sandbox, and would still retain the rank 0 of an earlier test's job.
    release.install(podAnnotations={"revision": "with-no-earlier-job"}).wait()
    job = ExampleJob(node, tmp_path_factory.mktemp("job"))
    job.start()
    gpu = index_of(driver, allocated_gpu(node, job.pod_name(0)))
    steps = "gpuvitals_rank_step_seconds_count"
    until(lambda: all(release.metrics().value(steps, rank=rank) for rank in (0, 1)), timeout=300)
    [rank] = release.metrics().select("gpuvitals_rank_info", rank=0)
    driver.set_processes(gpu, {int(rank.labels["pid"]): 900 * MIB})
    yield job
    driver.set_processes(gpu, {})
    job.stop()


def test_a_gpus_metrics_join_with_the_pod_that_holds_it(release, driver, idle_gpu, query):
    driver.set(index_of(driver, idle_gpu), power_mw=71_000)
    joined = (
        "gpuvitals_power_watts * on (uuid) group_right "
        'gpuvitals_workload_info{workload_pod="notebook"} == 71'
    )
    [(labels, _)] = until(lambda: query(joined))
    assert labels["uuid"] == idle_gpu
    assert (labels["workload_namespace"], labels["workload_container"]) == (NAMESPACE, "jupyter")


def test_dcgm_names_carry_the_pod_and_the_node(variant, idle_gpu):
    counters = "DCGM_FI_DEV_GPU_TEMP, gauge, GPU temperature (in C).\n"
    compatible = variant("dcgm", dcgm={"compat": "classic", "counters": counters}).wait()
    [sample] = until(lambda: compatible.metrics().select("DCGM_FI_DEV_GPU_TEMP", pod="notebook"))
    assert (sample.labels["UUID"], sample.labels["Hostname"]) == (idle_gpu, "gpu-node")
    assert not compatible.metrics().select("DCGM_FI_DEV_POWER_USAGE")


def test_the_api_server_gives_an_unwatched_pod_its_name_and_labels(node, variant, idle_gpu):
    labels = ["team=vision", "private=x", "ray.io/cluster=tune"]
    node.kubectl("-n", NAMESPACE, "label", "pod", "notebook", *labels)
    asking = variant(
        "asking",
        apiServer={"enabled": True, "podLabels": ["team", "absent"]},
        sampleInterval="200ms",
        extraEnv=[
            {"name": "LD_LIBRARY_PATH", "value": "/driver"},
            {"name": "KUBERNETES_SERVICE_HOST", "value": ADDRESS},
            {"name": "KUBERNETES_SERVICE_PORT", "value": "6443"},
        ],
    ).wait()

    [label] = until(lambda: asking.metrics().select("gpuvitals_workload_label_info"))

    expected = {"uuid": idle_gpu, "workload_pod": "notebook", "label": "team", "value": "vision"}
    assert expected.items() <= label.labels.items()
    named = {"kind": "RayCluster", "name": "tune", "account": NAMESPACE}
    assert asking.metrics().select("gpuvitals_workload_name_info", uuid=idle_gpu, **named)


def test_ranks_in_two_pods_are_one_job_with_their_owners(release, job, query):
    def ranks():
        return sorted(
            (labels["rank"], labels["workload_pod"], labels["workload_container"])
            for labels, _ in query(f'gpuvitals_rank_info{{workload_namespace="{NAMESPACE}"}}')
        )

    expected = [(str(rank), job.pod_name(rank), "train") for rank in (0, 1)]
    until(lambda: ranks() == expected)
    until(lambda: [one["world_size"] for one in release.json()["jobs"]] == [2])
    assert release.metrics().select("gpuvitals_job_info", scheduler_id=f"{NAMESPACE}/train")
    until(lambda: query('gpuvitals_rank_collective_seconds_count{op="all_reduce"} > 0'))


def test_why_answers_inside_the_pod_with_every_rank(release, job):
    def answer():
        result = release.execute("gpuvitals", "why", "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    whole = until(answer)
    assert [rank["rank"] for rank in whole["ranks"]] == [0, 1]
    assert whole["missing"] == []


def test_process_memory_is_labelled_with_its_pod(job, query):
    memory = f'gpuvitals_process_memory_bytes{{workload_pod="{job.pod_name(0)}"}}'
    [(labels, value)] = until(lambda: query(memory))
    assert (labels["workload_container"], value) == ("train", 900 * MIB)


def test_each_privilege_of_the_full_profile_is_needed(node, release, variant, job, idle_gpu):
    reduced = {}
    for privilege, (values, fields, _) in WITHOUT.items():
        reduced[privilege] = one = variant(f"without-{privilege}", **values)
        if fields:
            patch = json.dumps({"spec": {"template": {"spec": fields}}})
            node.kubectl("-n", one.namespace, "patch", "daemonset", one.name, "--patch", patch)
    # Started last, so each of the others has had longer than it takes to see everything.
    for one in reduced.values():
        one.wait()
    control = variant("control").wait()
    until(lambda: sights(control) == set(SIGHTS))

    for privilege, (_, _, lost) in WITHOUT.items():
        until(lambda one=reduced[privilege]: one.metrics().select("gpuvitals_power_watts"))
        assert lost not in sights(reduced[privilege]), privilege


def test_the_kernel_log_needs_a_privileged_container(variant):
    def opens_kernel_log(release):
        return release.wait().execute("python", "-c", "open('/dev/kmsg').close()")

    privileged = variant("kernel-log", kernelLog=True)
    mounted = variant(
        "kernel-log-mounted",
        capabilities=["SYSLOG"],
        extraVolumes=[{"name": "kmsg", "hostPath": {"path": "/dev/kmsg"}}],
        extraVolumeMounts=[{"name": "kmsg", "mountPath": "/dev/kmsg"}],
    )
    assert opens_kernel_log(privileged).returncode == 0
    assert "Operation not permitted" in opens_kernel_log(mounted).stderr


# Last, because it ends the job that the others share.
def test_a_rank_is_still_shown_after_its_pod_is_killed(node, release, job, query):
    pod = job.pod_name(1)
    steps = release.metrics().value("gpuvitals_rank_step_seconds_count", rank=1)

    node.kubectl("-n", NAMESPACE, "delete", "pod", pod)

    until(lambda: not list(node.sandbox.path("/var/lib/kubelet/pods").glob("*/volumes/*/shm")))
    until(lambda: query('gpuvitals_rank_up{rank="1"} == 0'))
    metrics = release.metrics()
    assert metrics.value("gpuvitals_rank_step_seconds_count", rank=1) >= steps
    assert metrics.select("gpuvitals_rank_info", rank=1, workload_pod=pod)
