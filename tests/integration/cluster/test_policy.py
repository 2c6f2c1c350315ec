"""The admission policy on a real API server, and the pods that it has changed on a real kubelet."""

import json
from pathlib import Path

import pytest

from tests.integration.cluster import images
from tests.integration.cluster.example_job import ExampleJob, give_torch
from tests.integration.cluster.node import ADDRESS, until
from tests.support.pod_kinds import POD_KINDS

WATCHED, LISTED, STRICT = "watched", "listed", "strict"
BOOTSTRAP = "/.gpuvitals/bootstrap"
GPU = {"limits": {"nvidia.com/gpu": "1"}}


def pod(name="pod", watch=None, spec=None, metadata=None, **container):
    labels = {"gpuvitals/watch": watch} if watch else {}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels, **(metadata or {})},
        "spec": {
            "restartPolicy": "Never",
            "containers": [{"name": "main", "image": images.BASE, "resources": GPU, **container}],
            **(spec or {}),
        },
    }


def admitted(node, namespace, manifest):
    """The pod as the API server would store it."""
    options = ["--dry-run=server", "--warnings-as-errors", "--validate=false", "--output=json"]
    created = node.kubectl("-n", namespace, "create", *options, "-f-", input=json.dumps(manifest))
    return json.loads(created)


def has_probe(manifest):
    return "gpuvitals-install" in str(manifest["spec"].get("initContainers"))


def variables(manifest, position=0):
    env = manifest["spec"]["containers"][position].get("env", [])
    assert len({entry["name"] for entry in env}) == len(env)
    return {entry["name"]: entry.get("value") for entry in env}


@pytest.fixture(scope="module", autouse=True)
def policy(node, release):
    for name, level in ((WATCHED, "privileged"), (LISTED, "baseline"), (STRICT, "restricted")):
        node.create_namespace(name, level)
    node.kubectl("label", "namespace", WATCHED, STRICT, "gpuvitals/watch=true")
    release.install(injection={"enabled": True, "namespaces": [LISTED]}).wait()
    until(lambda: has_probe(admitted(node, LISTED, pod())))
    yield
    release.install(injection={})
    node.kubectl("-n", WATCHED, "delete", "jobs,pods", "--all")


@pytest.mark.parametrize(
    ("namespace", "manifest", "expected"),
    [
        (WATCHED, pod(), True),
        (WATCHED, pod(watch="true"), True),
        (WATCHED, pod(watch="false"), False),
        (WATCHED, pod(resources={}), False),
        (WATCHED, pod(resources={"limits": {"nvidia.com/mig-1g.10gb": 1}}), True),
        (WATCHED, pod(spec={"volumes": [{"name": "gpuvitals", "emptyDir": {}}]}), False),
        ("research", pod(), False),
        ("research", pod(watch="true"), True),
        ("kube-system", pod(watch="true"), False),
    ],
)
def test_pods_are_chosen_by_namespace_or_label(node, namespace, manifest, expected):
    assert has_probe(admitted(node, namespace, manifest)) == expected


def test_a_namespace_can_opt_out(node):
    node.kubectl("label", "namespace", LISTED, "gpuvitals/watch=false")
    until(lambda: not has_probe(admitted(node, LISTED, pod(watch="true"))))


def test_a_copy_of_a_watched_pod_is_left_as_it_is(node):
    watched = admitted(node, WATCHED, pod())
    assert admitted(node, WATCHED, pod(spec=watched["spec"]))["spec"] == watched["spec"]


