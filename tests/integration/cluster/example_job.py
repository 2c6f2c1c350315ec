"""The example Job, changed only where this node has no registry, cluster DNS or real GPU."""

import sys
from pathlib import Path

import yaml

from tests.integration.cluster import images
from tests.integration.cluster.node import until
from tests.support.tools import ROOT

NAMESPACE = "research"
USER = 1000
# The tests' Python and torch stand in for a training image. The checkout is not mounted.
TRAINING_MOUNTS = {
    **{path: path for path in (sys.prefix, sys.base_prefix) if path != "/usr"},
    "/job/train.py": Path(__file__).with_name("train.py"),
}
TRAINING_ENV = {"HOME": "/tmp", "USER": "researcher", "OMP_NUM_THREADS": "1"}


def give_torch(pod, more_mounts):
    """Makes the one container of a pod's spec a training container."""
    pod["securityContext"] = {"runAsUser": USER, "runAsGroup": USER}
    pod["terminationGracePeriodSeconds"] = 1
    [container] = pod["containers"]
    container["workingDir"] = "/job"
    variables = TRAINING_ENV | {"PATH": f"{sys.prefix}/bin:/usr/bin", "GLOO_SOCKET_IFNAME": "eth0"}
    container.setdefault("env", []).extend({"name": n, "value": v} for n, v in variables.items())
    for number, (target, source) in enumerate((TRAINING_MOUNTS | more_mounts).items()):
        name = f"host-{number}"
        pod.setdefault("volumes", []).append({"name": name, "hostPath": {"path": str(source)}})
        mount = {"name": name, "mountPath": target, "readOnly": True}
        container.setdefault("volumeMounts", []).append(mount)


def _remove_probe(pod):
    [container] = pod["containers"]
    del pod["initContainers"], container["env"]
    for entries in (pod["volumes"], container["volumeMounts"]):
        entries[:] = [entry for entry in entries if entry["name"] != "gpuvitals"]
    assert "gpuvitals" not in str(pod)


class ExampleJob:
    def __init__(self, node, folder, namespace=NAMESPACE, with_probe=True):
        self.node, self._namespace = node, namespace
        self._hosts = folder / "hosts"
        self._hosts.write_text("127.0.0.1 localhost\n")
        example = (ROOT / "deploy/examples/kubernetes-job.yaml").read_text()
        self._service, self._job = yaml.safe_load_all(example)
        pod = self._job["spec"]["template"]["spec"]
        pod["initContainers"][0]["image"] = images.EXPORTER
        [container] = pod["containers"]
        container["image"] = images.BASE
        container["command"] = [word.replace("=gpu", "=1") for word in container["command"]]
        if not with_probe:
            _remove_probe(pod)
        give_torch(pod, {"/etc/hosts": self._hosts})

    def start(self):
        self.node.apply(self._service, self._job, namespace=self._namespace)
        addresses = until(lambda: [self.pod(rank)["status"]["podIP"] for rank in (0, 1)])
        with self._hosts.open("a") as hosts:
            for rank, address in enumerate(addresses):
                hosts.write(f"{address} train-{rank}.train train-{rank}\n")

    def stop(self):
        self.node.kubectl("-n", self._namespace, "delete", "job/train", "service/train")

    def pod(self, rank):
        selector = f"--selector=batch.kubernetes.io/job-completion-index={rank}"
        return self.node.get("-n", self._namespace, "pods", selector)["items"][0]

    def pod_name(self, rank):
        return self.pod(rank)["metadata"]["name"]


def allocated_gpu(node, pod):
    """The UUID that the device plugin gave to a pod."""
    command = ["-n", NAMESPACE, "exec", pod, "--", "printenv", "NVIDIA_VISIBLE_DEVICES"]
    return until(lambda: node.kubectl(*command).strip())