def test_what_the_pod_says_itself_is_kept(node):
    own = {"PYTHONPATH": "$(HOME)/src", "GPUVITALS_ADVERTISE_ADDRESS": "gpu-node:1"}
    hook = {"preStop": {"exec": {"command": ["save"]}}}
    manifest = pod(env=[{"name": n, "value": v} for n, v in own.items()], lifecycle=hook)
    manifest["spec"]["containers"].insert(0, {"name": "sidecar", "image": images.BASE})
    manifest["spec"]["initContainers"] = [{"name": "download", "image": images.BASE}]

    watched = admitted(node, WATCHED, manifest)

    assert variables(watched, 0) == {}
    assert variables(watched, 1) == own | {"PYTHONPATH": f"{BOOTSTRAP}:$(HOME)/src"}
    assert watched["spec"]["containers"][1]["lifecycle"] == hook
    names = [container["name"] for container in watched["spec"]["initContainers"]]
    assert names == ["download", "gpuvitals-install"]


def test_a_pod_that_just_fits_its_quota_and_the_restricted_level_still_does(node):
    limits = {"cpu": "2", "memory": "1Gi", "nvidia.com/gpu": "1"}
    node.kubectl("-n", STRICT, "create", "quota", "all", "--hard=limits.cpu=2,limits.memory=1Gi")
    until(lambda: node.get("-n", STRICT, "quota", "all")["status"]["used"])
    context = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    watched = admitted(node, STRICT, pod(resources={"limits": limits}, securityContext=context))
    assert has_probe(watched)
    assert watched["status"]["qosClass"] == "Guaranteed"


@pytest.mark.parametrize(("metadata", "expected"), POD_KINDS.values(), ids=POD_KINDS)
def test_a_pod_is_told_the_name_that_its_user_knows(node, metadata, expected):
    watched = admitted(node, WATCHED, pod(metadata=metadata))
    assert has_probe(watched)
    assert variables(watched).get("GPUVITALS_WORKLOAD", "") == expected


def test_a_pythonpath_from_a_config_map_holds_in_each_container(node):
    paths = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "paths"}}
    show = {"command": ["python3", "-c", "import sys; print(sys.path[2])"]}
    manifest = pod("configured", envFrom=[{"configMapRef": {"name": "paths"}}], **show)
    reference = {"configMapKeyRef": {"name": "paths", "key": "other"}}
    second = pod(env=[{"name": "PYTHONPATH", "valueFrom": reference}], **show)["spec"]
    manifest["spec"]["containers"].append(second["containers"][0] | {"name": "second"})

    node.apply(paths | {"data": {"PYTHONPATH": "/a", "other": "/b"}}, manifest, namespace=WATCHED)

    until(lambda: node.get("-n", WATCHED, "pod", "configured")["status"]["phase"] == "Succeeded")
    logs = [node.kubectl("-n", WATCHED, "logs", "configured", name) for name in ("main", "second")]
    assert logs == ["/a\n", "/b\n"]


def solo(name, command, folder, **spec):
    manifest = pod(name, spec=spec, image=images.TRAINING, command=command)
    (folder / "recipe.py").write_text("RATE = 0.01\n")
    script = Path(__file__).with_name("solo.py")
    give_torch(manifest["spec"], {"/job/solo.py": script, "/job/lib": folder})
    return manifest


def job_ids(release, **labels):
    ranks = release.metrics().select("gpuvitals_rank_info", workload_namespace=WATCHED, **labels)
    return {rank.labels["job_id"] for rank in ranks}


def in_state(release, state):
    samples = release.metrics().select("gpuvitals_job_state", state=state)
    return {sample.labels["job_id"] for sample in samples if sample.value}


@pytest.fixture(scope="module")
def jobs(node, release, tmp_path_factory):
    """Ids by name. Their pods hold every GPU, and none of them mentions gpuvitals."""
    folder = tmp_path_factory.mktemp("watched")
    folder.chmod(0o755)
    node.kubectl("create", "priorityclass", "spare", "--value=-1")
    scripted = ["sh", "-c", "python solo.py & python solo.py; wait"]
    node.apply(
        solo("scripted", scripted, folder),
        solo("spare", ["python", "solo.py"], folder, priorityClassName="spare"),
        namespace=WATCHED,
    )
    ExampleJob(node, folder, WATCHED, with_probe=False).start()

    def found():
        chosen = ({"world_size": 2}, {"workload_pod": "spare"}, {"workload_pod": "scripted"})
        ids = [one for labels in chosen for one in job_ids(release, **labels)]
        steps = release.metrics().select("gpuvitals_rank_step_seconds_count")
        assert sum(rank.value > 2 for rank in steps if rank.labels["job_id"] in ids) == 5
        return dict(zip(("train", "spare", "scripted", "doomed"), ids, strict=True))

    return until(found, timeout=300)


def assert_ends_cancelled(release, job_id):
    """Its timeline has every state that an alert could have seen."""

    def states():
        report = release.json(f"/reports/{job_id}")
        return not report["running"] and [entry["verdict"]["state"] for entry in report["timeline"]]

    seen = until(states)
    assert seen[-1] == "cancelled"
    assert not {"failed", "hung"} & set(seen)


def test_an_unedited_job_is_watched_under_its_own_name(node, release, jobs):
    [info] = release.metrics().select("gpuvitals_job_info", job_id=jobs["train"])
    expected = {"kind": "Job", "scheduler_id": f"{WATCHED}/train", "account": WATCHED}
    assert expected.items() <= info.labels.items()
    answer = release.execute("gpuvitals", "why", "--json", f"{WATCHED}/train")
    assert [rank["rank"] for rank in json.loads(answer.stdout)["ranks"]] == [0, 1]
    command = ["exec", "job/train", "--", "printenv", "GPUVITALS_ADVERTISE_ADDRESS"]
    assert node.kubectl("-n", WATCHED, *command) == f"{ADDRESS}\n"


def test_the_images_own_pythonpath_holds(node, jobs):
    log = node.kubectl("-n", WATCHED, "logs", "spare")
    assert f"PYTHONPATH is {BOOTSTRAP}:{images.TRAINING_PATH}\n" in log


def test_a_preempted_job_is_cancelled_and_a_pod_with_no_python_runs(node, release, jobs):
    # Its image holds one static program: no shell, no C library and no Python.
    urgent = pod("urgent", image=images.PAUSE, command=["/pause", "--version"])
    node.apply(urgent, namespace=WATCHED)

    assert_ends_cancelled(release, jobs["spare"])
    until(lambda: node.get("-n", WATCHED, "pod", "urgent")["status"]["phase"] == "Succeeded")
    assert has_probe(node.get("-n", WATCHED, "pod", "urgent"))


def test_deleting_a_pod_cancels_a_job_that_its_shell_never_signals(node, release, jobs):
    [doomed] = release.metrics().select("gpuvitals_rank_info", job_id=jobs["doomed"])
    node.sandbox.run("sh", "-c", f"kill -9 {int(doomed.labels['pid'])}")
    until(lambda: jobs["doomed"] in in_state(release, "failed"))

    node.kubectl("-n", WATCHED, "delete", "pod", "scripted", "--wait=false")

    assert_ends_cancelled(release, jobs["scripted"])
    assert jobs["doomed"] in in_state(release, "failed")


def test_evicting_one_pod_cancels_the_job_though_its_peer_crashes(node, release, jobs):
    [rank] = release.metrics().select("gpuvitals_rank_info", job_id=jobs["train"], rank=1)
    name = rank.labels["workload_pod"]
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{WATCHED}/pods/{name}/eviction"
    node.kubectl("create", "--raw", path, "-f-", input=json.dumps(eviction))

    assert_ends_cancelled(release, jobs["train"])


# Last, because it takes the exporter off the node.
def test_an_image_that_cannot_be_pulled_holds_no_pod_up(node, release):
    good = release.values["image"]
    release.install(image=good | {"tag": "misspelt"})
    try:
        until(lambda: not has_probe(admitted(node, WATCHED, pod())))
        until(lambda: "ErrImageNeverPull" in node.kubectl("-n", release.namespace, "get", "pods"))
        assert not has_probe(admitted(node, WATCHED, pod()))
    finally:
        release.install(image=good).wait()
    until(lambda: has_probe(admitted(node, WATCHED, pod())))
